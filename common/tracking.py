"""Implements --track: sends the TensorBoard scalars to Weights & Biases, under CleanRL's names."""

import os
import re
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import wandb
from tqdm import tqdm

from .args import get_settings
from .checkpoint import write_atomically
from .errors import UsageError
from .flags import RunArgs


def load_or_create_run_id(path: Path, is_resumed: bool) -> str:
    """The id is kept in the run directory, so that --resume continues the same W&B run."""
    with suppress(OSError, ValueError):
        if is_resumed and re.fullmatch(r"[0-9a-f]{16}", run_id := path.read_text().strip()):
            return run_id
    run_id = secrets.token_hex(8)
    write_atomically(path, f"{run_id}\n".encode())
    return run_id


@contextmanager
def open_tracker(
    args: RunArgs, run_directory: Path
) -> Iterator[Callable[[dict[str, float], int], None]]:
    """Yields a function that logs scalars at a step."""
    try:
        # `dir` keeps its default: W&B reads its settings, including the server's address, from
        # that directory, and the run directory may have been downloaded.
        wandb_run = wandb.init(
            project=args.wandb_project_name or os.environ.get("WANDB_PROJECT", "plainrl"),
            entity=args.wandb_entity,
            id=load_or_create_run_id(run_directory / "wandb_run_id.txt", bool(args.resume)),
            name=run_directory.resolve().name,
            config=get_settings(args) | {"algorithm": args.algorithm},
            resume="allow",
            allow_val_change=True,  # --resume may change --total-timesteps
            save_code=True,
            reinit="create_new",  # the caller may have a W&B run of its own
        )
    except (wandb.Error, ValueError) as error:
        raise UsageError(
            f"--track cannot start ({error}); run `wandb login` or set WANDB_MODE=offline, "
            f"then continue with --resume {run_directory}"
        ) from None
    wandb_run.define_metric("*", step_metric="global_step")
    has_failed = False

    def log_scalars(scalars: dict[str, float], step: int) -> None:
        nonlocal has_failed
        try:
            if not has_failed:
                # W&B's own `step` would drop the steps that are repeated after a crash.
                wandb_run.log(scalars | {"global_step": step})
        except Exception as error:  # training must outlive W&B's service process
            has_failed = True
            tqdm.write(f"--track stopped logging, and training continues ({error!r})")

    try:
        yield log_scalars
    finally:
        with suppress(Exception):
            wandb_run.finish(exit_code=int(has_failed or sys.exception() is not None))
