"""Reads delimited text files as spreadsheets export them."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from ..errors import UsageError, require


def find_header(lines: list[str], columns: Sequence[str]) -> tuple[int, str, list[str]] | None:
    """Returns the index, separator and lower-case fields of the line that names all `columns`."""
    for separator in ",;\t| ":  # space is last, because a title can contain the column names
        for index, line in enumerate(map(str.lower, lines)):
            if all(column in line for column in columns):
                fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                header = [field.strip() for field in fields]
                if set(columns) <= set(header):
                    return index, separator, header
    return None


def read_table(path: str | Path, columns: Sequence[str]) -> pd.DataFrame:
    """Returns the lower-case `columns` as stripped strings, indexed by 1-based line number.

    Blank rows and repeated headers are dropped. A missing cell is "".
    """
    try:
        lines = Path(path).read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read {path}, which must be a UTF-8 CSV ({error})") from None
    if not (match := find_header(lines, columns)):
        raise UsageError(
            f"{path}, line 1: the header is missing (found {lines[0][:60]!r}); "
            f"add a row that names the columns {','.join(columns)}"
        )
    start, separator, header = match
    source = pd.Series(lines, index=range(1, len(lines) + 1)).iloc[start:]

    def reject_rows(mask: pd.Series, message: str) -> None:
        for number in mask.index[mask]:
            raise UsageError(f"{path}, line {number}: {source[number][:80]!r} {message}")

    field_counts = source.str.replace('"[^"]*"', "", regex=True).str.count(re.escape(separator)) + 1
    try:
        cells = pd.read_csv(
            io.StringIO("\n".join(source)),
            sep=separator,
            names=range(field_counts.max() + len(header)),  # surplus fields get their own columns
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        reject_rows(source.str.count('"') % 2 == 1, "has an unmatched quote; close or remove it")
        raise UsageError(f"cannot parse {path} as CSV ({error})") from None
    line_counts = 1 + cells.map(lambda cell: cell.count("\n")).sum(axis=1)  # multi-line cells
    cells.index = start + 1 + line_counts.cumsum() - line_counts
    cells = cells.map(str.strip)
    cells = cells[cells.ne("").any(axis=1) & cells.ne(cells.iloc[0]).any(axis=1)]
    require(len(cells), f"{path} has no data rows; add rows below the header on line {start + 1}")

    # Surplus text is an unquoted note, but surplus fields in a numeric row may shift its values.
    has_surplus = cells.loc[:, len(header) :].ne("").any(axis=1)
    named_count = max(index for index, name in enumerate(header) if name) + 1
    is_long = cells[named_count].ne("") | (field_counts[cells.index] > len(header))
    is_short = field_counts[cells.index] < min(field_counts[cells.index].median(), named_count)
    is_short &= source[cells.index].str.count('"') % 2 == 0  # else it continues on the next line
    message = f"has more fields than the header; quote each value that contains {separator!r}"
    for column in columns:
        index, *duplicates = (index for index, name in enumerate(header) if name == column)
        reject_rows(has_surplus & cells[index].str.fullmatch(r"[\W\d]+"), message)
        is_number = cells[index].str.fullmatch(r"\W*\d+[.,]?\d*") & (index > 0)
        reject_rows(is_short & is_number, "has fewer fields than most rows; add the empty ones")
        # An empty last column hides the surplus field of 1234,25 as a trailing separator.
        if (cells[index] + separator + cells[index + 1])[is_long].str.match(r"\W*\d+,\d").all():
            reject_rows(is_long, message)
        conflicts = cells[duplicates].ne(cells[index], axis=0).any(axis=1)
        reject_rows(conflicts, f"has different values in the {column} columns; keep one column")
    return pd.DataFrame({column: cells[header.index(column)] for column in columns})
