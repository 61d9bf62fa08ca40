"""For benchmark.py: Stable-Baselines3 and SBX, configured for the work that Args describe."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
import stable_baselines3
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.atari_wrappers import WarpFrame
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack, VecNormalize

from common.envs import make_envs
from common.envs.retro import Game, find_levels
from common.errors import import_extra


class PlainRLEncoder(BaseFeaturesExtractor):
    def __init__(self, space: gym.Space, encoder: torch.nn.Module, width: int) -> None:
        super().__init__(space, width)
        self.encoder = encoder.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self.encoder(obs)


class TimingCallback(BaseCallback):
    def __init__(self, record_progress: Callable[[int, list[float]], bool]) -> None:
        super().__init__()
        self.record_progress, self.should_continue = record_progress, True

    def _on_rollout_start(self) -> None:
        returns = [episode["r"] for episode in self.model.ep_info_buffer or []][-20:]
        self.should_continue = self.record_progress(self.model.num_timesteps, returns)

    def _on_step(self) -> bool:
        return self.should_continue


def make_atari_envs(args: Any) -> VecEnv:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    size = {"screen_size": args.screen_size}
    envs = make_atari_env(args.env_id, args.num_envs, wrapper_kwargs=size)
    return VecFrameStack(envs, args.frame_stack)


def get_ppo_kwargs(args: Any) -> dict[str, Any]:
    return dict(
        n_steps=args.num_steps,
        batch_size=args.num_envs * args.num_steps // args.num_minibatches,
        n_epochs=args.update_epochs,
        ent_coef=args.ent_coef or 0,
        device=args.device,
    )


def build_agent(script: Any, args: Any) -> Any:
    with make_envs(args, 1) as envs:
        return script.Agent(envs, replace(args, precision="float32"))


def get_encoder_kwargs(encoder: torch.nn.Module, width: int) -> dict[str, Any]:
    """The policy_kwargs that put SB3's heads directly on `encoder`."""
    kwargs = dict(encoder=encoder, width=width)
    return dict(
        features_extractor_class=PlainRLEncoder, features_extractor_kwargs=kwargs, net_arch=[]
    )


def make_ppo_atari_peer(script: Any, args: Any) -> PPO:
    policy = {}
    if args.network != "nature":  # SB3's default is the Nature network
        agent = build_agent(script, args)
        policy = get_encoder_kwargs(agent.encoder, agent.actor.in_features)
    return PPO("CnnPolicy", make_atari_envs(args), policy_kwargs=policy, **get_ppo_kwargs(args))


def make_ppo_control_peer(script: Any, args: Any, library: Any = stable_baselines3) -> Any:
    envs = VecNormalize(make_vec_env(args.env_id, args.num_envs))
    policy: dict[str, Any] = dict(net_arch=[args.hidden_size] * 2)
    if not args.memory:
        return library.PPO("MlpPolicy", envs, policy_kwargs=policy, **get_ppo_kwargs(args))
    # sb3-contrib has no GRU. One shared LSTM of the same width is its closest and fastest option.
    policy |= dict(lstm_hidden_size=args.hidden_size, shared_lstm=True, enable_critic_lstm=False)
    return RecurrentPPO("MlpLstmPolicy", envs, policy_kwargs=policy, **get_ppo_kwargs(args))


def make_actor_critic_cartpole_peer(script: Any, args: Any) -> A2C:
    envs = make_vec_env(args.env_id, args.num_envs)
    return A2C("MlpPolicy", envs, n_steps=args.num_steps, device=args.device)


