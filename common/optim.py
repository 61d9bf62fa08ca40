"""Fused Adam, Muon, and optimiser state that processes can share."""

from collections.abc import Iterable
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor, nn


class FusedAdam(torch.optim.Adam):
    """The learning rate is a tensor, so that a recorded graph sees it change."""

    # torch wraps these, and `step`, in decorators that import its compiler, which takes a second.
    add_param_group = unwrap(torch.optim.Adam.add_param_group)
    state_dict = unwrap(torch.optim.Adam.state_dict)
    load_state_dict = unwrap(torch.optim.Adam.load_state_dict)
    zero_grad = unwrap(torch.optim.Adam.zero_grad)

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float, **options: Any) -> None:
        parameters = list(parameters)
        super().__init__(parameters, parameters[0].new_tensor(learning_rate), fused=True, **options)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            names = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * group["amsgrad"]
            states = [self.state[weight] for weight in weights]
            for weight, state in zip(weights, states, strict=True):
                if not state:
                    state["step"] = weight.new_zeros(())
                    state.update({name: torch.zeros_like(weight) for name in names})
            means, squares, maxima, steps = (
                [state[name] for state in states if name in state]
                for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")
            )
            options = {name: group[name] for name in ("eps", "weight_decay", "amsgrad", "maximize")}
            options.update(beta1=group["betas"][0], beta2=group["betas"][1])
            options["lr"] = torch.as_tensor(group["lr"], device=weights[0].device)
            step_function: Any = torch._fused_adam_
            if group["decoupled_weight_decay"]:
                step_function = torch._fused_adamw_
            torch._foreach_add_(steps, [torch.ones_like(steps[0])] * len(steps))
            gradients = [weight.grad for weight in weights]
            step_function(weights, gradients, means, squares, maxima, steps, **options)


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"].fill_(learning_rate)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Moves every singular value near 1, by the Newton-Schulz iteration of Jordan et al. (2024)."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix


class Muon(FusedAdam):
    """Muon for the matrices among the `hidden` parameters, and Adam for the rest of `network`.

    Muon steps along the orthogonalised momentum, so that rare directions in the gradient count as
    much as dominant ones: kellerjordan.github.io/posts/muon. torch.optim.Muon accepts no
    convolutions and always computes in bfloat16, which is slow without hardware support.
    """

    def __init__(
        self,
        network: nn.Module,
        hidden: Iterable[Tensor],
        learning_rate: float,
        eps: float = 1e-8,
        precision: str = "float32",
        weight_decay: float = 0.0,  # decoupled, and only of the matrices
    ) -> None:
        super().__init__(network.parameters(), learning_rate, eps=eps)
        self.matrices = [weight for weight in hidden if weight.ndim > 1]
        self.dtype, self.weight_decay = getattr(torch, precision), weight_decay

    def __getstate__(self) -> dict[str, Any]:
        """The base class pickles only the attributes that it knows."""
        names = "matrices", "dtype", "weight_decay"
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        learning_rate = self.param_groups[0]["lr"]
        if self.weight_decay and self.matrices:
            torch._foreach_mul_(self.matrices, 1 - self.weight_decay * learning_rate)
        for weight in self.matrices:
            assert weight.grad is not None
            state = self.state[weight]
            if not state:  # Adam's load_state_dict expects a step count
                state.update(momentum=torch.zeros_like(weight), step=torch.zeros(()))
            state["momentum"].lerp_(weight.grad, 0.1)
            matrix = weight.grad.lerp_(state["momentum"], 0.9).flatten(1)  # Nesterov momentum
            is_large = min(matrix.shape) >= 128  # below that, the cast costs more than it saves
            direction = orthogonalize_matrix(matrix.to(self.dtype) if is_large else matrix)
            # Each entry moves by about the learning rate, as it would under Adam.
            step_size = learning_rate * max(direction.shape) ** 0.5
            weight.addcmul_(direction.reshape(weight.shape), step_size, value=-1)
            weight.grad = None  # so Adam skips it
        super().step()


def make_optimizer(
    network: nn.Module, hidden: Iterable[Tensor], args: Any, eps: float = 1e-8
) -> torch.optim.Optimizer:
    """Builds --optimizer at --learning-rate. Only Muon treats the `hidden` parameters apart."""
    if args.optimizer == "muon":
        weight_decay = getattr(args, "weight_decay", 0.0)
        return Muon(network, hidden, args.learning_rate, eps, args.precision, weight_decay)
    return FusedAdam(network.parameters(), args.learning_rate, eps=eps)


def share_optimizer_state(optimizer: torch.optim.Optimizer) -> None:
    """Allocates the state in shared memory. Each process would otherwise create its own."""
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()  # a zero gradient changes no weight
    optimizer.zero_grad()
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.zero_().share_memory_()
