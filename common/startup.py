"""The set-up that every script starts with."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from .args import resolve_args
from .envs import EnvFactory, make_envs, select_backend
from .envs.spaces import iterate_leaves
from .errors import import_extra
from .flags import RunArgs
from .runtime import (
    configure_runtime,
    count_available_cores,
    enable_compilation,
    get_size,
    require_memory,
)

PROCESS_BYTES = 2**28  # with torch loaded


@contextmanager
def prepare_run[Args: RunArgs](
    args: Args, env_factory: EnvFactory | None = None
) -> Iterator[tuple[Args, Any]]:
    """Yields a resolved copy of `args` and the envs, with the seed, device and threads set.

    With --evaluate the envs are closed, since evaluation makes its own.
    """
    args = resolve_args(args, env_factory)
    if not args.evaluate and find_spec("triton"):
        # torch.optim imports it later, which segfaults once Mesa's renderer has loaded its LLVM.
        import_module("triton")
    with configure_runtime(args):  # these fail before anything is saved
        if args.track:
            import_extra("wandb")
        if select_backend(args.get_env_config()) == "registry":
            with make_envs(args, 1) as envs:
                envs.reset(seed=0)
        if args.render or args.capture_video:
            from .video import check_rendering

            check_rendering(args)
    env_count = 1 if args.evaluate else args.num_envs
    with configure_runtime(args), enable_compilation(args), make_envs(args, env_count) as envs:
        if args.evaluate:
            envs.close()
        else:
            require_training_memory(args, envs)
        if hasattr(args, "frame_skip"):  # saved, so that another --env-id keeps it
            args.frame_skip = envs.metadata["frame_skip"]
        yield args, envs


def select_worker_count(requested_count: int | None) -> int:
    return requested_count or min(count_available_cores(), 8)


def require_training_memory(args: Any, envs: Any) -> None:
    step_bytes, step_count = estimate_step_bytes(args, envs), get_size(args, "num_steps")
    require_memory(step_count, args.num_envs * step_bytes, "--num-steps")
    require_memory(get_size(args, "batch_size"), step_bytes, "--batch-size")
    if hasattr(args, "num_workers") and not getattr(args, "synchronous", True):
        worker_bytes = PROCESS_BYTES + step_count * args.num_envs * step_bytes
        require_memory(select_worker_count(args.num_workers), worker_bytes, "--num-workers")


def estimate_step_bytes(args: Any, envs: Any) -> int:
    """The memory for one step of a rollout or batch: copies of its observation, and activations."""
    spaces = [space for space, _ in iterate_leaves(envs.single_observation_space)]
    obs_bytes = sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in spaces)
    # A convolution has about 16 channels at each pixel, whatever the input has.
    input_count = sum(math.prod(x.shape[:-1]) * max(x.shape[-1], 16) for x in spaces)
    unit_count = get_size(args, "hidden_sizes") + get_size(args, "hidden_size")
    activation_bytes = 8 * (input_count + envs.unwrapped.num_actions) + 32 * unit_count
    return 4 * obs_bytes + activation_bytes // (get_size(args, "num_minibatches") or 1)