def get_replay_kwargs(args: Any) -> dict[str, Any]:
    return dict(
        buffer_size=args.buffer_size,
        learning_starts=args.learning_starts,
        batch_size=args.batch_size,
        train_freq=max(args.train_frequency // args.num_envs, 1),
        gradient_steps=max(args.num_envs // args.train_frequency, 1),
        device=args.device,
    )


def make_ddpg_continuous_peer(script: Any, args: Any, library: Any = stable_baselines3) -> Any:
    return (library.TD3 if args.twin_critics else library.DDPG)(
        "MlpPolicy",
        make_vec_env(args.env_id, args.num_envs),
        action_noise=NormalActionNoise(np.zeros(1), np.full(1, args.exploration_noise)),
        policy_kwargs=dict(net_arch=list(args.hidden_sizes)),
        **get_replay_kwargs(args),
    )


def make_sac_continuous_peer(script: Any, args: Any, library: Any = stable_baselines3) -> Any:
    envs, policy = make_vec_env(args.env_id, args.num_envs), dict(net_arch=list(args.hidden_sizes))
    return library.SAC("MlpPolicy", envs, policy_kwargs=policy, **get_replay_kwargs(args))


def make_dqn_rainbow_peer(script: Any, args: Any) -> DQN:
    # A random action skips the forward pass, so epsilon starts at its final value.
    return DQN(
        "CnnPolicy", make_atari_envs(args), exploration_initial_eps=0.05, **get_replay_kwargs(args)
    )


def make_a3c_shared_peer(script: Any, args: Any) -> A2C:
    policy = {}
    if args.synchronous:  # the same algorithm, so it gets the same network
        agent = build_agent(script, args)
        encoder = torch.nn.Sequential(agent.encoder, agent.core, agent.norm, torch.nn.ReLU())
        policy = get_encoder_kwargs(encoder, args.hidden_size)
    envs = make_atari_envs(args)
    return A2C("CnnPolicy", envs, n_steps=args.num_steps, policy_kwargs=policy, device=args.device)


class DiscreteButtonWrapper(gym.Wrapper):
    """The usual stable-retro wrappers in one: a few actions, each repeated for four frames."""

    def __init__(self, env: Any, rules: Game) -> None:
        super().__init__(env)
        self.masks = [np.isin(env.buttons, combo.split("+")) for combo in rules.buttons]
        self.action_space = gym.spaces.Discrete(len(self.masks))

    def step(self, action: int) -> Any:
        total_reward = 0.0
        for _ in range(4):
            obs, reward, terminated, truncated, info = self.env.step(self.masks[action])
            total_reward += float(reward)
            if terminated:
                break
        return obs, total_reward, terminated, truncated, info


def make_ppo_retro_peer(script: Any, args: Any) -> PPO:
    (level,) = find_levels(args.env_id, {})

    def make_env() -> gym.Env:
        import stable_retro

        return WarpFrame(
            DiscreteButtonWrapper(
                stable_retro.make(level.game, render_mode="rgb_array"), level.rules
            )
        )

    envs = VecFrameStack(SubprocVecEnv([make_env] * args.num_envs), args.frame_stack)
    return PPO("CnnPolicy", envs, **get_ppo_kwargs(args))


PEER_FACTORIES: dict[str, Callable[..., Any]] = {
    "a3c_shared": make_a3c_shared_peer,
    "actor_critic_cartpole": make_actor_critic_cartpole_peer,
    "ddpg_continuous": make_ddpg_continuous_peer,
    "dqn_rainbow": make_dqn_rainbow_peer,
    "ppo_atari": make_ppo_atari_peer,
    "ppo_control": make_ppo_control_peer,
    "ppo_retro": make_ppo_retro_peer,
    "sac_continuous": make_sac_continuous_peer,
}


def train_peer(
    script: Any, args: Any, record_progress: Callable[[int, list[float]], bool], peer: str
) -> None:
    if args.is_explicit("num_threads"):  # JAX has no such setting
        torch.set_num_threads(args.num_threads)
    torch.manual_seed(args.seed)
    options = {"library": import_extra("sbx")} if peer == "sbx" else {}
    model = PEER_FACTORIES[args.algorithm](script, args, **options)
    model.set_random_seed(args.seed)
    model.learn(args.total_timesteps, callback=TimingCallback(record_progress))
    model.env.close()
