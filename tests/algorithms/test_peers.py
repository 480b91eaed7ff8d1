"""The same weights and batch through the installed peers and through our scripts, with the departures switched off."""

import math

import gymnasium as gym
import pytest
import torch

import cql
import ddpg
import ppo_central_critic as central
import ppo_lr_schedule as ppo
from helpers import close

BOX = {"obs_size": 3, "low": [-1.0], "high": [1.0], "dtype": "float32"}


def pair_up(ours, theirs):
    """Gives the peer our weights, and returns the pairs."""
    pairs = list(zip(ours, theirs, strict=True))
    for own, other in pairs:
        other.data.copy_(own.data.normal_(std=0.5))
    return pairs


def weights_of(*modules):
    return [x for module in modules for x in module.parameters()]


def record_gradients(*optimizers):
    seen = {}
    for optimizer in optimizers:
        weights = optimizer.param_groups[0]["params"]
        optimizer.register_step_pre_hook(lambda *_, weights=weights: seen.update({x: x.grad.clone() for x in weights}))
    return seen


def test_ddpg_agrees_with_stable_baselines3():
    sb3 = pytest.importorskip("stable_baselines3")
    model = sb3.DDPG("MlpPolicy", "Pendulum-v1", 1e-3, 10, tau=0.1, policy_kwargs={"net_arch": [8, 8]}, device="cpu")
    model.set_logger(sb3.common.logger.configure(format_strings=[]))
    plain = {"layer_norm": False, "saturation_weight": 0.0, "target_noise": 0.0}
    agent = ddpg.Agent(ddpg.Args(hidden_sizes=(8, 8), actor_lr=1e-3, critic_lr=1e-3, tau=0.1, **plain), BOX)
    torch.manual_seed(0)
    online = pair_up(weights_of(agent.actor, agent.critics), weights_of(model.actor, model.critic))
    targets = pair_up(
        weights_of(agent.target_actor, agent.target_critics), weights_of(model.actor_target, model.critic_target)
    )
    seen = record_gradients(
        agent.actor_optimizer, agent.critic_optimizer, model.actor.optimizer, model.critic.optimizer
    )
    obs, next_obs, action, reward = torch.randn(32, 3), torch.randn(32, 3), torch.rand(32, 1), torch.randn(32)
    terminated = (torch.arange(32) % 4 == 0).float()
    samples = sb3.common.type_aliases.ReplayBufferSamples(obs, action, next_obs, terminated[:, None], reward[:, None])
    model.replay_buffer.sample = lambda *args, **options: samples

    model.train(gradient_steps=1)
    batch = ddpg.Batch(obs, action, reward, next_obs, 0.99 * (1 - terminated), torch.ones(32))
    metrics, _ = agent.update(batch, update_actor=True)
    logged = model.logger.name_to_value
    close(metrics["losses/qf1_loss"], logged["train/critic_loss"])
    close(metrics["losses/actor_loss"], logged["train/actor_loss"])
    for own, other in online:
        close(seen[own], seen[other])
    for own, other in online + targets:
        close(own, other.detach())


def random_rollout(spaces, steps=8, envs=4):
    obs, shape = torch.randn(steps + 1, envs, spaces["obs_size"]), (steps, envs)
    action = torch.randint(2, (*shape, 1)) if "counts" in spaces else torch.randn(*shape, 1)
    terminated, never = torch.rand(shape) < 0.2, torch.zeros(shape, dtype=torch.bool)
    return ppo.Rollout(obs[:-1], action, torch.randn(shape), obs[1:], terminated, never)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_ppo_agrees_with_stable_baselines3(env_id):
    sb3 = pytest.importorskip("stable_baselines3")
    envs = sb3.common.vec_env.DummyVecEnv([lambda: gym.make(env_id)] * 4)
    settings = {"ent_coef": 0.1, "normalize_advantage": False, "policy_kwargs": {"net_arch": [8]}, "device": "cpu"}
    model = sb3.PPO("MlpPolicy", envs, 1e-2, n_steps=8, batch_size=32, n_epochs=2, **settings)
    model.set_logger(sb3.common.logger.configure(format_strings=[]))
    same = {"learning_rate": 1e-2, "update_epochs": 2, "num_minibatches": 1, "ent_coef": 0.1, "norm_adv": False}
    args = ppo.Args(env_id=env_id, hidden_sizes=(8,), normalize_returns=False, gamma=0.99, target_kl=None, **same)
    agent, policy = ppo.Agent(args, ppo.make_env(args).spaces), model.policy
    theirs = [policy.mlp_extractor.policy_net, policy.action_net, policy.mlp_extractor.value_net, policy.value_net]
    theirs = [*policy.parameters(recurse=False), *(x for module in theirs for x in module.parameters())]
    torch.manual_seed(0)
    pairs, rollout = pair_up(agent.parameters(), theirs), random_rollout(agent.spaces)
    seen, buffer = record_gradients(agent.optimizer, model.policy.optimizer), model.rollout_buffer
    with torch.no_grad():
        for t, (obs, action, reward) in enumerate(zip(*rollout[:3], strict=True)):
            value, log_prob, _ = model.policy.evaluate_actions(
                obs, action if action.is_floating_point() else action[:, 0]
            )
            starts = rollout.terminated[t - 1].numpy() & (t > 0)
            buffer.add(obs.numpy(), action.numpy(), reward.numpy(), starts, value, log_prob)
        last_value = model.policy.predict_values(rollout.next_obs[-1])
    buffer.compute_returns_and_advantage(last_value, rollout.terminated[-1].numpy())

    model.train()
    metrics, logged = agent.learn(rollout, lr_factor=1.0), model.logger.name_to_value
    close(metrics["losses/policy_loss"], logged["train/policy_gradient_loss"])
    close(metrics["losses/value_loss"], logged["train/value_loss"])
    close(metrics["losses/entropy"], -logged["train/entropy_loss"])
    for own, other in pairs:  # the gradients are the second epoch's, in which the ratio has left 1
        close(seen[own], seen[other])
        close(own, other.detach())


