"""The checkpoint file format."""

import io
import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import nn

from .errors import UsageError, require
from .trust import sign_settings

FORMAT = 5


@contextmanager
def open_atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """If the process is killed, `path` holds either the old content or all of the new."""
    temporary_path = path.with_suffix(".partial")
    try:
        temporary_path.unlink(missing_ok=True)  # in a downloaded run it could be a symbolic link
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        with suppress(OSError):
            temporary_path.unlink()
        raise UsageError(f"cannot write {path}: {error.strerror}; correct that first") from None


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    with open_atomic_writer(path) as file:
        file.write(content)


def save_json(content: dict[str, Any], path: Path) -> None:
    write_atomically(path, json.dumps(content, indent=2).encode())


def save_checkpoint(content: dict[str, Any], path: Path) -> None:
    buffer = io.BytesIO()  # torch.save would hide the cause of a failed write
    torch.save({"format": FORMAT, "signature": sign_settings(content["args"]), **content}, buffer)
    write_atomically(path, buffer.getbuffer())


def get_checkpoint_path(run: str | Path) -> Path:
    return Path(run, "checkpoint.pt") if Path(run).is_dir() else Path(run)


def read_checkpoint(run: str | Path) -> dict[str, Any]:
    """Reads a .pt file, or a run directory's checkpoint.pt, of any script."""
    path = get_checkpoint_path(run)
    require(path.is_file(), f"there is no checkpoint at {path}; name a run directory or a .pt file")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load ignores the checksums
            if archive.testzip():
                raise ValueError
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = int(checkpoint["format"])
        if version <= FORMAT and not {"algorithm", "args", "agent"} <= checkpoint.keys():
            raise ValueError
    except Exception:
        raise UsageError(
            f"{path} is damaged or is not a PlainRL checkpoint; try another, such as best.pt"
        ) from None
    require(version <= FORMAT, f"{path} has format {version}; upgrade PlainRL to read it")
    return checkpoint


def load_checkpoint(run: str | Path, args_class: Any) -> dict[str, Any]:
    """Reads a checkpoint of the script that `args_class` belongs to, and migrates it to FORMAT."""
    checkpoint, path = read_checkpoint(run), get_checkpoint_path(run)
    algorithm = checkpoint["algorithm"]
    require(algorithm == args_class.algorithm, f"{path} needs the script {algorithm}.py")
    signature = sign_settings(checkpoint["args"])  # before a migration changes them
    checkpoint["is_signed"] = bool(signature) and signature == checkpoint.get("signature")
    if checkpoint["format"] < FORMAT:
        from .migrations import migrate_checkpoint

        migrate_checkpoint(checkpoint, args_class)
    return checkpoint


def load_weights(agent: nn.Module, weights: dict[str, torch.Tensor]) -> None:
    try:
        agent.load_state_dict(weights)
    except RuntimeError as error:
        raise UsageError(
            "the saved weights do not fit; use the same network, and an environment with the "
            f"same observations and actions ({str(error).splitlines()[1].strip()})"
        ) from None
