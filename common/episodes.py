"""Reads episodes.csv, also after a spreadsheet has saved it. This module does not import torch."""

import csv
from collections.abc import Collection
from itertools import zip_longest
from pathlib import Path

import numpy as np

from .errors import UsageError, require

COLUMNS = ("step", "seconds", "return", "length")


def read_episodes(path: Path, info_keys: Collection[str] = ()) -> dict[str, np.ndarray]:
    """Returns COLUMNS and then the other columns, sorted by step. An empty cell becomes NaN."""
    source, table = str(path), {}
    try:
        text = path.read_text("utf-8-sig")
        lines = text.split("\n")
        delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        header, *rows = list(filter(any, reader)) or [list(COLUMNS)]
        known = {name.lower(): name for name in (*info_keys, *COLUMNS, "success_rate")}
        names = [x if x in info_keys else known.get(x.lower(), x) for x in map(str.strip, header)]
        # An index column has no name, or pandas' placeholder.
        columns = dict.fromkeys([*COLUMNS, *(x for x in names if x and "Unnamed: " not in x)])
        for name in columns:
            require(names.count(name) == 1, f"its first row must name the column {name!r} once")
        require(max(map(len, rows), default=0) <= len(names), "a row has more cells than the first")
        if rows and lines[-1]:  # without a final newline, the last row may be a partial write
            last_row = dict(zip(names, rows[-1], strict=False))
            rows = rows if all(map(last_row.get, COLUMNS)) and text[-1] != "-" else rows[:-1]
        cells = {name: values for name, *values in zip_longest(names, *rows, fillvalue="")}
        for name in columns:
            source, default = f"the column {name!r} of {path}", "" if name in COLUMNS else "nan"
            table[name] = np.array([cell or default for cell in cells[name]], float)
            require(name != "step" or (table[name] % 1 == 0).all(), "a value is not an integer")
    except (ValueError, csv.Error, UsageError) as error:
        fix = "save it as UTF-8 CSV, with one header row and only numbers such as 1234.5 below it"
        raise UsageError(f"cannot read {source}: {error}; {fix}") from None
    order = np.lexsort((table["seconds"], table["step"]))
    return {name: values[order] for name, values in table.items()}
