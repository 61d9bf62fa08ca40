"""Actor-critic on state vectors. Read this script first.

The actor selects actions. The critic predicts the return that follows an observation. An action
whose return exceeds the prediction becomes more probable, and otherwise less. The return is the
next n rewards plus the critic's estimate of the rest, and n distinguishes the classic methods:

    n-step A2C (the default)   python actor_critic_cartpole.py
    one-step TD                ... --num-envs 1 --num-steps 1 --learning-rate 3e-4
    Monte Carlo with baseline  ... --num-envs 1 --num-steps 500   (as long as any episode)

Sutton and Barto (2018), "Reinforcement Learning: An Introduction", sections 13.4 and 13.5, with
the n-step update and entropy bonus of Mnih et al. (2016), arxiv.org/abs/1602.01783. Departures:
the optimiser is Adam, observations and returns are standardised, and the loss is an undiscounted
mean over the rollout.
"""

from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.optim import Optimizer

from common.args import Count, Fraction, NonNegative, Positive, RunArgs, Size, parse_args
from common.checkpoint import rename_keys
from common.envs import AgentVectorEnv, EnvFactory, make_envs
from common.errors import require
from common.evaluation import Result, evaluate_checkpoint
from common.layers import Normalizer
from common.optim import FusedAdam, set_learning_rate
from common.run import EvaluationHook, Run, prepare_args
from common.runtime import configure_runtime, require_memory, run_command


@dataclass
class Args(RunArgs):
    algorithm = "actor_critic_cartpole"
    env_hint = "use ppo_control.py for vectors, else ppo_atari.py or ppo_multimodal.py"
    network_flags = ("hidden_size",)

    env_id: str = "CartPole-v1"  # a Gymnasium id with discrete actions, module:Name or file.py:Name
    total_timesteps: Count = 200_000  # agent steps, summed over all environments
    greedy: bool = False  # evaluate with the most probable action instead of sampling
    hidden_size: Size = 64  # units in each hidden layer
    num_envs: Size = 8  # parallel environments
    num_steps: Count = 32  # maximum steps per environment between updates: the n of n-step
    learning_rate: Positive = 3e-3  # the initial learning rate
    anneal_lr: bool = True  # decay the learning rate linearly to 0
    gamma: Fraction = 0.995  # the discount factor
    ent_coef: NonNegative = 0.01  # the weight of the entropy bonus

    def is_faster_on_cpu(self) -> bool:
        return self.hidden_size <= 256

    @staticmethod
    def migrate_format_1(checkpoint: dict) -> None:
        rename_keys(checkpoint, {"obs_stats": "normalizer", "return_stats": "return_normalizer"})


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
    def __init__(self, envs: AgentVectorEnv, args: Args) -> None:
        super().__init__()
        actions = envs.single_action_space
        require(isinstance(actions, Discrete), "these actions are not Discrete; use ppo_control.py")
        self.greedy = args.greedy
        # Running means and variances, so that the environment's units do not matter.
        self.normalizer = Normalizer(*envs.obs_shape)
        self.return_normalizer = Normalizer()
        self.actor = make_mlp(self.normalizer, args.hidden_size, envs.num_actions)
        self.critic = make_mlp(self.normalizer, args.hidden_size, 1)

    def get_value(self, obs: Tensor) -> Tensor:
        standardized_value = self.critic(obs).squeeze(-1)
        return self.return_normalizer.mean + self.return_normalizer.std * standardized_value

    def act(self, obs: Tensor) -> Tensor:
        policy = Categorical(logits=self.actor(obs))
        return policy.mode if self.greedy and not self.training else policy.sample()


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


def collect_rollout(agent: Agent, obs: np.ndarray, run: Run, args: Args) -> tuple[list, np.ndarray]:
    """Returns one (T, N, ...) tensor per field of a transition, and the next observation."""
    transitions = []
    for _ in range(args.num_steps):
        with torch.inference_mode():
            action = agent.act(torch.as_tensor(obs, device=args.device)).cpu().numpy()
        next_obs, reward, terminated, truncated, info = run.envs.step(action)
        # Where an episode ended, final_obs is its last observation, and next_obs starts a new one.
        transitions.append((obs, action, reward, info["final_obs"], terminated, truncated))
        obs = next_obs
        run.record_steps(args.num_envs, info["episodes"])
        if (terminated | truncated).all():  # so a single environment updates once per episode
            break
    fields = zip(*transitions, strict=True)
    return [torch.as_tensor(np.array(x), device=args.device) for x in fields], obs


def update_agent(
    agent: Agent, optimizer: Optimizer, rollout: list, args: Args
) -> dict[str, Tensor]:
    obs, action, reward, next_obs, terminated, truncated = rollout
    with torch.no_grad():
        next_value = agent.get_value(next_obs)
    returns = compute_n_step_returns(reward, next_value, terminated, truncated, args.gamma)
    agent.return_normalizer.update_statistics(returns.flatten())

    policy = Categorical(logits=agent.actor(obs))
    advantage = (returns - agent.get_value(obs)) / agent.return_normalizer.std
    # The policy gradient. The advantage is detached so that this loss does not train the critic.
    policy_loss = -(policy.log_prob(action) * advantage.detach()).mean()
    value_loss = advantage.square().mean()
    entropy = policy.entropy().mean()

    optimizer.zero_grad()
    (policy_loss + value_loss - args.ent_coef * entropy).backward()
    optimizer.step()
    agent.normalizer.update_statistics(obs.flatten(0, 1))
    return {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}


def train(
    args: Args, env_factory: EnvFactory | None = None, on_evaluation: EvaluationHook | None = None
) -> Result:
    args = prepare_args(args, env_factory)
    if args.evaluate:
        return evaluate_checkpoint(args, Agent)
    with configure_runtime(args) as device, make_envs(args, args.num_envs) as envs:
        step_bytes = 48 * envs.obs_shape[0] + 32 * args.hidden_size
        require_memory(args.num_steps, args.num_envs * step_bytes, "--num-steps")
        agent = Agent(envs, args).to(device)
        optimizer = FusedAdam(agent.parameters(), args.learning_rate)

        with Run(args, envs, agent, on_evaluation, optimizer=optimizer) as run:
            obs, _ = envs.reset(seed=run.seed)
            while run.should_continue():
                learning_rate = run.anneal_value(args.learning_rate, args.anneal_lr)
                set_learning_rate(optimizer, learning_rate)
                rollout, obs = collect_rollout(agent, obs, run, args)
                run.log_losses(update_agent(agent, optimizer, rollout, args), learning_rate)
                run.save_checkpoint_if_due()
                run.evaluate_if_due()
    return run.evaluate_and_summarize()


def main(args: Args) -> Result:
    return run_command(train, args)


if __name__ == "__main__":
    main(parse_args(Args))
