import pytest
import torch
from gymnasium.spaces import Box, Discrete, Tuple

import ppo_control
from common.envs.spaces import VectorEncoder
from common.envs.vector import AgentVectorEnv
from common.layers import PixelScaler, make_normalizer


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_fitting_removes_the_background_and_ignores_padding(precision):
    obs = torch.full((10, 3, 3, 2), 102, dtype=torch.uint8)
    obs[:5, ..., 0] = 0  # the older frame, just after a reset
    scaler = PixelScaler((3, 3, 2), precision)
    assert scaler(obs).max().item() == pytest.approx(0.4, abs=0.01)
    scaler.fit_background(obs, frame_stack=2)
    obs[9, 1, 2, 1] += 32
    assert scaler(obs)[9].nonzero().tolist() == [[1, 1, 2]]
    assert scaler(obs)[9].sum() == 2  # a constant frame must not make the gain infinite


def test_one_hot_codes_are_not_standardised():
    space = VectorEncoder(Tuple([Box(0, 1000, (1,)), Discrete(3)])).agent_space
    envs = AgentVectorEnv(1, space, Discrete(2), 30, ppo_control.Args().get_env_config())
    envs.closed = True
    normalizer = make_normalizer(envs)
    batch = torch.tensor([[100.0, 1, 0, 0], [300.0, 0, 1, 0]])
    normalizer.update_statistics(batch)
    assert normalizer(batch).tolist() == [[-1, 1, 0, 0], [1, 0, 1, 0]]
