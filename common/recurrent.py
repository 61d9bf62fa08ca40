"""A GRU over sequences that cross episode boundaries."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .errors import require


def unroll_gru(
    cell: nn.GRUCell,
    inputs: Tensor,  # (B, L, D)
    memory: Tensor,  # (B, M) before the first step; it gets no gradient
    was_reset: Tensor,  # (B, L) where the step ended an episode, so that the next starts from zeros
) -> Tensor:
    """Returns the memory (B, L, M) after each step, with the gradients of a loop over `cell`.

    Only the recurrence runs step by step, in both directions. Autograd sees all steps as one batch,
    which takes a quarter of the loop's tensor operations.
    """
    require(type(cell) is nn.GRUCell, "unroll_gru needs a plain nn.GRUCell; loop over other cells")
    projected = F.linear(inputs, cell.weight_ih, cell.bias_ih)
    keep = (~was_reset[..., None]).float()
    with torch.no_grad():
        memories = [memory]
        for t in range(inputs.shape[1] - 1):
            memories.append(step_gru(cell, projected[:, t], memories[t])[0].mul_(keep[:, t]))
        previous = torch.stack(memories, dim=1)
    outputs, *gates = step_gru(cell, projected, previous)
    if outputs.requires_grad:
        constants = [x.detach() for x in (cell.weight_hh, keep, previous, *gates)]
        outputs.register_hook(partial(backpropagate_through_time, *constants))
    return outputs


def step_gru(cell: nn.GRUCell, projected: Tensor, memory: Tensor) -> tuple[Tensor, ...]:
    """The equations of nn.GRUCell. Returns the new memory, and the terms of its derivative."""
    sizes = [2 * cell.hidden_size, cell.hidden_size]
    input_gates, input_term = projected.split(sizes, -1)
    memory_gates, memory_term = F.linear(memory, cell.weight_hh, cell.bias_hh).split(sizes, -1)
    reset, update = (input_gates + memory_gates).sigmoid_().chunk(2, -1)
    candidate = input_term.addcmul(reset, memory_term).tanh_()
    return candidate.lerp(memory, update), reset, update, candidate, memory_term


def backpropagate_through_time(
    weight: Tensor,
    keep: Tensor,
    previous: Tensor,
    reset: Tensor,
    update: Tensor,
    candidate: Tensor,
    memory_term: Tensor,
    gradient: Tensor,  # (B, L, M) of the outputs, through their direct use
) -> Tensor:
    """Adds to each output's gradient the part that flows back from the later steps."""
    # The derivatives of the output by the three parts of F.linear(memory, ...).
    by_term = (1 - update) * (1 - candidate.square()) * reset
    by_reset = by_term * memory_term * (1 - reset)
    by_update = (previous - candidate) * update * (1 - update)
    slopes = torch.stack([by_reset, by_update, by_term], dim=2)  # (B, L, 3, M)
    total = gradient.clone()
    for t in reversed(range(1, total.shape[1])):
        through_gates = (total[:, t, None] * slopes[:, t]).flatten(1) @ weight
        total[:, t - 1].addcmul_(through_gates.addcmul_(total[:, t], update[:, t]), keep[:, t - 1])
    return total
