"""The device, threads, precision, random state and resource limits of this process."""

import ctypes
import math
import os
import platform
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import psutil
import torch
from torch.distributions import Distribution

from common.errors import UsageError, exit_on_error, require

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def run_command[Args, Result](train: Callable[[Args], Result], args: Args) -> Result:
    """Calls train(args) as the only job of this process."""
    tune_allocator()
    with exit_on_error(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning, module="gymnasium")  # from NumPy
        return train(args)


def tune_allocator() -> None:
    """Keeps freed tensors in the process. Otherwise each minibatch page-faults on new memory."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-1, 2**28)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD


def select_device(name: str, is_faster_on_cpu: bool) -> str:
    if name == "auto":
        return "cuda" if not is_faster_on_cpu and torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device=name).item()
    except Exception:
        raise UsageError(f"there is no device {name!r} here; try --device auto") from None
    return str(name)


def select_precision(device: str) -> str:
    """Selects bfloat16 only with hardware support: emulated, it is slower than float32."""
    if device.startswith("cuda"):
        is_supported = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_supported = device == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return "bfloat16" if is_supported else "float32"


@contextmanager
def configure_runtime(args: Any, seed: int | None = None) -> Iterator[torch.device]:
    """Sets the device, threads and seed for the block, and restores the caller's afterwards."""
    device = torch.device(args.device)
    cuda_devices = [device] if device.type == "cuda" else []
    with ExitStack() as stack:
        if cuda_devices:
            stack.enter_context(torch.cuda.device(device))
        stack.enter_context(torch.random.fork_rng(cuda_devices))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        seed_everything(args.seed if seed is None else seed, args.device)
        stack.enter_context(use_threads(args.num_threads))
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        cv2.setNumThreads(1)  # frames are too small to gain from threads
        stack.callback(Distribution.set_default_validate_args, Distribution._validate_args)
        Distribution.set_default_validate_args(False)  # validation synchronises with the GPU
        yield device


def seed_everything(seed: int, device: str = "cpu") -> None:
    torch.default_generator.manual_seed(seed)
    if device.startswith("cuda"):
        torch.cuda.manual_seed(seed)
    random.seed(seed)  # these two are for environments that ignore their own generator
    np.random.seed(seed)


def derive_seed(*keys: int) -> int:
    """Environment i gets a seed plus i, so without hashing, seeds 1 and 2 would overlap."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0] >> 2)


@contextmanager
def use_threads(thread_count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def read_cgroup_files(*names: str) -> Iterator[list[str]]:
    """Yields the words of the named files, for each cgroup of this process and its ancestors."""
    for line in CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        for ancestor in (Path(group), *Path(group).parents):
            directory = CGROUP_ROOT / controllers / ancestor.relative_to("/")
            with suppress(OSError):
                yield " ".join((directory / name).read_text() for name in names).split()


def count_available_cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = (
        *read_cgroup_files("cpu.max"),
        *read_cgroup_files("cpu.cfs_quota_us", "cpu.cfs_period_us"),
    )
    return min(
        [count or 1, *(math.ceil(int(q) / int(period)) for q, period in quotas if q.isdigit())]
    )


def get_available_bytes() -> int:
    """The smallest headroom under the host's memory, cgroup limits and rlimits."""
    process = psutil.Process()
    usage, headrooms = process.memory_info(), [psutil.virtual_memory().available]
    for name in ("memory.max", "memory.limit_in_bytes"):  # cgroup v2 and v1
        headrooms += [int(size) - usage.rss for (size,) in read_cgroup_files(name) if size != "max"]
    if psutil.LINUX:
        for resource, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                headrooms.append(limit - used)
    return int(0.9 * max(min(headrooms), 0))  # the rest is for the network and the simulator


def require_memory(count: int, bytes_per_item: int, flag: str) -> None:
    """Pages are committed only as an array fills, so an excessive size would crash hours later."""
    available_bytes = get_available_bytes()
    max_count = int(0.95 * available_bytes / bytes_per_item)
    require(
        count * bytes_per_item <= available_bytes,
        f"{flag} = {count:,} needs {count * bytes_per_item / 1e9:.1f} GB, and "
        f"{available_bytes / 1e9:.1f} GB is available; "
        + (f"lower it to {max_count} or less" if max_count else "free some memory"),
    )
