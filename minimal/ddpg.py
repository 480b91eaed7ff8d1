"""Deep deterministic policy gradient (DDPG), for continuous actions.

A critic Q(s, a) learns from replayed transitions, against targets that slowly moving copies of both networks give.
An actor mu(s) learns to pick the action that the critic rates highest. Noise on its actions does the exploring.
Lillicrap et al. 2016, Continuous control with deep reinforcement learning, https://arxiv.org/abs/1509.02971
Shapes: B batch, O observation size, A action size. Actions lie in [-1, 1] until to_env_units maps them.
The full script, ../ddpg.py, trains to the same weights. It adds resuming, parallel envs and prioritised replay.
"""

import copy
import time
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter


class Quick(int): ...  # a default for quick results, which a long run replaces; a number that you give is kept


@dataclass
class Args:
    gamma: float = 0.99  # discount factor
    n_step: int = Quick(3)  # rewards summed before bootstrapping (paper, and a long run: 1); old actions bias them
    tau: float = 0.02  # how far each update moves the targets (paper: 0.001)
    actor_lr: float = 1e-3  # the actor's learning rate (paper: 1e-4)
    critic_lr: float = 2e-3  # the critic's learning rate (paper: 1e-3)
    anneal_lr_after: int = 100_000  # in a longer run, rates and noise fall to 0 from this step on (paper: never)
    target_noise: float = 0.1  # on the target's action (paper: 0). Deviation: as in TD3, it blurs false peaks of Q
    calibration_rate: float = 2e-3  # how fast a critic that overrates comes to lean low (paper: 0)
    caution: int = Quick(1)  # if the agent can fall, how many times a low target outweighs a high one (a long run: 4)
    recency: int = Quick(1)  # if it cannot, how strongly replay favours new rows (paper: 1, uniform; a long run: 3)
    hidden_sizes: tuple[int, ...] = (128, 128)  # widths of both networks (paper: 400 300)
    batch_size: int = 128  # transitions in an update (paper: 64)
    buffer_size: int = 1_000_000  # transitions kept for replay
    learning_starts: int = Quick(2_000)  # random steps first (paper: 0); a long run takes more, to find a better gait
    exploration_noise: float = 0.4  # the first scale of the Gaussian noise (paper: Ornstein-Uhlenbeck noise)
    final_noise: float = 0.1  # its last scale, which only a longer run reaches
    noise_anneal_steps: int = 20_000  # env steps from the first scale to the last

    env_id: str = "Pendulum-v1"  # a registered id, or module:Id for your own
    total_timesteps: int = 15_000  # env steps
    eval_every: int = 1_000  # env steps between evaluations
    eval_episodes: int = 10  # greedy episodes in an evaluation
    seed: int = 1  # the same seed gives the same weights on the CPU
    cuda: bool = False  # train on the GPU, if there is one


def mlp(in_size: int, hidden_sizes: tuple[int, ...], out_size: int, layer_norm: bool) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in hidden_sizes:
        layers += [nn.Linear(in_size, width), *([nn.LayerNorm(width)] if layer_norm else []), nn.ReLU()]
        in_size = width
    head = nn.Linear(in_size, out_size)
    for parameter in head.parameters():  # as in the paper: outputs start near 0, where tanh still has a gradient
        nn.init.uniform_(parameter, -3e-3, 3e-3)
    return nn.Sequential(*layers, head)


