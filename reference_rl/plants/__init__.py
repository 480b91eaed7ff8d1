"""Small simulated plants, each with the controller that logs it, on which to try offline RL.

    python -m reference_rl.plants tank

writes tank.npz, and `--env-id reference_rl.plants:tank-v0` names the plant as an env.
"""

from typing import Any

import gymnasium as gym

from reference_rl.plants import fast, slow
from reference_rl.plants.plant import Plant, record

__all__ = ["PLANTS", "Plant", "record"]

PLANTS: dict[str, type[Plant]] = {
    "tank": fast.Tank,
    "zone": fast.Zone,
    "level": fast.Level,
    "reactor": fast.Reactor,
    "cold_store": fast.ColdStore,
    "servo": fast.Servo,
    "mixer": fast.Mixer,
    "dryer": fast.Dryer,
    "pumps": fast.Pumps,
    "kiln": slow.Kiln,
    "irrigation": slow.Irrigation,
    "membrane": slow.Membrane,
    "digester": slow.Digester,
    "chlorine": slow.Chlorine,
}

plant_class: Any  # gymnasium's type wants a constructor that takes options
for name, plant_class in PLANTS.items():
    gym.register(f"{name}-v0", plant_class, max_episode_steps=plant_class.episode_steps)
