"""What the check knows of the four scripts: how to make a copy of each learn a probe quickly.

A run is counted in rounds. One is a rollout in the PPOs, an iteration in CQL, and 40 steps in DDPG.
"""

from dataclasses import dataclass
from typing import Any


@dataclass
class Family:
    name: str  # the script's, and its ALGORITHM
    tuning: dict[str, Any]  # the user's flags win over these
    fixed: dict[str, Any]  # these set a round's size, and the user's flags may not change them
    rounds: int  # enough to learn a probe
    budget_flag: str
    budget_per_round: int
    eval_every_per_round: int
    prefers_discrete: bool = False


PPO_TUNING = {"learning_rate": 5e-3, "anneal_lr": "linear", "update_epochs": 4, "num_minibatches": 2, "target_kl": None}

DDPG = Family(
    name="ddpg",
    tuning={
        "tau": 0.2,
        "critic_lr": 5e-3,
        "actor_lr": 3e-3,
        "batch_size": 64,
        "utd_ratio": 1.0,
        "train_every": 1,
        "anneal_lr_after": 200,
    },
    fixed={"num_envs": 2, "learning_starts": 120},
    rounds=16,
    budget_flag="total_timesteps",
    budget_per_round=40,
    eval_every_per_round=40,
)
CQL = Family(
    name="cql",
    tuning={
        "tau": 0.2,
        "critic_lr": 1e-2,
        "actor_lr": 5e-3,
        "alpha_lr": 0.05,
        "batch_size": 64,
        "cql_rows": 16,
        "anneal_lr": "linear",
        "cql_weight": 0.0,  # this and the next are there to bias what is learnt, which would hide the known answers
        "bc_weight": 0.0,
        "center_rewards": False,  # this and the next give a constant reward's value without any learning
        "clip_targets": False,
    },
    fixed={"updates_per_iter": 40, "random_steps": 1000, "dataset": ()},
    rounds=10,
    budget_flag="stop_iters",
    budget_per_round=1,
    eval_every_per_round=1,
)
PPO = Family(
    name="ppo_lr_schedule",
    tuning=PPO_TUNING,
    fixed={"num_envs": 8, "num_steps": 12, "stop_iters": None},
    rounds=30,
    budget_flag="total_timesteps",
    budget_per_round=96,
    eval_every_per_round=1,
    prefers_discrete=True,
)
TEAM_PPO = Family(
    name="ppo_central_critic",
    tuning=PPO_TUNING,
    fixed=PPO.fixed,
    rounds=30,
    budget_flag="total_timesteps",
    budget_per_round=96,
    eval_every_per_round=1,
    prefers_discrete=True,
)
FAMILIES = (DDPG, CQL, PPO, TEAM_PPO)
