"""Checks every cell of the table of spaces against scripts in docs/your-environment.md."""

import importlib
import re

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from support.helpers import ROOT, run_script

from common.envs.masks import get_choice_sizes
from common.errors import UsageError
from common.run import Run

PPO_FLAGS = "--num-steps 4 --num-minibatches 1 --update-epochs 1"
REPLAY_FLAGS = "--learning-starts 8 --batch-size 2 --buffer-size 256"
FLAGS_BY_SCRIPT = {
    "actor_critic_cartpole": "--num-steps 4",
    "a3c_shared": "--num-workers 1",
    "ddpg_continuous": REPLAY_FLAGS,
    "sac_continuous": REPLAY_FLAGS,
    "dqn_rainbow": f"{REPLAY_FLAGS} --total-timesteps 64",
}


def read_table():
    """Returns (observation, action, {script: cell}) for each row."""
    text = (ROOT / "docs/your-environment.md").read_text("utf-8")
    lines = re.search(r"^\| Observation \| Action \|.*?\n\n", text, re.M | re.S)[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines[:-1])
    return [(*row[:2], dict(zip(header[2:], row[2:], strict=True))) for row in rows]


def parse_space(cell):
    return eval(cell.split("`")[1], {**vars(gym.spaces), "inf": np.inf, "uint8": np.uint8})


class SpaceEnv(gym.Env):
    """Samples its observations, and validates each action. Its mask forbids the last option."""

    def __init__(self, observation, action):
        self.observation_space, self.action_space = parse_space(observation), parse_space(action)
        self.info = {}
        if action.startswith("masked"):
            self.info["action_mask"] = np.ones(sum(get_choice_sizes(self.action_space)), bool)
            self.info["action_mask"][-1] = False

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return self.observation_space.sample(), self.info

    def step(self, action):
        assert self.action_space.contains(action), action
        assert not self.info or np.ravel(action)[-1] < get_choice_sizes(self.action_space)[-1] - 1
        self.step_count += 1
        return self.observation_space.sample(), 1.0, self.step_count == 3, False, self.info


class RunStarted(Exception):
    """Stops a3c_shared before its workers start, which takes seconds."""


def evaluate_and_stop(run):
    run.evaluate(run.agent, run.args)
    raise RunStarted


def test_table_has_a_column_for_each_script():
    assert read_table()[0][2].keys() == {path.stem for path in ROOT.glob("*.py")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("observation", "action", "cells", "name"),
    [
        pytest.param(*row, name, id=f"{name}-row{index}")
        for index, row in enumerate(read_table())
        for name in row[2]
    ],
)
def test_cell(observation, action, cells, name, tmp_path, monkeypatch):
    if name == "ppo_retro":
        pytest.importorskip("stable_retro")
    script = importlib.import_module(name)
    spec = EnvSpec("Space-v0", lambda: SpaceEnv(observation, action))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    flags = "--env-id Space-v0 --num-envs 2 --total-timesteps 16 --eval-episodes 1"
    flags += f" {FLAGS_BY_SCRIPT.get(name, PPO_FLAGS)} --run-dir {tmp_path}"
    if cells[name] == "no":
        with pytest.raises(UsageError) as caught:
            run_script(script, flags)
        named_scripts = re.findall(r"(\w+)\.py", str(caught.value))
        assert any(cells[other] != "no" for other in named_scripts), caught.value
    elif name == "a3c_shared":
        monkeypatch.setattr(Run, "__enter__", evaluate_and_stop)
        with pytest.raises(RunStarted):
            run_script(script, flags)
    else:
        result = run_script(script, flags)
        assert result.evaluation["mean"] == 3
        if observation.startswith(("grid", "image", "channel-first", "depth")):
            layer_types = {type(module).__name__ for module in result.agent.modules()}
            assert bool(layer_types & {"Conv2d", "Embedding"}) == (cells[name] == "yes")
