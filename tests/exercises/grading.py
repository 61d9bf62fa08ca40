"""Compares a function with a reference, and names the mistake that explains a difference."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch


class Exercise(NamedTuple):
    module_name: str
    reference: Callable  # reference(*inputs, mistake=None); a key of `mistakes` makes it wrong
    cases: dict[str, tuple]  # inputs by their description, from the simplest
    mistakes: dict[str, str]  # messages by key


def evaluate_function(function, inputs, **keywords):
    """Returns the outputs, and the gradients of the inputs that require one."""
    inputs = copy.deepcopy(inputs)
    result = function(*inputs, **keywords)
    outputs = [torch.as_tensor(x) for x in (result if isinstance(result, tuple) else [result])]
    leaves = [x for x in inputs if getattr(x, "requires_grad", False)]
    total = sum(output.sum() for output in outputs)
    if leaves and total.requires_grad:
        gradients = torch.autograd.grad(total, leaves, materialize_grads=True)
    else:
        gradients = [torch.zeros_like(leaf) for leaf in leaves]
    return [output.detach() for output in outputs], list(gradients)


def are_close(first, second):
    return [x.shape for x in first] == [x.shape for x in second] and all(
        np.allclose(x, y, rtol=1e-3, atol=1e-4) for x, y in zip(first, second, strict=True)
    )


def check_call(function, inputs):
    """Returns a message if the function returns nothing or modifies an input."""
    copies = copy.deepcopy(inputs)
    if function(*copies) is None:
        return "it returns None; write its body"
    for index, (before, after) in enumerate(zip(inputs, copies, strict=True)):
        if isinstance(before, np.ndarray | torch.Tensor) and not (before == after).all():
            return f"it modifies its argument at index {index} in place; copy that first"
    return None


def grade_function(function, exercise):
    """Returns None for a correct function, and otherwise a message about its first failure."""
    for description, inputs in exercise.cases.items():
        if message := check_call(function, inputs):
            return message
        outputs, gradients = evaluate_function(function, inputs)
        expected, expected_gradients = evaluate_function(exercise.reference, inputs)
        if are_close(outputs + gradients, expected + expected_gradients):
            continue
        for key, message in exercise.mistakes.items():
            wrong, wrong_gradients = evaluate_function(exercise.reference, inputs, mistake=key)
            if are_close(outputs + gradients, wrong + wrong_gradients):
                return message
        shapes, expected_shapes = ([tuple(x.shape) for x in xs] for xs in (outputs, expected))
        if shapes != expected_shapes:
            return f"it returns the shapes {shapes}, expected {expected_shapes}"
        if are_close(outputs, expected):
            return f"its value is correct, but its gradient is not ({description})"
        return f"{description}:\ninputs {inputs}\nreturned {outputs}\nexpected {expected}"
    return None
