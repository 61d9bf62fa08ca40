"""Sizes that cannot fit are refused before training, and a full disk is reported in one line."""

import errno
import os
import re

import pytest
import torch
from support.faulty_envs import (
    format_flags,
    get_env_settings,
    get_tiny_settings,
    run_process,
    train_tiny,
)
from support.helpers import ROOT, read_checkpoint, read_episodes
from support.toy_settings import ALL_SCRIPTS, parametrize_scripts

import a3c_shared
import ddpg_continuous
import dqn_rainbow
import ppo_control
from common import runtime
from common.args import resolve_args
from common.errors import UsageError

HUGE_SETTINGS = [
    dict(num_envs=10**8),
    dict(eval_episodes=10**12),
    dict(screen_size=10**5),
    dict(frame_stack=10**6),
    dict(hidden_size=10**7),
    dict(num_workers=10**4),
    dict(num_steps=2**40),
    dict(batch_size=10**12),
    dict(buffer_size=10**13, total_timesteps=10**13),
]
CGROUP_LAYOUTS = {
    "v2": ("0::/job/step", {"job/step/memory.max": 4 * 10**9, "job/step/cpu.max": "50000 100000"}),
    "v2-ancestor": (
        "0::/job/step",
        {
            "job/memory.max": 4 * 10**9,
            "job/cpu.max": "100000 100000",
            "job/step/memory.max": "max",
            "job/step/cpu.max": "max 100000",
        },
    ),
    "v1": (
        "5:memory:/job\n3:cpu,cpuacct:/job\n1:name=systemd:/",
        {
            "memory/job/memory.limit_in_bytes": 4 * 10**9,
            "cpu,cpuacct/job/cpu.cfs_quota_us": 100000,
            "cpu,cpuacct/job/cpu.cfs_period_us": 100000,
        },
    ),
}


def write_program(path, limit_name, limit):
    """Writes a program that sets an rlimit, then runs the script named by its first argument."""
    lines = [
        "import importlib, resource, sys",
        f"sys.path.append({str(ROOT)!r})",
        "import psutil",
        "script = importlib.import_module(sys.argv.pop(1))",
        f"resource.setrlimit(resource.{limit_name}, ({limit},) * 2)",
        "script.main(script.parse_args(script.Args))",
    ]
    path.write_text("\n".join(lines))
    return path


@parametrize_scripts(ALL_SCRIPTS)
def test_huge_size_is_refused_before_training(script, tmp_path):
    for settings in HUGE_SETTINGS:
        if hasattr(script.Args, name := next(iter(settings))):
            with pytest.raises(UsageError, match=f"--{name.replace('_', '-')}") as raised:
                train_tiny(script, tmp_path, **settings)
            assert " 0 or less" not in str(raised.value)
            assert not any(tmp_path.iterdir())


def test_ddpg_refuses_a_camera_observation(tmp_path):
    with pytest.raises(UsageError, match=r"images of shape \(64, 64, 3\)"):
        train_tiny(ddpg_continuous, tmp_path, "CameraRobot")
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("layout", CGROUP_LAYOUTS)
def test_cgroup_limits_bound_the_memory_and_the_cores(layout, tmp_path, monkeypatch):
    membership, files = CGROUP_LAYOUTS[layout]
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(runtime, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(runtime, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    host_memory = runtime.psutil.virtual_memory()._replace(available=10**12)
    monkeypatch.setattr(runtime.psutil, "virtual_memory", lambda: host_memory)

    assert resolve_args(dqn_rainbow.Args()).num_threads == 1
    with pytest.raises(UsageError, match=r"--buffer-size = 1,000,000 .* [0-3]\.\d GB is available"):
        dqn_rainbow.train(dqn_rainbow.Args(preset="paper", run_dir=tmp_path / "run"))
    with pytest.raises(UsageError, match="--num-workers"):
        a3c_shared.train(a3c_shared.Args(num_workers=32, run_dir=tmp_path / "run"))


@pytest.mark.slow
def test_address_space_limit_bounds_the_replay_buffer(tmp_path):
    limit = "psutil.Process().memory_info().vms + 10**9"
    program = write_program(tmp_path / "program.py", "RLIMIT_AS", limit)
    flags = "dqn_rainbow --preset paper --device cpu --num-threads 1 --buffer-size 200000"
    status, output = run_process(program, flags, tmp_path)
    assert status == 1 and output.startswith("error: --buffer-size = 200,000"), output


@pytest.mark.slow
@pytest.mark.parametrize("limit", [1000, 60_000], ids=["checkpoint", "logs"])
def test_full_disk_is_reported_in_one_line(limit, tmp_path):
    """A limit on the file size makes writes fail as a full disk does."""
    program = write_program(tmp_path / "program.py", "RLIMIT_FSIZE", limit)
    settings = get_tiny_settings(ppo_control, run_dir="run", hidden_size=8, total_timesteps=10**6)
    flags = format_flags(settings | get_env_settings(ppo_control, horizon=1))
    status, output = run_process(program, f"ppo_control {flags}", tmp_path)
    assert status == 1 and "Traceback" not in output, output
    assert re.match(f"error: .*{os.strerror(errno.EFBIG)}", output.splitlines()[-1])
    assert not list(tmp_path.glob("run/*.partial"))
    if limit > 1000:
        assert read_episodes(tmp_path / "run") and read_checkpoint(tmp_path / "run")


@pytest.mark.parametrize(
    ("device", "error"),
    [
        ("cuda", RuntimeError("CUDA error: no kernel image is available for execution")),
        ("mps", TypeError("Cannot convert a MPS Tensor to float64 dtype")),
    ],
    ids=["cuda", "mps"],
)
def test_device_that_cannot_compute_is_skipped_or_refused(device, error, monkeypatch):
    """The device is simulated: torch reports it as available, and the first kernel fails."""
    create_ones = torch.ones

    def fail_on_device(*size, **options):
        if options.get("device") == device:
            raise error
        return create_ones(*size, **options)

    monkeypatch.setattr(torch, "ones", fail_on_device)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    monkeypatch.setattr(runtime, "tune_allocator", lambda: None)
    for script in ALL_SCRIPTS:
        with pytest.raises(SystemExit, match=f"^error: [^\n]*'{device}'[^\n]*--device auto$"):
            script.main(script.Args(device=device))
        assert device != "cuda" or resolve_args(script.Args(device="auto")).device == "cpu"


@parametrize_scripts([script for script in ALL_SCRIPTS if hasattr(script.Args, "graphs")])
def test_only_graphs_needs_a_compiler(script, tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(runtime, "tune_allocator", lambda: None)
    with pytest.raises(SystemExit, match=r"^error: --graphs needs the C\+\+ compiler[^\n]*$"):
        script.main(script.Args(graphs=True, run_dir=tmp_path))
    assert not any(tmp_path.iterdir())
    assert train_tiny(script, tmp_path, total_timesteps=64).evaluation
