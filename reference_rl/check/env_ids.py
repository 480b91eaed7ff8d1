"""From --env-id and --env-kwargs to an env, for every form of id that one of the scripts takes."""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym

from reference_rl.check.findings import Unusable

FORMS = "--env-id is Id or module:Id for one agent; for several, module, module:callable or an id of PettingZoo's"
SIGNS_OF_WRONG_KWARGS = ("unexpected keyword argument", "takes no arguments", "required positional", "required keyword")


class BadId(Exception):
    """The id and its keyword arguments name no env."""


class Maker(NamedTuple):
    constructor: Callable[..., Any]
    kwargs: dict[str, Any]
    is_team: bool

    def make(self) -> Any:
        try:
            return self.constructor(**self.kwargs)
        except gym.error.DependencyNotInstalled as error:
            raise BadId(str(error)) from None
        except TypeError as error:
            if any(sign in str(error) for sign in SIGNS_OF_WRONG_KWARGS):
                raise BadId(f"--env-kwargs does not fit the env's constructor: {error}") from None
            raise


def find_maker(env_id: str, env_kwargs: str) -> Maker:
    try:
        kwargs = json.loads(env_kwargs)
    except json.JSONDecodeError as error:
        raise BadId(f"""--env-kwargs must be JSON, such as '{{"size": 5}}': {error}""") from None
    if not isinstance(kwargs, dict):
        raise BadId(f"""--env-kwargs must be a JSON object, such as '{{"size": 5}}', not {env_kwargs}""")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())

    module_name, colon, name = env_id.rpartition(":")
    if colon:
        module = imported(module_name)
    if is_registered(name):
        return Maker(partial(gym.make, name), kwargs, is_team=False)
    if colon:
        return Maker(callable_in(module, name), kwargs, is_team=True)
    if name == "TwoStepGame":
        raise BadId("TwoStepGame is part of a script: give --env-id ppo_central_critic:TwoStepGame")
    if "/" in name and not name.endswith(".py"):
        return Maker(in_pettingzoos_registry(name), kwargs, is_team=True)
    return Maker(callable_in(imported(name), "parallel_env"), kwargs, is_team=True)


def is_registered(name: str) -> bool:  # without a version, gym.make takes the latest
    return any(env_id == name or env_id.rpartition("-v")[0] == name for env_id in gym.registry)


def imported(name: str) -> ModuleType:
    if name.endswith(".py") or not all(name.split(".")):
        raise BadId(f"{name!r} is no module's name: run in the file's folder, and give its name without .py")
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # it is there, but one of its own imports fails
            raise
        hint = gymnasiums_hint(name)
        raise BadId(f"{name} is no registered env, and no module here or installed. {hint}{FORMS}") from None


def gymnasiums_hint(name: str) -> str:
    """Such as a similar name, or the versions that there are."""
    try:
        gym.spec(name)
    except gym.error.Error as error:
        if "Did you mean" in str(error) or isinstance(error, gym.error.VersionNotFound | gym.error.DeprecatedEnv):
            return f"{error} "
    return ""


def callable_in(module: ModuleType, name: str) -> Callable[..., Any]:
    found = getattr(module, name, None)
    if callable(found) and not (isinstance(found, type) and issubclass(found, gym.Env)):
        return found
    old_gym = sys.modules.get("gym")
    if old_gym and name in old_gym.envs.registry:
        raise Unusable(f"{name} is registered with the old gym package: import gymnasium as gym, and use its API")

    own_ids = [env_id for env_id, spec in gym.registry.items() if module.__name__ in home_of(spec.entry_point)]
    if own_ids:
        raise BadId(f"{module.__name__} has no env {name}: try --env-id {module.__name__}:{own_ids[0]}")
    if callable(found):
        line = f'gym.register("{name}-v0", {name}, max_episode_steps=...)'
        raise BadId(f"{name} is not registered: add {line}, and give --env-id {module.__name__}:{name}-v0")
    raise BadId(f"{module.__name__} neither has nor registers {name}. {FORMS}")


def home_of(entry_point: Any) -> list[str]:
    """The module in which an entry point lies, and that module's package."""
    name = entry_point.partition(":")[0] if isinstance(entry_point, str) else getattr(entry_point, "__module__", "")
    return [name, name.partition(".")[0]]


def in_pettingzoos_registry(name: str) -> Callable[..., Any]:
    if name.startswith("mpe/"):
        imported("mpe2")  # which registers its ids
    pettingzoo = imported("pettingzoo")
    try:
        pettingzoo.spec("parallel", name)
    except pettingzoo.env_registry.exceptions.PettingZooRegistryError as error:
        raise BadId(f"neither Gymnasium nor PettingZoo has {name} ({error}). {FORMS}") from None
    return partial(pettingzoo.make, "parallel", name)
