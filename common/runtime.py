"""The device, threads, precision, random state and resource limits of this process."""

import ctypes
import importlib
import math
import os
import platform
import random
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np
import psutil
import torch
from torch.distributions import Distribution

from .errors import exit_on_error, require

COMPILED_DEVICE: ContextVar[str | None] = ContextVar("compiled_device", default=None)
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


def select_device(name: str) -> str:
    try:  # fails on a GPU that this build of torch has no kernels for, and on MPS
        device = "cuda" if name == "auto" else name
        torch.ones(1, dtype=torch.float64, device=device).add(1).item()
    except Exception:
        require(name == "auto", f"there is no device {name!r} with float64 here; try --device auto")
        return "cpu"
    return device


def get_size(args: Any, name: str, reduce: Callable[..., int] = sum) -> int:
    """The value of a conventional flag, reduced if it is a tuple, or 0 if the script lacks it."""
    value = getattr(args, name, None)
    return value if isinstance(value, int) else reduce(value) if isinstance(value, tuple) else 0


def select_thread_count(args: Any) -> int:
    core_count = count_available_cores()
    if args.get_env_config().encoding != "vector":  # beside a GPU, only the emulators use them
        return core_count if args.device.startswith("cuda") else min(core_count, 8)
    # For small matrix products, synchronising a second thread costs more than it saves.
    product_size = get_size(args, "batch_size") * get_size(args, "hidden_sizes", math.prod)
    return min(core_count, 4) if product_size >= 2**23 else 1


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
        # torch has no public getter for this setting.
        stack.callback(Distribution.set_default_validate_args, Distribution._validate_args)
        Distribution.set_default_validate_args(False)  # validation synchronises with the GPU
        yield device


def require_compiler(option: str) -> None:
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    compiler = os.environ.get("CXX", default)
    message = f"{option} needs the C++ compiler {compiler}; install it, set CXX, or drop {option}"
    require(shutil.which(compiler), message)


def compile_function(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    # On the CPU, the default Python wrapper would cost as much as the small kernels that it calls.
    return torch.compile(function, options={"cpp_wrapper": device == "cpu"})


def compile_if_enabled[Function: Callable[..., Any]](function: Function) -> Function:
    """A decorator: with --graphs, training calls torch.compile(function) in its place."""
    get_compiled = cache(partial(compile_function, function))

    @wraps(function)
    def call_function(*inputs: Any, **keywords: Any) -> Any:
        device = not torch.compiler.is_compiling() and COMPILED_DEVICE.get()
        return (get_compiled(device) if device else function)(*inputs, **keywords)

    return cast(Function, call_function)


@contextmanager
def enable_compilation(args: Any) -> Iterator[None]:
    with ExitStack() as stack:
        if getattr(args, "graphs", False) and not args.evaluate:
            stack.callback(COMPILED_DEVICE.reset, COMPILED_DEVICE.set(args.device))
            # torch has no public option to notice a hook that is registered after compiling.
            config = importlib.import_module("torch._dynamo").config
            stack.enter_context(config.patch(skip_nnmodule_hook_guards=False))
        yield


@contextmanager
def accelerate_rollout(device: str) -> Iterator[None]:
    """For a block in which no weight changes. It affects only the speed.

    torch gets one thread, since its idle ones would spin on the cores that the emulator needs. And
    autocast keeps its bfloat16 copy of each weight until its outermost block ends, which this is.
    """
    with use_threads(1), torch.autocast(torch.device(device).type, enabled=False):
        yield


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