@pytest.mark.parametrize("spaces", [BOX, {"obs_size": 3, "counts": 2, "start": 0, "dtype": "int64"}])
def test_the_central_critic_with_one_agent_is_ppo(spaces):
    same = {"learning_rate": 1e-3, "num_minibatches": 1, "ent_coef": 0.1, "hidden_sizes": (8,)}
    same |= {"gamma": 0.99, "update_epochs": 4, "target_kl": None}
    agent, team = ppo.Agent(ppo.Args(**same), spaces), central.Agent(central.Args(**same), {"solo": spaces})
    torch.manual_seed(0)
    pairs, seen = (
        pair_up(agent.parameters(), team.parameters()),
        record_gradients(agent.optimizer, team.learners[0].optimizer),
    )
    for _ in range(3):
        rollout = random_rollout(spaces)
        ours = agent.learn(rollout, 1.0)
        always = torch.ones_like(rollout.terminated)
        theirs, explained = team.learn([central.Rollout(*rollout, always, always)], 1.0)
        theirs["losses/explained_variance"] = explained["solo"]
        close([ours[tag] for tag in theirs], list(theirs.values()))
    for own, other in pairs:
        close(seen[own], seen[other])
        close(own, other.detach())


def test_one_whole_update_of_the_papers_cql_agrees_with_d3rlpy(monkeypatch):
    """Both sides get the same draws: every normal is `noise` by row, and the uniform actions are `uniform`."""
    d3rlpy = pytest.importorskip("d3rlpy")
    encoder = d3rlpy.models.VectorEncoderFactory([8])
    rates = {"actor_learning_rate": 3e-5, "critic_learning_rate": 3e-4, "temp_learning_rate": 3e-5}
    settings = {"conservative_weight": 10.0, "alpha_learning_rate": 0.0, "alpha_threshold": 0.0, "n_action_samples": 10}
    config = d3rlpy.algos.CQLConfig(actor_encoder_factory=encoder, critic_encoder_factory=encoder, **rates, **settings)
    model = config.create()
    model.create_impl((3,), 2)
    impl, agent = (
        model.impl,
        cql.Agent(cql.Args(preset="paper", hidden_sizes=(8,)), BOX | {"low": [-1.0] * 2, "high": [1.0] * 2}),
    )
    torch.manual_seed(0)
    critics = pair_up(agent.critic.parameters(), impl.q_function.parameters())
    targets = pair_up(agent.target_critic.parameters(), impl.modules.targ_q_funcs.parameters())
    hidden, bias, *heads = impl.policy.parameters()  # the mean's weight and bias, then the log-std's
    actor = pair_up(agent.actor.net[0].parameters(), [hidden, bias])
    for index, own in enumerate(agent.actor.net[-1].parameters()):
        own.data.normal_(std=0.2)
        for other, half in zip(heads[index::2], own.data.chunk(2), strict=True):
            other.data.copy_(half)

    obs, next_obs, action, reward = torch.randn(16, 3), torch.randn(16, 3), torch.rand(16, 2), torch.randn(16)
    noise, uniform, terminated = torch.randn(16, 2), 2 * torch.rand(10, 16, 2) - 1, torch.arange(16) % 4 == 0
    their_uniform = uniform.transpose(0, 1).flatten(0, 1)
    monkeypatch.setattr(torch, "randn_like", lambda x: noise.expand_as(x))
    monkeypatch.setattr(torch.distributions.normal, "_standard_normal", lambda shape, **_: noise.expand(shape))
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda x, *_: x.copy_(uniform if x.dim() == 3 else their_uniform))
    # d3rlpy's target takes the policy's greedy action, and the authors' a sampled one.
    next_q = impl._targ_q_func_forwarder.compute_target(next_obs, impl.inner_sample_action(next_obs), reduction="min")
    monkeypatch.setattr(type(impl), "_compute_deterministic_target", lambda *_: next_q.detach())
    optimizers = [x.optim for x in (impl.modules.actor_optim, impl.modules.critic_optim, impl.modules.temp_optim)]
    seen = record_gradients(agent.actor_optimizer, agent.critic_optimizer, *optimizers)
    columns = {"observations": obs, "actions": action, "rewards": reward[:, None], "next_observations": next_obs}
    columns |= {"next_actions": action, "returns_to_go": reward[:, None], "terminals": terminated[:, None].float()}
    theirs = impl.inner_update(
        d3rlpy.torch_utility.TorchMiniBatch(**columns, intervals=torch.ones(16, 1), device="cpu"), 0
    )
    batch = cql.Batch(obs, action, reward[None], next_obs[None], terminated[None], terminated[None] & False)
    ours = agent.update(batch, only_clone=False)

    close(ours["losses/qf_loss"] + 2 * 10 * math.log(30), theirs["critic_loss"], 1e-4)  # it sums over the 30 actions
    close(ours["losses/actor_loss"], theirs["actor_loss"], 1e-4)
    for own, other in critics + actor:
        close(seen[own], seen[other], 1e-4)
    for own, other in critics + targets + actor:
        close(own, other.detach(), 1e-6)
    close(agent.log_alpha, next(impl.modules.log_temp.parameters()).item(), 1e-7)
    assert agent.log_alpha != 0