class Critic(nn.Module):
    def __init__(self, obs_size: int, action_size: int, hidden_sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.net = mlp(obs_size + action_size, hidden_sizes, 1, layer_norm=True)  # Deviation: stops Q from exploding

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:  # [B, O], [B, A] -> [B]
        return self.net(torch.cat([obs, action], dim=-1)).squeeze(-1)


class Agent(nn.Module):
    def __init__(self, args: Args, obs_size: int, action_size: int) -> None:
        super().__init__()
        self.args, self.normalize, self.cap = args, Normalizer(obs_size), 0.5  # the expectile stays at or below cap
        self.expectile = nn.Buffer(torch.tensor(0.5))  # at 0.5, Q learns the mean of its targets; below, it leans low
        self.actor = mlp(obs_size, args.hidden_sizes, action_size, layer_norm=False)  # mu(s) = tanh(actor(s))
        self.critic = Critic(obs_size, action_size, args.hidden_sizes)
        self.target_actor, self.target_critic = copy.deepcopy(self.actor), copy.deepcopy(self.critic)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), args.actor_lr, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), args.critic_lr, fused=True)

    def act(self, obs: Tensor) -> Tensor:  # [O] -> [A]
        return self.actor(self.normalize(obs.float())).tanh().detach()

    def update(self, batch: tuple[Tensor, ...], update_actor: bool) -> Tensor:
        """The inner loop of the paper's Algorithm 1. Q is learnt in units of a typical reward, whatever its size."""
        obs, action, reward, next_obs, discount, fresh = batch  # reward sums k <= n steps; discount is gamma**k or 0
        obs, next_obs, unit = self.normalize(obs), self.normalize(next_obs), self.normalize.reward_unit

        # The critic: minimise (y - Q(s, a))**2, where y = reward + discount * Q'(s', mu'(s')).
        with torch.no_grad():
            next_action = self.target_actor(next_obs).tanh()
            next_action = (next_action + self.args.target_noise * torch.randn_like(next_action)).clamp(-1, 1)
            y = reward / unit + discount * self.target_critic(next_obs, next_action)
        q = self.critic(obs, action)
        # Deviation: the actor seeks out the critic's errors, and y copies them, so Q comes to overrate. Fresh rows, not
        # yet fitted, show it as y < Q on average. While they do, the expectile falls, and low y weigh more than high.
        row_weight = 2 * torch.where(y > q, self.expectile, 1 - self.expectile)
        descend(self.critic_optimizer, (row_weight * (y - q).square()).mean())
        self.expectile.add_(self.args.calibration_rate * (fresh * (y - q.detach())).mean()).clamp_(0.1, self.cap)

        # The actor: maximise Q(s, mu(s)). The chain rule makes this the deterministic policy gradient.
        if update_actor:
            pre_tanh = self.actor(obs)
            actor_loss = -self.critic(obs, pre_tanh.tanh()).mean()
            saturation_penalty = (pre_tanh.abs() - 2.5).relu().square().mean()  # Deviation: out there, tanh is flat
            descend(self.actor_optimizer, actor_loss + saturation_penalty)

        # The targets: target = (1 - tau) * target + tau * online.
        for target, online in ((self.target_actor, self.actor), (self.target_critic, self.critic)):
            for target_weight, weight in zip(target.parameters(), online.parameters(), strict=True):
                target_weight.data.lerp_(weight.data, self.args.tau)
        return unit * q.detach().mean()  # in the env's units, for the log


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])  # only these need gradients, which saves time
    optimizer.step()


class ReplayBuffer:
    """A ring of n-step transitions. Each step opens a row, and adds its reward to the episode's last n rows."""

    def __init__(self, args: Args, obs_size: int, action_size: int, device: torch.device) -> None:
        self.gamma, self.added, self.size = args.gamma, 0, min(args.buffer_size, args.total_timesteps)
        self.obs, self.next_obs = (torch.empty(self.size, obs_size, device=device) for _ in range(2))
        self.reward, self.discount = (torch.empty(self.size, device=device) for _ in range(2))
        self.action = torch.empty(self.size, action_size, device=device)
        self.open_rows: deque[int] = deque(maxlen=args.n_step)

    def add(self, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, terminated: bool, ended: bool) -> None:
        new, self.added = self.added % self.size, self.added + 1
        self.obs[new], self.action[new], self.reward[new], self.discount[new] = obs, action, 0, 1
        self.open_rows.append(new)
        for row in self.open_rows:  # after k steps: reward = r_0 + gamma * r_1 + ..., and discount = gamma**k
            self.reward[row] += self.discount[row] * reward
            self.discount[row] *= 0 if terminated else self.gamma  # a time limit is no termination: it bootstraps
            self.next_obs[row] = next_obs
        if ended:
            self.open_rows.clear()

    def sample(self, batch_size: int, recency: int) -> tuple[Tensor, ...]:
        newest, filled = self.added - 1, min(self.added, self.size)
        age = (newest - torch.randint(filled, (batch_size,), device=self.obs.device)) % self.size
        age = (age * (age.double() / filled) ** (recency - 1)).long()  # Deviation: new rows show today's policy
        rows, fresh = (newest - age) % self.size, age <= filled // 100  # the newest hundredth
        return self.obs[rows], self.action[rows], self.reward[rows], self.next_obs[rows], self.discount[rows], fresh


