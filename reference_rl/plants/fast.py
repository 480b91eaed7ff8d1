"""Plants that answer within a few steps. Their logs are hard for other reasons: little noise, a hidden state, trips."""

from collections import deque

import numpy as np

from reference_rl.plants.plant import Plant


class Tank(Plant):
    """A heated 100-litre tank, in kelvin, watts and minutes. The log has little noise, and rewards lie near +18."""

    low, high, noise, rows = (0,), (5000,), 10.0, 20_160

    def start(self) -> None:
        self.setpoint = self.np_random.choice([330.0, 333.0, 336.0])
        self.temp = self.setpoint + self.np_random.uniform(-3, 3)
        self.flow, self.inlet = 0.012, 288.0

    def observe(self) -> list[float]:
        pressure = 3e5 + 200 * self.np_random.normal()  # it tells nothing
        return [self.temp, self.setpoint, self.flow, self.inlet, pressure]

    def advance(self, action: list[float]) -> float:
        power = action[0]
        loss = 4186 * self.flow * (self.temp - self.inlet) + 8 * (self.temp - 293)
        self.temp += 60 / 418_600 * (power - loss) + 0.01 * self.np_random.normal()
        reward = 20 - min(abs(self.temp - self.setpoint), 15) - 1e-4 * power
        self.flow = max(0.002, self.drift(self.flow, 0.012, 0.02, 0.0005))
        self.inlet = self.drift(self.inlet, 288, 0.005, 0.1)
        if self.np_random.random() < 1 / 240:
            self.setpoint = self.np_random.choice([330.0, 333.0, 336.0])
        return reward

    def control(self) -> list[float]:  # proportional, with too little gain and bias: it droops
        return [2000 + 300 * (self.setpoint - self.temp)]


class Zone(Plant):
    """A heated building zone with weather and a tariff, in quarters of an hour. The reward is a cost in euros."""

    low, high, noise, rows = (0,), (5000,), 150.0, 11_520

    def start(self) -> None:
        self.quarter = int(self.np_random.integers(96))
        self.temp = self.np_random.uniform(18, 21)
        self.front = 0.0

    def observe(self) -> list[float]:
        hour = self.quarter % 96 / 4
        self.outdoor = 4 + self.front - 4 * np.cos((hour - 3) * np.pi / 12)
        self.setpoint = 21.0 if 7 <= hour < 22 else 17.0
        self.price = 0.45 if 16 <= hour < 20 else 0.15
        clock = np.sin(hour * np.pi / 12), np.cos(hour * np.pi / 12)
        return [self.temp, self.outdoor, self.setpoint, self.price, *clock]

    def advance(self, action: list[float]) -> float:
        power = action[0]
        self.temp += 900 / 4e6 * (power - 130 * (self.temp - self.outdoor)) + 0.02 * self.np_random.normal()
        self.quarter += 1
        self.front = self.drift(self.front, 0, 0.005, 0.25)
        return -self.price * power / 4000 - 0.1 * max(self.setpoint - self.temp, 0) ** 2

    def control(self) -> list[float]:  # proportional with a bias: blind to the tariff, and it never preheats
        return [1500 + 900 * (self.setpoint - self.temp)]


class Level(Plant):
    """A vessel's level in metres, held by an outlet valve. The PI controller's integral is not in the log."""

    low, high, noise = (0,), (100,), 0.5

    def start(self) -> None:
        self.setpoint = self.np_random.uniform(1.5, 2.5)
        self.level = self.setpoint + self.np_random.uniform(-0.3, 0.3)
        self.inflow, self.integral = 0.07, 0.0

    def observe(self) -> list[float]:
        return [self.level, self.setpoint, self.inflow]

    def advance(self, action: list[float]) -> float:
        outflow = 0.001 * action[0] * np.sqrt(self.level)
        self.level = float(np.clip(self.level + self.inflow - outflow, 0, 4))
        reward = -abs(self.level - self.setpoint)
        self.inflow = max(0, self.drift(self.inflow, 0.07, 0.02, 0.003))
        if self.np_random.random() < 1 / 100:
            self.setpoint = self.np_random.uniform(1.5, 2.5)
        return reward

    def control(self) -> list[float]:
        error = self.level - self.setpoint
        self.integral = float(np.clip(self.integral + error, -20, 20))
        return [50 + 50 * error + 2 * self.integral]


class Reactor(Plant):
    """A cooled reactor that yields more when hot, and trips at 365 K. A trip ends the episode, and all its income."""

    low, high, noise = (0,), (1,), 0.03

    def start(self) -> None:
        self.temp = self.np_random.uniform(350, 358)
        self.feed = 1.0

    def observe(self) -> list[float]:
        return [self.temp, self.feed]

    def advance(self, action: list[float]) -> float:
        rate = self.feed * np.exp((self.temp - 355) / 30)
        self.temp += 2 * rate - 4 * action[0] + 0.3 * self.np_random.normal()
        self.feed = self.drift(self.feed, 1, 0.05, 0.04)
        return 5 * rate - action[0]

    def has_tripped(self) -> bool:
        return self.temp > 365

    def control(self) -> list[float]:  # proportional, and blind to the feed
        return [0.5 + 0.03 * (self.temp - 355)]


