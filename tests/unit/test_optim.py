import pickle

import pytest
import torch
from torch import nn

import a3c_shared
from common.optim import Muon, orthogonalize_matrix, share_optimizer_state


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_orthogonalize_equalizes_singular_values_and_keeps_singular_vectors(shape):
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    values = u.T @ orthogonalize_matrix(u @ torch.logspace(0, 2, 8).diag() @ v) @ v.T
    assert torch.allclose(values, values.diag().diag(), atol=1e-3)
    assert 0.6 < values.diag().min() <= values.diag().max() < 1.25


@pytest.mark.parametrize("weight_decay", [0, 4])
def test_muon_matches_torch_muon_on_a_matrix_and_adam_on_the_bias(weight_decay):
    torch.manual_seed(0)
    actual, expected = nn.Linear(16, 4), nn.Linear(16, 4)
    expected.load_state_dict(actual.state_dict())
    optimizers = [
        Muon(actual.parameters(), actual.parameters(), 0.01, weight_decay=weight_decay),
        torch.optim.Muon([expected.weight], 0.01 * 4, weight_decay=weight_decay / 4, momentum=0.9),
        torch.optim.Adam([expected.bias], 0.01),
    ]
    for _ in range(5):
        for a, b in zip(actual.parameters(), expected.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert torch.allclose(actual.weight, expected.weight, atol=3e-3)  # torch uses bfloat16
    assert torch.allclose(actual.bias, expected.bias, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "make_reference"),
    [
        (dict(optimizer="adam"), lambda w: torch.optim.Adam(w, 0.1)),
        (dict(optimizer="adam", amsgrad=True), lambda w: torch.optim.Adam(w, 0.1, amsgrad=True)),
        (dict(optimizer="rmsprop"), lambda w: torch.optim.RMSprop(w, 0.1, eps=1e-5)),
    ],
    ids=["adam", "amsgrad", "rmsprop"],
)
def test_shared_optimizers_match_torch_and_share_all_state(settings, make_reference):
    actual, expected = nn.Parameter(torch.zeros(5)), nn.Parameter(torch.zeros(5))
    args = a3c_shared.Args(learning_rate=0.1, **settings)
    shared = a3c_shared.make_optimizer(nn.ParameterList([actual]), args)
    share_optimizer_state(shared)
    optimizers = shared, make_reference([expected])
    for size in [10, 0.01, 1] + [0.01] * 50:
        actual.grad = size * torch.linspace(-1, 2, 5)
        expected.grad = actual.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert torch.allclose(actual, expected, atol=1e-4)
    assert all(value.is_shared() for value in optimizers[0].state[actual].values())


def test_shared_muon_matches_muon_after_pickling():
    actual, expected = nn.Linear(16, 4), nn.Linear(16, 4)
    expected.load_state_dict(actual.state_dict())
    shared = Muon(actual.parameters(), actual.parameters(), 0.01)
    share_optimizer_state(shared)
    assert all(value.is_shared() for value in shared.state[actual.weight].values())
    actual, shared = pickle.loads(pickle.dumps((actual, shared)))
    private = Muon(expected.parameters(), expected.parameters(), 0.01)
    for _ in range(3):
        for a, b in zip(actual.parameters(), expected.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        shared.step()
        private.step()
    assert torch.equal(actual.weight, expected.weight) and torch.equal(actual.bias, expected.bias)
