"""Actor-critic on state vectors. Read this script first.

The actor selects actions. The critic predicts the return that follows an observation. An action
whose return exceeds the prediction becomes more probable, and otherwise less. The return is the
next n rewards plus the critic's estimate of the rest, and n distinguishes the classic methods:

    n-step A2C (the default)   python actor_critic_cartpole.py
    one-step TD                ... --num-envs 1 --num-steps 1 --learning-rate 3e-4
    Monte Carlo with baseline  ... --num-envs 1 --num-steps 500   (as long as any episode)

Sutton and Barto (2018), "Reinforcement Learning: An Introduction", sections 13.4 and 13.5, with
the n-step update and entropy bonus of Mnih et al. (2016), arxiv.org/abs/1602.01783. Departures:
the optimiser is Adam, observations and rewards are rescaled, and the loss is an undiscounted
mean over the rollout.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.spaces import Discrete, flatdim
from gymnasium.vector import VectorEnv
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.optim import Optimizer

from common import (
    Count,
    Fraction,
    NonNegative,
    Normalizer,
    Positive,
    Result,
    RewardScaler,
    Run,
    RunArgs,
    Size,
    evaluate_checkpoint,
    parse_args,
    prepare_run,
    require_actions,
    run_command,
)


@dataclass
class Args(RunArgs):
    """Each field is a flag, as are the inherited ones, such as `seed` and `evaluate`: see --help.

    Count, Size, Positive and NonNegative are range-checked numbers. A Fraction is in [0, 1].
    """

    algorithm = "actor_critic_cartpole"  # marks this script's checkpoints
    network_flags = ("hidden_size",)  # a saved run cannot change these

    env_id: str = "CartPole-v1"  # a Gymnasium id with discrete actions, module:Name or file.py:Name
    total_timesteps: Count = 200_000  # agent steps, summed over all environments
    device: str = "cpu"  # networks this small are slower on a GPU
    greedy: bool = False  # evaluate with the most probable action instead of sampling
    hidden_size: Size = 64  # units in each hidden layer
    num_envs: Size = 8  # parallel environments
    num_steps: Count = 32  # maximum steps per environment between updates: the n of n-step
    learning_rate: Positive = 3e-3  # the initial learning rate
    anneal_lr: bool = True  # decay the learning rate linearly to 0
    gamma: Fraction = 0.995  # the discount factor
    ent_coef: NonNegative = 0.01  # the weight of the entropy bonus


def make_mlp(normalizer: Normalizer, hidden_size: int, output_size: int) -> nn.Sequential:
    return nn.Sequential(
        normalizer,
        nn.Linear(len(normalizer.mean), hidden_size),
        nn.ReLU(),
        nn.Linear(hidden_size, hidden_size),
        nn.ReLU(),
        nn.Linear(hidden_size, output_size),
    )


class Agent(nn.Module):
    def __init__(self, envs: VectorEnv, args: Args) -> None:
        super().__init__()
        require_actions(envs.single_action_space, Discrete)
        self.greedy = args.greedy
        # Subtracts a running mean and divides by a standard deviation, so units do not matter.
        self.normalizer = Normalizer(flatdim(envs.single_observation_space))
        self.actor = make_mlp(self.normalizer, args.hidden_size, envs.single_action_space.n)
        self.critic = make_mlp(self.normalizer, args.hidden_size, 1)

    def get_policy(self, obs: Tensor) -> Categorical:
        return Categorical(logits=self.actor(obs))

    def get_value(self, obs: Tensor) -> Tensor:
        return self.critic(obs).squeeze(-1)

    def act(self, obs: Tensor) -> Tensor:
        """For evaluation."""
        return self.get_policy(obs).mode if self.greedy else self.get_policy(obs).sample()


def compute_n_step_returns(
    reward: Tensor,  # (T, N), like all the others
    next_value: Tensor,  # of the observation that the action led to, before any reset
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
) -> Tensor:
    """Sutton and Barto, equation 7.1, with n extending to the end of the rollout or episode."""
    returns = torch.empty_like(reward)
    next_return = next_value[-1]
    for t in reversed(range(len(reward))):
        # Truncation stops the sum but still bootstraps; only termination masks the next return.
        next_return = torch.where(truncated[t], next_value[t], next_return)
        returns[t] = next_return = reward[t] + gamma * next_return * ~terminated[t]
    return returns


def collect_rollout(
    agent: Agent, envs: VectorEnv, obs: np.ndarray, run: Run, args: Args
) -> tuple[list[np.ndarray], np.ndarray]:
    """Returns one (T steps, N envs, ...) array per field of a transition, and the next obs."""
    transitions = []
    for _ in range(args.num_steps):
        with torch.inference_mode():
            policy = agent.get_policy(torch.as_tensor(obs, device=args.device))
            action = policy.sample().cpu().numpy()
        next_obs, reward, terminated, truncated, info = envs.step(action)
        # These envs reset at once, so next_obs may start a new episode. final_obs never does.
        transitions.append((obs, action, reward, info["final_obs"], terminated, truncated))
        obs = next_obs
        run.record_steps(args.num_envs, info["episodes"])  # logs the episodes that have ended
        if (terminated | truncated).all():  # so a single environment updates once per episode
            break
    return [np.array(field) for field in zip(*transitions, strict=True)], obs


def update_agent(
    agent: Agent, optimizer: Optimizer, reward_scaler: RewardScaler, rollout: list, args: Args
) -> dict[str, Tensor]:
    obs, action, reward, next_obs, terminated, truncated = rollout
    # Divides by a running standard deviation of the returns, so that values are of order 1.
    reward = reward_scaler.normalize_reward(reward, terminated | truncated)
    obs, action, reward, next_obs, terminated, truncated = (
        torch.as_tensor(array, device=args.device)
        for array in (obs, action, reward, next_obs, terminated, truncated)
    )
    with torch.no_grad():
        next_value = agent.get_value(next_obs)
    returns = compute_n_step_returns(reward, next_value, terminated, truncated, args.gamma)

    policy = agent.get_policy(obs)
    advantage = returns - agent.get_value(obs)
    # The policy gradient. The advantage is detached so that this loss does not train the critic.
    policy_loss = -(policy.log_prob(action) * advantage.detach()).mean()
    value_loss = advantage.square().mean()
    entropy = policy.entropy().mean()

    optimizer.zero_grad()
    (policy_loss + value_loss - args.ent_coef * entropy).backward()
    optimizer.step()
    agent.normalizer.update_statistics(obs.flatten(0, 1))  # last, so the loss saw what acting saw
    return {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}


def train(
    args: Args, env_factory: Callable | None = None, on_evaluation: Callable | None = None
) -> Result:
    """`env_factory` replaces --env-id, and `on_evaluation` receives each periodic evaluation."""
    # Applies the preset or a saved run's settings, sets the seed, and opens the environments.
    with prepare_run(args, env_factory) as (args, envs):
        if args.evaluate:
            return evaluate_checkpoint(args, Agent)
        agent = Agent(envs, args).to(args.device)
        optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, fused=True)  # faster
        reward_scaler = RewardScaler(args.num_envs, args.gamma)

        # Owns the run directory, and saves the agent and each keyword argument in its checkpoints.
        with Run(
            args, envs, agent, on_evaluation, optimizer=optimizer, reward_scaler=reward_scaler
        ) as run:
            obs, _ = envs.reset(seed=run.seed)  # derived from --seed, and new after --resume
            while run.should_continue():  # until --total-timesteps, --target-return or Ctrl-C
                if args.anneal_lr:  # linearly to 0
                    optimizer.param_groups[0]["lr"] = run.anneal_value(args.learning_rate)
                rollout, obs = collect_rollout(agent, envs, obs, run, args)
                losses = update_agent(agent, optimizer, reward_scaler, rollout, args)
                run.log_losses(losses, optimizer.param_groups[0]["lr"])
                run.save_checkpoint_if_due()
                run.evaluate_if_due()
    return run.evaluate_and_summarize()


def main(args: Args) -> Result:
    return run_command(train, args)  # calls train(args), and prints a usage error as one line


if __name__ == "__main__":
    main(parse_args(Args))
