"""The check must pass what is right, fail what is wrong, and be fair to a changed copy."""

import re
import shutil
from pathlib import Path

import pytest

import helpers
from helpers import ROOT, run
from plant_faults import planted
from reference_rl.check import __main__ as check
from reference_rl.check import families, probes
from reference_rl.check.catalogue import CHECKS


@pytest.fixture
def checked(capsys, monkeypatch):
    """Checks a source under a name that gives nothing away. Returns the exit status and all that was printed."""

    def check_source(source, *words):
        Path("mine.py").write_text(source)
        status, output = helpers.main(check, ["mine.py", *words], capsys)
        return status, output.out + output.err

    return check_source


def source_of(script, addition=""):
    return (ROOT / f"{script}.py").read_text().replace("\nif __name__ ==", f"{addition}\n\nif __name__ ==")


def recipe(name):
    diff = ROOT / f"docs/recipes/{name}.diff"
    script = re.search(r"--- a/(\S+)", diff.read_text())[1]
    shutil.copy(ROOT / script, script)
    run(["git", "apply", diff])
    return Path(script).read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "only"),  # measure_check.py runs all checks on all four, which takes minutes
    [
        ("ppo_lr_schedule", []),
        ("ddpg", ["--only", "discount", "priorities", "resume"]),
        ("cql", ["--only", "discount", "targets", "conservative", "load"]),
        ("ppo_central_critic", ["--only", "shifts", "central-critic", "critic-actions", "resume"]),
    ],
)
def test_an_original_passes(script, only, checked):
    status, output = checked(source_of(script), *only)
    assert status == 0 and f"a copy of {script}.py" in output and "0 failed, 0 skipped" in output, output
    assert [path.name for path in Path().iterdir()] == ["mine.py"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "fault", "name"),
    [
        ("ddpg", "one discount for n steps", "time-limit"),
        ("ddpg", "no target critic", "targets"),
        ("ddpg", "max for min", "pessimism"),
        ("cql", "Q on the data not pushed up", "constant"),
        ("cql", "the density left out of the soft maximum", "density"),
        ("cql", "cloning that shuns the data", "cloning"),
        ("ppo_lr_schedule", "GAE without lambda", "gae"),
        ("ppo_lr_schedule", "no clip on the gradient", "gradient-clip"),
        ("ppo_central_critic", "absent agents trained on", "absence"),
        ("ppo_lr_schedule", "max for min in the clip", "clip"),
        ("ppo_lr_schedule", "the next episode's observation stored", "last-observation"),
        ("ppo_central_critic", "a critic that sees its own agent's action", "critic-actions"),
    ],
)
def test_a_planted_fault_fails_its_check(script, fault, name, checked):
    status, output = checked(planted(script, fault), "--only", name)
    assert status == 1 and re.search(f"FAIL  {name} +expected .+; found .+ Possible causes: ", output), output


WEIGHTS_DRIFT = """
class Agent(Agent):
    def learn(self, *args, **options):
        global DRIFT
        DRIFT += {by}
        next(self.parameters()).data += DRIFT
        return super().learn(*args, **options)

DRIFT = 0
"""
NOISY_PREDICT = """
class Agent(Agent):
    def predict(self, obs, sample=False):
        return super().predict(obs, sample=True)
"""
UNSAVED_FLIP = """
class Agent(Agent):
    def learn(self, *args, **options):
        HAS_LEARNT.append(True)
        return super().learn(*args, **options)

    def predict(self, obs, sample=False):
        is_from_env = obs.dtype == np.float32  # the script's own test on loading must notice nothing
        return super().predict(-obs if is_from_env and not HAS_LEARNT else obs, sample)

HAS_LEARNT = []
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("addition", "name"),
    [
        (WEIGHTS_DRIFT.format(by="0.01"), "resume"),
        (WEIGHTS_DRIFT.format(by="np.random.default_rng().random() / 100"), "seed"),
        (NOISY_PREDICT, "predict"),
        (UNSAVED_FLIP, "load"),
    ],
    ids=["resume", "seed", "predict", "load"],
)
def test_a_copy_that_does_not_repeat_itself_fails(addition, name, checked):
    status, output = checked(source_of("ppo_lr_schedule", addition), "--only", name)
    assert status == 1 and re.search(f"FAIL  {name} +expected ", output), output


BETA = """
class Gaussian(Gaussian):
    def __init__(self, space):
        super().__init__(space)
        self.size *= 2

    def beta(self, output):
        return torch.distributions.Beta(*(1 + nn.functional.softplus(output)).chunk(2, dim=-1))

    def greedy(self, output):
        return 2 * self.beta(output).mean - 1

    def sample(self, output):
        return 2 * self.beta(output).sample() - 1

    def log_prob_and_entropy(self, output, action):
        beta = self.beta(output)
        return beta.log_prob((action + 1) / 2).sum(dim=-1), {sign}beta.entropy().sum(dim=-1).mean()
"""
DROPOUT_FOR_A_BOX = """
class Gaussian(Gaussian):
    def log_prob_and_entropy(self, mean, action):
        return super().log_prob_and_entropy(nn.functional.dropout(mean, 0.5, self.training), action)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("addition", "name", "verdict"),
    [
        (BETA.format(sign=""), "entropy", "pass"),
        (BETA.format(sign="-"), "entropy", "FAIL"),
        (DROPOUT_FOR_A_BOX, "ratio", "FAIL"),
    ],
    ids=["beta", "wrong sign", "dropout"],
)
def test_the_policy_for_a_box_is_checked_too(addition, name, verdict, checked):
    status, output = checked(source_of("ppo_lr_schedule", addition), "--only", name)
    assert status == (verdict == "FAIL") and re.search(f"{verdict}  {name} +expected .+ Box", output), output


