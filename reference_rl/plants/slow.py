"""Plants in which an action shows its worth only after dozens of steps, so that a short-sighted policy does harm."""

from collections import deque

import numpy as np

from reference_rl.plants.plant import Plant


class Kiln(Plant):
    """A kiln that takes a hundred steps to answer its burner, whose fuel is paid for at once."""

    low, high, noise = (0,), (100,), 2.0

    def start(self) -> None:
        self.temp = self.np_random.uniform(880, 920)
        self.load = 1.0

    def observe(self) -> list[float]:
        return [self.temp, self.load]

    def advance(self, action: list[float]) -> float:
        self.temp += 0.01 * (18 * action[0] - self.load * self.temp) + 0.1 * self.np_random.normal()
        self.load = self.drift(self.load, 1, 0.01, 0.01)
        return -0.02 * action[0] - 0.002 * (self.temp - 900) ** 2

    def control(self) -> list[float]:
        return [50 + 0.3 * (900 - self.temp)]


class Irrigation(Plant):
    """Drip irrigation, in hours. Water costs at once, and seeps down to the roots about 60 hours later."""

    low, high, noise, rows, episode_steps = (0,), (100,), 0.0, 8_760, 1_000

    def start(self) -> None:
        self.top, self.middle, self.root = 22.0, 22.0, 20.0  # the soil's water content, in percent
        self.hour, self.weather, self.trim = 0, 0.0, 0.0

    def observe(self) -> list[float]:
        self.sun = max(0, np.sin((self.hour % 24 - 6) / 12 * np.pi)) * (600 + 120 * self.weather)
        self.probes = [self.measure(water, 0.1) for water in (self.top, self.middle, self.root)]
        return [*self.probes, self.sun, 17 + self.sun / 70 + 2 * self.weather]

    def advance(self, action: list[float]) -> float:
        valve = action[0]
        self.root += (self.middle - self.root) / 25 - self.sun / 2500
        self.middle += (self.top - self.middle) / 20
        self.top += (8 + 0.45 * valve - self.top) / 15
        self.hour += 1
        self.weather = min(max(self.drift(self.weather, 0, 0.01, 0.12), -3), 3)
        self.trim = self.drift(self.trim, 0, 0.1, 4)
        return 2 * np.exp(-(((self.root - 30) / 9) ** 2)) - 0.012 * valve

    def control(self) -> list[float]:  # proportional, to too dry a setpoint, with a trim that the grower changes slowly
        return [35 + 3 * (23 - self.probes[2]) + self.trim]


class Digester(Plant):
    """A late reward. Feed is paid for at once, and turns into acids and then into biogas some 70 steps later."""

    low, high, noise, episode_steps = (0,), (2,), 0.1, 1_000

    def start(self) -> None:
        self.solids, self.acids = self.np_random.uniform(0.8, 1.1, size=2)
        self.quality = 1.0

    def observe(self) -> list[float]:
        return [self.measure(self.solids, 0.005), self.measure(self.acids, 0.005), self.quality]

    def advance(self, action: list[float]) -> float:
        feed = action[0]
        self.acids += (self.solids - self.acids) / 30
        self.solids += (self.quality * feed - self.solids) / 40
        self.quality = self.drift(self.quality, 1, 0.01, 0.02)
        gas = self.acids * (1 - 0.25 * self.acids)  # too much acid slows the microbes
        return 3 * gas - 1.2 * feed

    def control(self) -> list[float]:  # proportional, to a little less than the best load
        return [1 + 0.5 * (1 - self.acids)]


class Membrane(Plant):
    """A late cost after an early gain. Filtered water sells at once, and leaves a cake that slowly blocks the pores."""

    low, high, noise, episode_steps = (0,), (2,), 0.08, 1_000

    def start(self) -> None:
        self.cake, self.blockage = self.np_random.uniform(0.8, 1.2, size=2)
        self.turbidity = 1.0

    def observe(self) -> list[float]:
        return [self.measure(self.cake, 0.005), self.measure(self.blockage, 0.005), self.turbidity]

    def advance(self, action: list[float]) -> float:
        flux = action[0]
        self.blockage += (self.cake - self.blockage) / 40
        self.cake += (self.turbidity * flux**2 - self.cake) / 30
        self.turbidity = max(0.2, self.drift(self.turbidity, 1, 0.02, 0.03))
        return flux - 0.25 * self.blockage**2

    def control(self) -> list[float]:  # proportional, to about the best blockage: there is little to gain
        return [1 + 0.3 * (1 - self.blockage)]


class Chlorine(Plant):
    """A long dead time. Chlorine is paid for at once, and measured 30 steps downstream, with no probe in between."""

    low, high, noise, episode_steps = (0,), (4,), 0.1, 1_000

    def start(self) -> None:
        self.demand = 1.0  # what the raw water uses up, in mg/l
        self.residual = self.np_random.uniform(0.8, 1.2)
        self.channel = deque([self.residual] * 30)

    def observe(self) -> list[float]:
        return [self.residual, self.demand]

    def advance(self, action: list[float]) -> float:
        dose = action[0]
        self.channel.append(max(dose - self.demand, 0))
        self.residual = self.drift(self.residual, self.channel.popleft(), 0.2, 0.005)
        self.demand = max(0, self.drift(self.demand, 1, 0.01, 0.03))
        return 2 - 0.3 * dose - 4 * (self.residual - 1) ** 2

    def control(
        self,
    ) -> list[float]:  # it feeds most of the demand forward, and has the low gain that a dead time needs
        return [2 + 0.7 * (self.demand - 1) + 0.3 * (1 - self.residual)]
