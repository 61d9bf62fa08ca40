"""The replay file format."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from .checkpoint import FORMAT, open_atomic_writer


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


def load_replay(replay: Replay, path: Path, algorithm: str) -> dict[str, Any] | None:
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
        if "dtypes" not in header:
            from .migrations import FORMAT_1_DTYPES

            header["dtypes"] = FORMAT_1_DTYPES.get(algorithm, ())
        dtypes = iter(header["dtypes"])
        for array in replay.get_arrays():
            if (dtype := next(dtypes, array.dtype)) == array.dtype:
                file.readinto(array.data)
            else:
                array[:] = np.fromfile(file, dtype, array.size).reshape(array.shape)
    return header