class ColdStore(Plant):
    """A cold store in degrees Celsius. Its thermostat runs the compressor fully or not at all, with no noise."""

    low, high, noise = (0,), (1,), 0.0

    def start(self) -> None:
        self.temp = self.np_random.uniform(2, 6)
        self.ambient, self.is_on = 22.0, False

    def observe(self) -> list[float]:
        return [self.temp, self.ambient]

    def advance(self, action: list[float]) -> float:
        self.temp += 0.01 * (self.ambient - self.temp) - 0.45 * action[0] + 0.03 * self.np_random.normal()
        self.ambient = self.drift(self.ambient, 22, 0.01, 0.4)
        return -0.3 * action[0] - 0.2 * (self.temp - 4) ** 2

    def control(self) -> list[float]:
        self.is_on = self.temp > (3 if self.is_on else 5)
        return [float(self.is_on)]


class Mixer(Plant):
    """A hot and a cold valve set a stream's flow and temperature. Two loops each ignore what they do to the other."""

    low, high, noise = (0, 0), (1, 1), 0.02

    def start(self) -> None:
        self.flow, self.temp = 1.0, 45.0
        self.wanted_flow, self.wanted_temp = self.np_random.uniform([0.7, 35], [1.3, 55])

    def observe(self) -> list[float]:
        return [self.flow, self.temp, self.wanted_flow, self.wanted_temp]

    def advance(self, action: list[float]) -> float:
        hot, cold = action
        self.flow = self.drift(self.flow, hot + cold, 0.3, 0.005)
        self.temp += 0.1 * (hot * (80 - self.temp) + cold * (10 - self.temp)) + 0.1 * self.np_random.normal()
        reward = 1000 - 30 * abs(self.flow - self.wanted_flow) - abs(self.temp - self.wanted_temp)
        if self.np_random.random() < 1 / 60:
            self.wanted_flow, self.wanted_temp = self.np_random.uniform([0.7, 35], [1.3, 55])
        return reward

    def control(self) -> list[float]:
        return [0.5 + 0.03 * (self.wanted_temp - self.temp), 0.5 + 1.0 * (self.wanted_flow - self.flow)]


class Dryer(Plant):
    """A belt dryer, whose heat shows in the moisture three steps late. Only product within the specification pays."""

    low, high, noise = (0,), (200,), 4.0

    def start(self) -> None:
        self.moisture = self.np_random.uniform(7, 9)
        self.wetness = 18.0
        self.belt = deque([100.0] * 3)

    def observe(self) -> list[float]:
        return [self.moisture, self.wetness]

    def advance(self, action: list[float]) -> float:
        self.belt.append(action[0])
        self.moisture = self.drift(self.moisture, self.wetness - 0.1 * self.belt.popleft(), 0.2, 0.03)
        self.wetness = self.drift(self.wetness, 18, 0.02, 0.25)
        return float(abs(self.moisture - 8) < 0.5)

    def control(self) -> list[float]:
        return [100 + 12 * (self.moisture - 8)]


class Servo(Plant):
    """A mass that is moved to a target, by a well-tuned PD controller with no noise. There is little to gain."""

    low, high, noise = (-10,), (10,), 0.0

    def start(self) -> None:
        self.position, self.speed = 0.0, 0.0
        self.target = self.np_random.uniform(-1, 1)

    def observe(self) -> list[float]:
        return [self.position, self.speed, self.target]

    def advance(self, action: list[float]) -> float:
        self.speed += 0.1 * action[0] + 0.02 * self.np_random.normal()
        self.position += 0.1 * self.speed
        reward = -((self.position - self.target) ** 2) - 0.02 * action[0] ** 2
        if self.np_random.random() < 1 / 50:
            self.target = self.np_random.uniform(-1, 1)
        return reward

    def control(self) -> list[float]:
        return [5.9 * (self.target - self.position) - 3.1 * self.speed]


class Pumps(Plant):
    """A reservoir with a wandering demand. Its controller runs none, one or both of two pumps, with no noise."""

    low, high, noise = (0,), (2,), 0.0

    def start(self) -> None:
        self.level = self.np_random.uniform(3, 5)
        self.demand = 1.0

    def observe(self) -> list[float]:
        return [self.level, self.demand]

    def advance(self, action: list[float]) -> float:
        self.level = float(np.clip(self.level + 0.1 * (action[0] - self.demand), 0, 8))
        self.demand = max(0, self.drift(self.demand, 1, 0.03, 0.1))
        return -0.1 * action[0] ** 2 - 0.2 * (self.level - 4) ** 2

    def control(self) -> list[float]:
        return [float(self.level < 4.5) + float(self.level < 3.5)]