def train(args: Args) -> Agent:
    long_run: dict[str, Any] = {"n_step": 1, "learning_starts": 25_000, "caution": 4, "recency": 3}
    if args.total_timesteps >= 250_000:
        args = replace(args, **{name: x for name, x in long_run.items() if isinstance(vars(args)[name], Quick)})
    torch.set_num_threads(1)  # the networks are small, and parallel runs should not fight
    torch.manual_seed(args.seed)
    np.random.seed(args.seed)
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    env, eval_env = make_env(args.env_id), make_env(args.env_id)
    obs_size, action_size = gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)
    agent = Agent(args, obs_size, action_size).to(device)
    buffer, recency = ReplayBuffer(args, obs_size, action_size, device), args.recency
    writer = SummaryWriter(f"runs/ddpg__{args.seed}__{time.time_ns()}")
    print(f"training on {device}; logs and weights go to {writer.log_dir}")

    obs = torch.tensor(env.reset(seed=int(torch.randint(2**31 - 2**20, ())))[0]).float().to(device)  # from --seed
    for step in range(1, args.total_timesteps + 1):
        # Deviation: a long run ends at low rates and noise, or a good policy would keep being lost again.
        fade = (1 - max(step - args.anneal_lr_after, 0) / max(args.total_timesteps - args.anneal_lr_after, 1)) ** 2
        # Act: at random at first, then with the actor and noise that shrinks.
        agent.normalize.observe(obs)
        if step <= args.learning_starts:
            action = torch.empty(action_size, device=device).uniform_(-1, 1)
        else:
            noise_scale = np.interp(step - 1, [0, args.noise_anneal_steps], [args.exploration_noise, args.final_noise])
            action = (agent.act(obs) + fade * noise_scale * torch.randn(action_size, device=device)).clamp(-1, 1)

        # Step, and store the true next observation before any reset replaces it.
        raw_obs, raw_reward, terminated, truncated, info = env.step(to_env_units(action, env))
        outcome = torch.tensor(np.append(raw_obs, np.asarray(raw_reward))).float().to(device)  # one copy to a GPU
        next_obs, reward = outcome[:-1], outcome[-1]
        agent.normalize.observe_reward(reward)
        buffer.add(obs, action, reward, next_obs, terminated, ended=terminated or truncated)
        if terminated:  # Deviation: an agent that can fall must shun risks, and keep replaying its old falls
            agent.cap, recency = 1 / (1 + args.caution), 1
        if terminated or truncated:
            writer.add_scalar("charts/episodic_return", info["episode"]["r"], step)
        obs = torch.tensor(env.reset()[0]).float().to(device) if terminated or truncated else next_obs

        if step > args.learning_starts:  # Learn. Deviation: the actor does so every second time, which is cheaper
            agent.actor_optimizer.param_groups[0]["lr"] = fade * args.actor_lr
            agent.critic_optimizer.param_groups[0]["lr"] = fade * args.critic_lr
            q = agent.update(buffer.sample(args.batch_size, recency), (step - args.learning_starts) % 2 == 1)
            if step % 100 == 0:
                writer.add_scalar("losses/qf1_values", q.item(), step)

        if step % args.eval_every == 0 or step == args.total_timesteps:
            eval_return = evaluate(agent, eval_env, args.eval_episodes, device)
            writer.add_scalar("eval/episodic_return", eval_return, step)
            print(f"step {step}: evaluation return {eval_return:.2f}")

    torch.save(agent.state_dict(), f"{writer.log_dir}/agent.pt")
    writer.close()
    return agent


class Normalizer(nn.Module):
    """Deviation: running statistics, in place of the paper's batch norm, so that one setting suits any units."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))  # long runs need float64
        self.mean = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.var = nn.Buffer(torch.ones(size, dtype=torch.float64))
        self.reward_unit = nn.Buffer(torch.ones(()))  # the rewards' root mean square; the critic's Q is in this unit

    def observe(self, obs: Tensor) -> None:  # [O]
        share = 1 / self.count.add_(1)  # of this observation in all so far
        self.var.lerp_((1 - share) * (obs - self.mean).square(), share)  # a.lerp_(b, w) sets a to a + w * (b - a)
        self.mean.lerp_(obs.double(), share)

    def observe_reward(self, reward: Tensor) -> None:  # one for each observation
        self.reward_unit.square_().lerp_(reward.square(), 1 / self.count.float()).sqrt_().clamp_(min=1e-12)

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.mean) / (self.var + 1e-8).sqrt()).float().clamp(-10, 10)


def make_env(env_id: str) -> gym.Env:
    env = gym.make(env_id)  # Your wrappers go here. Evaluation gets its own, so they must keep no running statistics.
    space = env.action_space
    if not isinstance(space, gym.spaces.Box) or space.dtype.kind != "f" or np.abs([space.low, space.high]).max() > 1e9:
        raise SystemExit(f"this file, like the full ../ddpg.py, needs a bounded Box of floats for actions, not {space}")
    return gym.wrappers.RecordEpisodeStatistics(gym.wrappers.FlattenObservation(env))


def to_env_units(action: Tensor, env: Any) -> np.ndarray:
    low, high = torch.tensor(env.action_space.low), torch.tensor(env.action_space.high)
    return torch.lerp(low, high, (action.cpu().to(low.dtype).view(low.shape) + 1) / 2).clamp(low, high).numpy()


def evaluate(agent: Agent, env: Any, episodes: int, device: torch.device) -> float:
    """The mean return without noise. If the env has no time limit, episodes are cut at 10,000 steps."""
    total = 0.0
    for episode in range(episodes):
        obs, _ = env.reset(seed=1000 + episode)
        for _ in range(env.spec.max_episode_steps or 10_000):
            obs, reward, terminated, truncated, _ = env.step(to_env_units(agent.act(torch.tensor(obs).to(device)), env))
            total += float(reward)
            if terminated or truncated:
                break
    return total / episodes


if __name__ == "__main__":
    train(tyro.cli(Args))
