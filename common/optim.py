"""The Muon optimiser, and how an optimiser's state is shared and restored."""

from collections.abc import Callable, Iterable
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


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


class Muon(torch.optim.Adam):
    """Muon for the matrices among the `hidden` parameters, and Adam for the other `parameters`.

    Muon steps along the orthogonalised momentum, so that rare directions in the gradient count as
    much as dominant ones: kellerjordan.github.io/posts/muon. torch.optim.Muon accepts no
    convolutions and always computes in bfloat16, which is slow without hardware support.
    """

    def __init__(
        self,
        parameters: Iterable[Any],
        hidden: Iterable[Tensor],
        lr: float,
        eps: float = 1e-8,
        weight_decay: float = 0.0,  # decoupled, and only of the matrices
        precision: str = "float32",  # of the orthogonalisation
    ) -> None:
        super().__init__(parameters, lr, eps=eps, fused=True)
        self.matrices = {weight for weight in hidden if weight.ndim > 1}
        self.dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        self.weight_decay = weight_decay

    def __getstate__(self) -> dict[str, Any]:
        """The base class pickles only the attributes that it knows."""
        names = "matrices", "dtype", "weight_decay"
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss, gradients = torch.enable_grad()(closure)() if closure else None, {}
        for group in self.param_groups:
            for weight in group["params"]:
                if weight in self.matrices and weight.grad is not None:
                    self.update_matrix(weight, weight.grad, group["lr"])
                    gradients[weight], weight.grad = weight.grad, None  # so that Adam skips it
        unwrap(torch.optim.Adam.step)(self)  # super().step() would run the step hooks again
        for weight, gradient in gradients.items():
            weight.grad = gradient
        return loss

    def update_matrix(self, weight: Tensor, gradient: Tensor, learning_rate: float) -> None:
        state = self.state[weight]
        if not state:  # Adam's load_state_dict expects a step count
            state.update(momentum=torch.zeros_like(weight), step=torch.zeros(()))
        state["momentum"].lerp_(gradient, 0.1)
        matrix = gradient.lerp(state["momentum"], 0.9).flatten(1)  # Nesterov momentum
        is_large = min(matrix.shape) >= 128  # below that, the cast costs more than it saves
        direction = orthogonalize_matrix(matrix.to(self.dtype) if is_large else matrix)
        if self.weight_decay:
            weight.mul_(1 - self.weight_decay * learning_rate)
        # The step's root mean square is about the learning rate, which is about 4 times Adam's.
        step_size = learning_rate * max(direction.shape) ** 0.5
        weight.sub_(direction.reshape(weight.shape), alpha=step_size)


def share_optimizer_state(optimizer: Optimizer) -> None:
    """Allocates the state in shared memory. Each process would otherwise create its own."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    optimizer.step()  # a zero gradient changes no weight
    optimizer.zero_grad()
    for state in optimizer.state.values():
        for tensor in filter(torch.is_tensor, state.values()):
            tensor.zero_().share_memory_()


def get_hyperparameters(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]


def restore_optimizer(
    optimizer: Optimizer, state: dict[str, Any], initial_groups: Any, explicit_rates: list[float]
) -> None:
    """Loads `state`, but keeps each hyper-parameter that a flag has set or changed.

    `initial_groups` are the hyper-parameters that the saved optimiser was constructed with, if they
    were recorded. `explicit_rates` are the learning rates among the explicit flags.
    """
    groups = get_hyperparameters(optimizer)
    optimizer.load_state_dict(state)
    for index, group in enumerate(groups):
        initial = initial_groups[index] if initial_groups else {}
        is_explicit = group.get("initial_lr", group["lr"]) in explicit_rates
        for name, value in group.items():
            if name not in initial or value != initial[name] or (name == "lr" and is_explicit):
                optimizer.param_groups[index][name] = value
