"""Makes the recipes' scripts, and small settings for them."""

import json
from pathlib import Path

import cql
import helpers
import ppo_lr_schedule
from helpers import probe, small
from reference_rl import recipe

DIFFS = recipe.read_recipes()


def changed(name):
    path = Path(f"{name.replace('-', '_')}.py")
    path.write_text(recipe.patched_script(DIFFS[name]))
    return helpers.module_at(path.resolve())


def small_args(module, script, units, **settings):
    usual = {name: x for name, x in small(script, units).items() if hasattr(module.Args, name)}  # a recipe drops some
    return module.Args(**usual | settings)


def env_of(name, **kwargs):
    return {"env_id": f"recipe_envs:{name}-v0", "env_kwargs": json.dumps(kwargs)}


STEADY = {  # for each recipe, an env without chance, whose episodes end where a unit of the budget does
    "discrete": probe(cql, "Target", action="discrete", best=1),
    "her": env_of("Reach", length=1, fixed=True),
    "lagrangian": env_of("Throttle") | {"cost_limit": 0.0},
    "masks": probe(ppo_lr_schedule, "Target", action="discrete", best=1),
    "pixels": env_of("Picture"),
    "team-masks": {},
}
