"""Parallelised Q-Network (PQN): Q-learning with no replay buffer and no target network.

Parallel environments decorrelate the samples, and LayerNorm keeps bootstrapping stable.

Gallici et al. (2024), "Simplifying Deep Temporal Difference Learning", arxiv.org/abs/2407.04811.
Departures: the optimiser is Adam, observations and rewards are rescaled by running statistics, and
the returns bootstrap at truncation. docs/extending.md describes everything that this file imports.

    python examples/pqn.py --env-id CartPole-v1
"""

from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.spaces import Discrete, flatdim
from gymnasium.vector import VectorEnv
from torch import Tensor, nn

from common import (
    Count,
    Fraction,
    Positive,
    Result,
    RewardScaler,
    Run,
    RunArgs,
    Size,
    evaluate_checkpoint,
    make_normalizer,
    parse_args,
    prepare_run,
    require_actions,
    require_even_minibatches,
    run_command,
)


@dataclass
class Args(RunArgs):
    algorithm = "pqn"
    network_flags = ("hidden_size",)

    env_id: str = "CartPole-v1"  # a Gymnasium id with discrete actions, module:Name or file.py:Name
    total_timesteps: Count = 200_000  # agent steps, summed over all environments
    hidden_size: Size = 64  # units in each hidden layer
    num_envs: Size = 32  # parallel environments
    num_steps: Count = 32  # steps per environment between updates
    num_minibatches: Count = 4  # gradient steps per epoch
    update_epochs: Count = 4  # epochs over each rollout
    learning_rate: Positive = 2e-3  # the initial learning rate; it decays linearly to 0
    gamma: Fraction = 0.99  # the discount factor
    q_lambda: Fraction = 0.95  # 0 gives one-step Q-learning, 1 Monte Carlo returns
    end_e: Fraction = 0.2  # the final probability of a random action
    exploration_fraction: Positive = 0.2  # epsilon decays from 1 over this fraction of the run
    max_grad_norm: Positive = 10.0  # the gradient's norm is clipped to this

    def validate_args(self) -> None:
        require_even_minibatches(self.num_envs * self.num_steps, self.num_minibatches)


class Agent(nn.Module):
    def __init__(self, envs: VectorEnv, args: Args) -> None:
        super().__init__()
        require_actions(envs.single_action_space, Discrete)
        self.normalizer, width = make_normalizer(envs), args.hidden_size
        self.network = nn.Sequential()
        for input_size in (flatdim(envs.single_observation_space), width):
            self.network.extend([nn.Linear(input_size, width), nn.LayerNorm(width), nn.ReLU()])
        self.network.append(nn.Linear(width, flatdim(envs.single_action_space)))

    def forward(self, obs: Tensor) -> Tensor:
        return self.network(self.normalizer(obs))  # (..., actions)

    def act(self, obs: Tensor) -> Tensor:
        return self(obs).argmax(-1)


def compute_lambda_returns(
    reward: Tensor,  # (T, N), like terminated and truncated
    next_q_values: Tensor,  # (T, N, actions) of the observation that the action led to
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    q_lambda: float,
) -> Tensor:
    """Peng's Q(lambda): G = r + gamma * ((1 - lambda) * max Q' + lambda * G')."""
    next_value = next_q_values.amax(-1)
    returns = reward + gamma * next_value * ~terminated
    decay = gamma * q_lambda * ~(terminated | truncated)
    for t in reversed(range(len(reward) - 1)):
        returns[t] += decay[t] * (returns[t + 1] - next_value[t])
    return returns


@torch.no_grad()
def collect_rollout(
    agent: Agent, envs: VectorEnv, obs: np.ndarray, scaler: RewardScaler, run: Run, args: Args
) -> tuple[list[Tensor], np.ndarray]:
    """Returns obs, action and return, each (T * N, ...), and the next obs."""
    steps = []
    for _ in range(args.num_steps):
        epsilon = max(args.end_e, 1 - run.step / (args.exploration_fraction * args.total_timesteps))
        action = agent.act(torch.as_tensor(obs, device=args.device)).cpu().numpy()
        is_random = np.random.random(args.num_envs) < epsilon
        action[is_random] = np.random.randint(envs.single_action_space.n, size=is_random.sum())
        next_obs, reward, terminated, truncated, info = envs.step(action)
        reward = scaler.normalize_reward(reward, terminated)
        steps.append((obs, action, reward, info["final_obs"], terminated, truncated))
        obs = next_obs
        run.record_steps(args.num_envs, info["episodes"])
    columns = (torch.as_tensor(np.array(x), device=args.device) for x in zip(*steps, strict=True))
    observations, actions, rewards, final_obs, terminations, truncations = columns
    inputs = rewards, agent(final_obs), terminations, truncations
    returns = compute_lambda_returns(*inputs, args.gamma, args.q_lambda)
    return [x.flatten(0, 1) for x in (observations, actions, returns)], obs


def update_agent(
    agent: Agent, optimizer: torch.optim.Optimizer, batch: list[Tensor], args: Args
) -> dict[str, Tensor]:
    obs, action, returns = batch
    for _ in range(args.update_epochs):
        for rows in torch.randperm(len(obs), device=args.device).chunk(args.num_minibatches):
            q_value = agent(obs[rows]).gather(1, action[rows, None]).squeeze(1)
            loss = (q_value - returns[rows]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
            optimizer.step()
    agent.normalizer.update_statistics(obs)
    return {"td_loss": loss, "q_values": q_value.mean()}


def train(args: Args) -> Result:
    with prepare_run(args) as (args, envs):
        if args.evaluate:
            return evaluate_checkpoint(args, Agent)
        agent = Agent(envs, args).to(args.device)
        optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, fused=True)
        scaler = RewardScaler(args.num_envs, args.gamma)
        with Run(args, envs, agent, optimizer=optimizer, reward_scaler=scaler) as run:
            obs, _ = envs.reset(seed=run.seed)
            while run.should_continue():
                optimizer.param_groups[0]["lr"] = run.anneal_value(args.learning_rate)
                batch, obs = collect_rollout(agent, envs, obs, scaler, run, args)
                losses = update_agent(agent, optimizer, batch, args)
                run.log_losses(losses, optimizer.param_groups[0]["lr"])
                run.save_checkpoint_if_due()
                run.evaluate_if_due()
    return run.evaluate_and_summarize()


if __name__ == "__main__":
    run_command(train, parse_args(Args))
