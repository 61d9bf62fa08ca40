"""An environment that records its actions, and saved runs whose actions depend on every input."""

import os
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

import a3c_shared
import actor_critic_cartpole
import curious_gan
import ddpg_continuous
import dqn_rainbow
import ppo_atari
import ppo_control
import ppo_multimodal
import ppo_retro
import sac_continuous
from common.policy import load_policy
from support.helpers import parse_flags, read_checkpoint, wait_until

EPISODE_LENGTH = 24
IMAGE = Box(0, 255, (50, 60, 3), np.uint8)
OBSERVATION_SPACES = {
    "vector": Box(np.float32([100, -1e-3, 5]), np.float32([110, 1e-3, 5])),  # one is constant
    "image": IMAGE,
    "masked_image": Dict(action_mask=MultiBinary(5), screen=IMAGE),
    "multimodal": Dict(
        camera=IMAGE,
        depth=Box(0, 10, (2, 30, 28)),
        board=Box(1, 4, (3, 3), np.int8),
        arm=Dict(joints=Box(-1, 1, (3,)), tool=Discrete(3, start=1)),
        label=Text(5),
    ),
    "nested": Dict(
        room=Discrete(3, start=1),
        parts=Tuple([Box(-1, 1, (2, 2), np.float64), MultiDiscrete([2, 3], start=[1, -1])]),
        action_mask=MultiBinary(7),
    ),
}
ACTION_SPACES = {
    "discrete": Discrete(5, start=-1),
    "multi": MultiDiscrete([2, 5], start=[1, -2]),
    "composite": Dict(force=Box(0, 10, (2,)), position=Discrete(9), tool=Discrete(3, start=-1)),
    "box": Box(np.float32([0, -1]), np.float32([10, 3])),
}
MASK_SIZES = {"discrete": [5], "multi": [2, 5], "composite": [9, 3]}


