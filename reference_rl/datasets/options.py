"""What the user said, and how a refusal shows what to say."""

import json
import shlex
from dataclasses import dataclass
from typing import Any

import numpy as np

from .errors import explained, require, say

SPELLINGS = {  # each role's names: in any case, and with a space, dot or dash for the underscore
    "obs": "observations obs observation states state",
    "next_obs": "next_observations new_obs next_obs next_observation next_states next_state obs_next",
    "action": "actions action acts act",
    "reward": "rewards reward rews rew",
    "terminated": "terminals terminal terminateds terminated terminations termination is_terminal",
    "truncated": "timeouts timeout truncateds truncated truncations truncation episode_terminals "
    "info_timelimit_truncated",
    "done": "dones done is_last",  # either of the two above
    "start": "episode_starts episode_start is_first",
    "episode": "eps_id episode episode_id episode_index traj_id trajectory_id trajectory",
    "stream": "env_id env env_index worker_id",
    "agent": "agent_index agent_id agent",
    "order": "datetime timestamp date time step t timestep time_step step_id step_index frame_index",
    "mask": "mask valid is_valid filled",
    "ignore": "",
}
CHOICES = {"decimal": [".", ","], "repeated_times": ["drop"], "axes": ["episodes first", "steps first"]}
CHOICES["dates"] = ["day first", "month first", "year first"]
KEYS = [*SPELLINGS, *CHOICES, "missing", "longest_step", "encoding", "sheet"]


@dataclass(eq=False)
class Options:
    columns: dict  # --columns, with a list of names for each role
    action_units: str
    resumed: bool
    for_file: bool

    def doubt(self, problem: str, *remedies: Any) -> None:
        """Refuses a reading that may be wrong, and shows --columns with each remedy: new keys, or columns to ignore.

        A resumed run cannot change its --columns, so for it this returns. The caller then goes on to read the data as
        the release that began the run did.
        """
        shown = []
        for remedy in remedies:
            keys = remedy if isinstance(remedy, dict) else {"ignore": self.columns.get("ignore", []) + remedy}
            shown.append(f"--columns {shlex.quote(json.dumps(self.columns | keys, ensure_ascii=False))}")
        message = f"{problem}: give {' or '.join(shown)}" if shown else problem
        require(self.resumed, message)
        say(f"warning: the run goes on, but a new one would be refused: {message}")


def parse_columns(text: str) -> dict:
    with explained(Exception, """--columns must be a JSON object, such as '{"obs": ["temp"], "missing": [-9999]}'"""):
        columns = dict(**json.loads(text))
        for key, value in columns.items():
            require(key in KEYS, f"its keys are {', '.join(KEYS)}")
            require(value in CHOICES.get(key, [value]), f"{key} is one of {CHOICES.get(key)}")
            if key in (*SPELLINGS, "sheet", "missing"):
                columns[key] = np.ravel(value).astype(float if key == "missing" else str).tolist()
        require(columns.get("longest_step", 1) >= 1, "longest_step is a number of usual intervals, at least 1")
    return columns