def test_inputs_that_change_after_the_old_log_probabilities_fail_the_ratio(checked):
    source, old = source_of("ppo_lr_schedule"), "obs=obs,"
    assert source.count(old) == 1
    status, output = checked(source.replace(old, "obs=obs + 1,"), "--only", "ratio")
    assert status == 1 and re.search(r"FAIL  ratio .+; found [1-9]e-0\d and [1-9]e-0\d", output), output


RESETS_ITS_ACTOR = """
class Agent(Agent):
    def learn(self, *args, **options):
        metrics = super().learn(*args, **options)
        nn.init.zeros_(self.actor[-1].weight)
        nn.init.zeros_(self.actor[-1].bias)
        return metrics
"""
CLIPS_AND_DOES_NOT_SCALE = """
class Gaussian(Gaussian):
    def to_env_units(self, action):
        return action.clamp(self.low, self.high)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("addition", "blames_scaling"),
    [(RESETS_ITS_ACTOR, False), (CLIPS_AND_DOES_NOT_SCALE, True)],
    ids=["resets", "clips"],
)
def test_scaling_is_blamed_only_if_unscaled_actions_are_learnt(addition, blames_scaling, checked, monkeypatch):
    monkeypatch.setattr(families.PPO, "rounds", 10)  # enough for this probe
    status, output = checked(source_of("ppo_lr_schedule", addition), "--only", "bounds")
    assert status == 1 and "A correct copy can fail too" in output, output
    assert ("actions are scaled" in output, "It also misses" in output) == (blames_scaling, not blames_scaling), output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("sac", "ddpg.py, checked with vectors and Box"),
        ("iql", "cql.py, checked with vectors and Box"),
        ("masks", "ppo_lr_schedule.py, checked with vectors and Discrete"),
        ("recurrent", "ppo_lr_schedule.py, checked with vectors and Discrete"),
        ("pixels", "ppo_lr_schedule.py, checked with images and Discrete"),
    ],
)
def test_a_recipe_gets_probes_that_it_can_learn(name, said, checked):
    status, output = checked(recipe(name), "--only", "discount", "predict")
    assert status == 0 and said in output and "2 passed" in output, output


def test_a_probe_whose_spaces_are_refused_is_skipped_with_the_reason(checked):
    status, output = checked(recipe("discrete"), "--only", "bounds", "conservative")
    assert status == 0 and re.search("skip  bounds +the copy refuses .* Box", output) and "1 passed" in output, output


def test_flags_reach_the_runs_and_a_check_can_be_skipped(checked):
    source, words = source_of("ppo_central_critic"), ["--only", "central-critic"]
    assert checked(source, *words, "--", "--critic", "local")[0] == 1
    status, output = checked(source, *words, "--skip", "central-critic", "--", "--critic", "local")
    assert status == 0 and "0 passed, 0 failed, 1 skipped" in output


DIVIDES_BY_GAMMA = """
class Agent(Agent):
    def __init__(self, args, spaces):
        super().__init__(args, spaces)
        1 / args.gamma
"""


def test_a_crash_fails_its_check_with_a_traceback_and_the_rest_go_on(checked):
    source = source_of("ppo_lr_schedule", DIVIDES_BY_GAMMA)
    status, output = checked(source, "--only", "constant", "predict")
    assert status == 1 and 'File "mine.py"' in output and "ZeroDivisionError" in output and "pass  predict" in output


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--skip", "discont"], "the checks are constant"),
        (["--only", "clip"], "no check clip for a copy of ddpg.py"),
        (["--", "--env_id=Hopper-v4"], "sets --env-id itself"),
        (["--", "--gama", "1"], "Unrecognized options: --gama"),
    ],
)
def test_bad_input_is_refused(words, cause, checked):
    status, output = checked(source_of("ddpg"), *words)
    assert status == 2 and cause in output and len(output.splitlines()) == 1


def test_a_file_that_is_no_copy_is_refused(checked):
    assert checked("x = 1") == (2, "error: mine.py has no Args: give a copy of one of the four scripts\n")


def test_a_copy_is_known_by_its_algorithm(checked):
    status, output = checked(source_of("ddpg", 'ALGORITHM = "sac"'))
    assert status == 2 and "ALGORITHM in mine.py must name the script that it comes from: ddpg, cql" in output


def test_the_list_gives_every_check_with_its_scripts_and_its_answer(capsys):
    status, output = helpers.main(check, ["--list"], capsys)
    assert status == 0 and re.findall(r"(?m)^(\S+) \(.+\)\n    \w.+\.$", output.out) == [x.name for x in CHECKS]
    assert "priorities (ddpg)\n    With full importance weights" in output.out


def test_the_noise_probe_pays_nothing_in_all():
    """A mean reward of 0.03 would be a true value of 0.6, at which a correct copy could fail `pessimism`."""
    env, rewards = probes.Noise(), []
    for seed in range(100):
        env.reset(seed=seed)
        rewards.append(env.step(env.action_space.sample())[1])
    assert sorted(rewards) == [-1] * 50 + [1] * 50