class RandomObservations(gym.Env):
    """Appends each action to `actions`, and asserts that the space and the mask allow it."""

    actions = []

    def __init__(self, observation="vector", action="discrete", has_masks=False):
        self.observation_space = OBSERVATION_SPACES[observation]
        self.action_space = ACTION_SPACES[action]
        self.mask_sizes = MASK_SIZES[action] if has_masks else []

    def sample_value(self, space):
        if isinstance(space, Dict):
            return {key: self.sample_value(part) for key, part in space.items()}
        if space == IMAGE:
            return (
                self.np_random.integers(256, size=(2, 2, 3), dtype="u1").repeat(25, 0).repeat(30, 1)
            )
        space.seed(int(self.np_random.integers(2**31)))
        return space.sample()

    def get_outputs(self):
        obs, rng = self.sample_value(self.observation_space), self.np_random
        if not self.mask_sizes:
            return obs, {}
        self.mask = np.concatenate([rng.permutation(n) <= n // 2 for n in self.mask_sizes])
        if isinstance(obs, dict) and "action_mask" in obs:
            return obs | {"action_mask": self.mask.astype(np.int8)}, {}
        return obs, {"action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.get_outputs()

    def step(self, action):
        assert self.action_space.contains(action), action
        values = gym.spaces.flatten(self.action_space, action)
        assert not self.mask_sizes or self.mask[values[-len(self.mask) :] == 1].all()
        self.actions.append(values)
        self.step_count += 1
        obs, info = self.get_outputs()
        return obs, float(values[0]), False, self.step_count == EPISODE_LENGTH, info


class Case(NamedTuple):
    script: object
    flags: str = ""
    env_kwargs: dict = {}

    def make_env(self, **_):
        return RandomObservations(**self.env_kwargs)


PIXELS = "--screen-size 24 --frame-stack 2 --precision float32"
PPO = "--num-steps 16 --num-minibatches 1 --update-epochs 1"
REPLAY = "--learning-starts 16 --batch-size 8 --buffer-size 256 --precision float32"
IMAGES = {"observation": "image"}
CASES = {
    "actor_critic": Case(actor_critic_cartpole, "--num-steps 16"),
    "ppo_vector": Case(ppo_control, PPO),
    "ppo_gaussian": Case(ppo_control, f"{PPO} --memory", {"action": "box"}),
    "ppo_beta": Case(ppo_control, f"{PPO} --distribution beta", {"action": "box"}),
    "ppo_nested": Case(
        ppo_control, f"{PPO} --memory", dict(observation="nested", action="multi", has_masks=True)
    ),
    "ddpg": Case(ddpg_continuous, f"{REPLAY} --hidden-sizes 16 16", {"action": "box"}),
    "sac": Case(sac_continuous, f"{REPLAY} --hidden-sizes 16 16", {"action": "box"}),
    "rainbow_vector": Case(dqn_rainbow, REPLAY, {"has_masks": True}),
    "rainbow_pixels": Case(dqn_rainbow, f"{REPLAY} {PIXELS}", IMAGES),
    "ppo_atari": Case(
        ppo_atari, f"{PPO} {PIXELS}", dict(observation="masked_image", has_masks=True)
    ),
    "ppo_retro": Case(ppo_retro, f"{PPO} {PIXELS} --no-grayscale", IMAGES),
    "curious_gan": Case(curious_gan, f"{PPO} {PIXELS} --frame-stack 1", IMAGES),
    "multimodal": Case(
        ppo_multimodal,
        f"{PPO} {PIXELS} --memory --hidden-size 16 --state-keys camera depth board arm",
        dict(observation="multimodal", action="composite", has_masks=True),
    ),
    "multimodal_stacked": Case(
        ppo_multimodal,
        f"{PPO} {PIXELS} --grayscale --stack-state --hidden-size 16 --state-keys camera board arm",
        dict(observation="multimodal", action="multi"),
    ),
    "a3c": Case(a3c_shared, f"{PIXELS} --num-workers 1 --memory --hidden-size 16", IMAGES),
}


def train_briefly(script, flags, run_directory, env_factory=None):
    """Trains for 64 steps, then perturbs the weights: an untrained agent repeats one action."""
    flags = f"--num-envs 2 --total-timesteps 64 --eval-episodes 0 {flags} --run-dir {run_directory}"
    script.train(parse_flags(script, flags), env_factory=env_factory)
    checkpoint, generator = read_checkpoint(run_directory), torch.Generator().manual_seed(0)
    for name, weight in checkpoint["agent"].items():
        if "weight" in name and weight.ndim > 1:
            weight.normal_(0, weight[0].numel() ** -0.5, generator=generator)
            weight -= weight.flatten(1).mean(1).view(-1, *[1] * (weight.ndim - 1))
        elif "bias" in name:
            weight.zero_()
    torch.save(checkpoint, run_directory / "checkpoint.pt")
    return run_directory


def get_case_run(name, tmp_path_factory):
    """Trains the case once per test process, and returns its run directory."""
    case, run_directory = CASES[name], tmp_path_factory.getbasetemp() / f"policy_{name}"
    if not run_directory.exists():
        train_briefly(case.script, case.flags, run_directory, case.make_env)
    return run_directory


def load_case_policy(name, tmp_path_factory, **kwargs):
    return load_policy(get_case_run(name, tmp_path_factory), CASES[name].script.Agent, **kwargs)


def collect_actions(predict, env, seed):
    """Runs an episode with predict(obs, state, action_mask), and returns the flattened actions."""
    RandomObservations.actions.clear()
    (obs, info), state = env.reset(seed=seed), None
    for _ in range(EPISODE_LENGTH):
        action, state = predict(obs, state, info.get("action_mask"))
        obs, _, _, _, info = env.step(action)
    return np.array(RandomObservations.actions)


class BlockingReset(RandomObservations):
    """reset waits while the file `block` exists in `directory`, and reports that in `blocked`."""

    def __init__(self, directory):
        super().__init__(action="box")
        self.directory = Path(directory)

    def reset(self, **kwargs):
        if (self.directory / "block").exists():
            (self.directory / "blocked").write_text(str(os.getpid()))
            wait_until(lambda: not (self.directory / "block").exists())
        return super().reset(**kwargs)
