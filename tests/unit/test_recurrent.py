import pytest
import torch
from torch import nn

from common.recurrent import unroll_gru


def unroll_in_a_loop(cell, inputs, memory, was_reset):
    outputs = []
    for t in range(inputs.shape[1]):
        outputs.append(cell(inputs[:, t], memory))
        memory = outputs[-1] * ~was_reset[:, t, None]
    return torch.stack(outputs, dim=1)


@pytest.mark.parametrize("length", [1, 2, 9])
def test_outputs_and_gradients_equal_those_of_a_loop(length):
    cell, inputs = nn.GRUCell(3, 5), torch.randn(4, length, 3, requires_grad=True)
    memory, was_reset = torch.randn(4, 5), torch.rand(4, length) < 0.3
    weights, results = torch.randn(4, length, 5), []
    for unroll in (unroll_gru, unroll_in_a_loop):
        outputs = unroll(cell, inputs, memory, was_reset)
        gradients = torch.autograd.grad((outputs * weights).sum(), [inputs, *cell.parameters()])
        results.append([outputs, *gradients])
    torch.testing.assert_close(*results)
