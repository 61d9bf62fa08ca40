"""The checkpoint and replay file formats, and their migrations."""

import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
import torch
from torch import nn

from common.errors import UsageError, require
from common.trust import sign_settings

FORMAT = 3


@contextmanager
def open_atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """If the process is killed, `path` holds either the old content or all of the new."""
    temporary_path = path.with_suffix(".partial")
    temporary_path.unlink(missing_ok=True)  # in a downloaded run it could be a symbolic link
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError
        temporary_path.unlink(missing_ok=True)
        raise UsageError(f"cannot write {path}; is the disk full? ({error})") from None


def save_json(content: dict[str, Any], path: Path) -> None:
    with open_atomic_writer(path) as file:
        file.write(json.dumps(content, indent=2).encode())


def save_checkpoint(content: dict[str, Any], path: Path) -> None:
    with open_atomic_writer(path) as file:
        torch.save({"format": FORMAT, "signature": sign_settings(content["args"]), **content}, file)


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
    if checkpoint["format"] == 1:
        checkpoint["args"]["action_masks"] = False
        # Its Normalizer added 1e-8 to the variance at each call.
        for state in (checkpoint["agent"], *checkpoint.get("parts", {}).values()):
            state.update(
                {k: v.double() + 1e-8 for k, v in state.items() if k.endswith(".variance")}
            )
        args_class.migrate_format_1(checkpoint)
    if checkpoint["format"] <= 2:
        args_class.migrate_format_2(checkpoint)
    return checkpoint


def rename_keys(state: dict[Any, Any], renames: dict[str, str]) -> None:
    """Renames the components of dotted keys in place, in nested dictionaries too."""
    for key, value in list(state.items()):
        if isinstance(value, dict):
            rename_keys(value, renames)
        if isinstance(key, str):
            state[".".join(renames.get(name, name) for name in key.split("."))] = state.pop(key)


def load_weights(agent: nn.Module, weights: dict[str, torch.Tensor]) -> None:
    try:
        agent.load_state_dict(weights)
    except RuntimeError as error:
        raise UsageError(
            "the saved weights do not fit; use the same network, and an environment with the "
            f"same observations and actions ({str(error).splitlines()[1].strip()})"
        ) from None


class Replay(Protocol):
    layout: tuple[int, ...]  # the sizes that must match those of a saved buffer

    def __len__(self) -> int: ...

    def get_arrays(self) -> Iterator[np.ndarray]:
        """Yields views of the filled rows. The counters that determine their length come first."""


def save_replay(replay: Replay, step: int, path: Path) -> None:
    """Writes one line of JSON, then the raw arrays. Neither saving nor loading makes a copy."""
    arrays = list(replay.get_arrays())
    header = {"format": FORMAT, "layout": replay.layout, "step": step}
    header |= {"bytes": sum(x.nbytes for x in arrays), "dtypes": [x.dtype.name for x in arrays]}
    with open_atomic_writer(path) as file:
        file.write(json.dumps(header).encode() + b"\n")
        for array in arrays:
            file.write(array.data)


def load_replay(replay: Replay, path: Path) -> dict[str, Any] | None:
    """Returns the header, or None if the file is missing, truncated or has another layout."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        try:
            header = json.loads(file.readline(10_000))
        except ValueError:
            return None
        is_complete = file.tell() + header["bytes"] == path.stat().st_size
        if not is_complete or tuple(header["layout"]) != replay.layout:
            return None
        dtypes = iter(header.get("dtypes") or getattr(replay, "FORMAT_1_DTYPES", ()))
        for array in replay.get_arrays():
            if (dtype := next(dtypes, array.dtype)) == array.dtype:
                file.readinto(array.data)
            else:
                array[:] = np.fromfile(file, dtype, array.size).reshape(array.shape)
    return header
