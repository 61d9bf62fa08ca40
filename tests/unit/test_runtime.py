import pytest
import torch

import actor_critic_cartpole
import ddpg_continuous
import ppo_atari
from common.args import resolve_args
from common.errors import UsageError
from common.runtime import require_memory, select_thread_count


@pytest.mark.parametrize(("is_supported", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_auto_precision_is_bfloat16_only_with_hardware_support(is_supported, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": is_supported})
    args = ppo_atari.Args(device="cpu", num_threads=1)
    assert resolve_args(args).precision == expected


def test_default_device_is_the_cpu_for_the_smallest_networks(monkeypatch):
    monkeypatch.setattr(torch, "ones", lambda *_, **__: torch.zeros(1))  # any device works
    assert resolve_args(actor_critic_cartpole.Args()).device == "cpu"
    assert resolve_args(actor_critic_cartpole.Args(device="auto")).device == "cuda"
    assert resolve_args(ppo_atari.Args(precision="float32")).device == "cuda"


def test_ddpg_uses_several_threads_only_for_large_products(monkeypatch):
    monkeypatch.setattr("common.runtime.count_available_cores", lambda: 16)
    assert resolve_args(ddpg_continuous.Args()).num_threads == 1
    assert resolve_args(ddpg_continuous.Args(hidden_sizes=(256, 256))).num_threads == 4


def test_emulators_get_all_cores_beside_a_gpu(monkeypatch):
    monkeypatch.setattr("common.runtime.count_available_cores", lambda: 32)
    counts = [select_thread_count(ppo_atari.Args(device=device)) for device in ("cpu", "cuda:1")]
    assert counts == [8, 32]


def test_excessive_size_is_refused_with_a_size_that_fits(monkeypatch):
    monkeypatch.setattr("common.runtime.get_available_bytes", lambda: 10**9)
    with pytest.raises(UsageError, match="--buffer-size") as error:
        require_memory(10**12, 7070, "--buffer-size")
    require_memory(int(str(error.value).split("lower it to ")[1].split()[0]), 7070, "--buffer-size")
