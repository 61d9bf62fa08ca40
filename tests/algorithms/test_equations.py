"""Each script has its own copy of its equations. All copies are tested on the same numbers."""

import ast

import numpy as np
import pytest
import torch
from support.helpers import ROOT

import a3c_shared
import curious_gan
import ppo_atari
import ppo_control
import ppo_multimodal
import ppo_retro

WITH_CLIPPING = [ppo_atari, ppo_control, ppo_retro]
WITH_GAE = [*WITH_CLIPPING, a3c_shared, curious_gan, ppo_multimodal]


@pytest.mark.parametrize("script", WITH_GAE)
@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [(False, True, [7.56, 8, 1.6]), (True, False, [1.08, -1, 1.6]), (True, True, [1.08, -1, 1.6])],
)
def test_gae_bootstraps_at_truncation_but_not_at_termination(
    script, terminated, truncated, expected
):
    advantage = script.compute_gae(
        reward=np.ones((3, 1)),
        value=np.array([[1.0], [2], [3]]),
        next_value=np.array([[2.0], [10], [4]]),
        terminated=np.array([[False], [terminated], [False]]),
        truncated=np.array([[False], [truncated], [False]]),
        gamma=0.9,
        gae_lambda=0.8,
    )
    assert advantage[:, 0] == pytest.approx(expected)


@pytest.mark.parametrize("script", [*WITH_CLIPPING, curious_gan, ppo_multimodal])
def test_clipping_removes_only_the_gradient_that_improves_the_objective(script):
    ratio = torch.tensor([1.5, 0.5, 1.5, 0.5], requires_grad=True)
    loss = script.compute_policy_loss(ratio, torch.tensor([1.0, 1, -1, -1]), 0.2)
    loss.backward()
    assert loss.item() == pytest.approx(-(1.2 + 0.5 - 1.5 - 0.8) / 4)
    assert ratio.grad.tolist() == [0, -0.25, 0.25, 0]


@pytest.mark.parametrize("script", WITH_CLIPPING)
def test_value_clipping_takes_the_larger_error(script):
    value, old, target = torch.tensor([1.0, -1]), torch.zeros(2), torch.ones(2)
    assert script.compute_value_loss(value, old, target, None) == (0 + 4) / 2
    assert script.compute_value_loss(value, old, target, 0.5) == (0.25 + 4) / 2


@pytest.mark.parametrize(
    ("name", "copy_count"),
    [("compute_gae", len(WITH_GAE)), ("project_distribution", 2), ("add_transitions", 2)],
)
def test_copies_of_a_function_have_identical_code(name, copy_count):
    """Docstrings and comments may differ, since each script cites its own paper."""
    copies = []
    for path in ROOT.glob("*.py"):
        if (path.stem, name) == ("dqn_rainbow", "add_transitions"):  # its buffer stores frames
            continue
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.FunctionDef) and node.name == name:
                node.body = node.body[1:] if ast.get_docstring(node) else node.body
                copies.append(ast.unparse(node))
    assert copies == copies[:1] * copy_count
