"""A price CSV as an environment, built on gym-anytrading. An episode's return is its log growth.

Run as a script, it prints the buy-and-hold return: python examples/trading.py prices.csv
"""

import functools
import re
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
from gym_anytrading.envs import Positions, StocksEnv

from common.envs.tables import read_table
from common.errors import UsageError, require

WINDOW_SIZE = 20  # log returns per observation
MAX_PRICE_RATIO = 300  # between consecutive rows
MISSING_VALUES = ["", "-", "--", ".", "null", "none", "nan", "na", "n/a", "#n/a"]
YEAR_LAST_DATE = (
    r"^(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? )?(\d\d?)[./ -]+(\d\d?)[./ -]+(\d{4}|\d\d)\b(?!:)"
)
YEAR_FIRST_DATE = r"\d{4}(?:\d{4}|\D|$)"
NAMED_MONTH_DATE = r"(?i)(?=.*(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))\D*\d+\D+\d\d"
NUMERIC_DATES = [  # pattern, unit, origin
    (r"\d{5}(?:\.\d+)?", "D", "1899-12-30"),  # spreadsheet serial number
    (r"(?:1[0-8]|\d)\d{8}", "s", "unix"),
    (r"1[0-8]\d{11}", "ms", "unix"),
]
GROUPED_NUMBER = r"[1-9]\d{0,2}(?:[,' ]\d{2,3})*[,' ]\d{3}(?:\.\d*)?"


def reject_values(path: Path, values: pd.Series, mask: pd.Series, message: str) -> None:
    """Raises UsageError for the first of `values` where `mask` is true."""
    if mask.any():
        line_number = mask.idxmax()
        raise UsageError(
            f"{path}, line {line_number}: {values.name} {values[line_number]!r} {message}"
        )


def convert_dates(values: pd.Series, day_first: bool) -> pd.Series:
    """Returns UTC timestamps, or NaT. pandas' own `dayfirst` can switch order between rows."""

    def format_iso_date(match: re.Match) -> str:
        first, second, year = map(int, match.groups())
        if year < 100:
            year += 1900 if year >= 69 else 2000  # the pivot of strptime's %y
        return f"{year}-{second}-{first}" if day_first else f"{year}-{first}-{second}"

    values = values.str.replace(YEAR_LAST_DATE, format_iso_date, regex=True)
    is_supported = values.str.match(YEAR_FIRST_DATE) | values.str.match(NAMED_MONTH_DATE)
    return pd.to_datetime(values.where(is_supported), format="mixed", errors="coerce", utc=True)


def parse_dates(path: Path, values: pd.Series) -> pd.Series:
    """Returns timestamps in the field order, month-first or day-first, that fits every row."""
    for pattern, unit, origin in NUMERIC_DATES:
        if values.str.fullmatch(pattern).all():
            return pd.to_datetime(pd.to_numeric(values), unit=unit, origin=origin, utc=True)
    month_first, day_first = convert_dates(values, False), convert_dates(values, True)
    dates = max(month_first, day_first, key=pd.Series.count)
    fix = "write dates as YYYY-MM-DD"
    reject_values(path, values, dates.isna(), f"is invalid or differs in field order; {fix}")
    if month_first.count() == day_first.count():
        message = f"is ambiguous: every date fits both day-first and month-first order; {fix}"
        reject_values(path, values, month_first != day_first, message)
    if not (dates.is_monotonic_increasing or dates.is_monotonic_decreasing):
        has_short_year = values.str.extract(YEAR_LAST_DATE)[2].str.len() == 2
        message = f"is ambiguous: the two-digit year could be the first or last field; {fix}"
        reject_values(path, values, has_short_year, message)
    return dates


def convert_prices(values: pd.Series, decimal_comma: bool) -> pd.Series:
    """Returns floats, or NaN where a value does not fit the decimal separator."""
    values = values.str.strip("$€£¥₹ \u00a0\u202f").replace(
        {"[\u00a0\u202f]": " ", "\u2019": "'"}, regex=True
    )
    if decimal_comma:
        values = values.str.translate(str.maketrans(",.", ".,"))
    ungrouped = values.str.replace("[,' ]", "", regex=True)
    values = values.mask(values.str.fullmatch(GROUPED_NUMBER), ungrouped)
    return pd.to_numeric(values, errors="coerce").astype(float)


def find_jumps(prices: pd.Series) -> pd.Series:
    return np.log(prices).diff().abs() > np.log(MAX_PRICE_RATIO)


def parse_prices(path: Path, values: pd.Series) -> pd.Series:
    """Returns floats with the decimal separator that fits all of the chronological `values`."""
    point, comma = convert_prices(values, False), convert_prices(values, True)
    prices = max(point, comma, key=pd.Series.count)
    message = "is not a positive number in the format of the other rows; write prices like 1234.5"
    reject_values(path, values, ~prices.between(1e-30, 1e30), message)
    # Both separators fit 1,002 and 1.002. A uniform factor of 1000 leaves the log returns
    # unchanged, but beside a price without a separator the wrong one produces a 1000-fold jump.
    has_only_commas = not values.str.contains(".", regex=False).any()
    if find_jumps(prices).any() and has_only_commas and comma.notna().all():
        prices = comma
    message = (
        f"is ambiguous: it differs over {MAX_PRICE_RATIO}-fold from the previous price, as if '.' "
        "or ',' were a thousands separator; write prices like 1234.5"
    )
    reject_values(path, values, find_jumps(prices), message)
    return prices


@functools.lru_cache
def parse_price_file(path: Path, file_version: tuple[int, ...]) -> pd.DataFrame:
    """`file_version` is only a cache key: it invalidates the entry when the file changes."""
    table = read_table(path, ["date", "close"])
    table = table[~table["close"].str.lower().isin(MISSING_VALUES)].drop_duplicates()
    require(len(table), f"{path} has no prices; fill in the close column")
    dates = parse_dates(path, table["date"])
    reject_values(path, table["date"], dates.duplicated(), "is a duplicate; keep one row per date")
    dates = dates.sort_values()
    return pd.DataFrame({"Date": dates, "Close": parse_prices(path, table["close"][dates.index])})


def read_prices(csv: str) -> pd.DataFrame:
    """Returns the Date and Close columns in chronological order, without rows that lack a price."""
    path = Path(csv).absolute()
    try:
        status = path.stat()
    except OSError as error:
        raise UsageError(f"cannot read {csv} ({error.strerror}); check the path") from None
    file_version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return parse_price_file(path, file_version).copy()


class Trading(StocksEnv):
    """Hold the stock (1) or cash (0). An order fills at the next close, and costs `fee`.

    StocksEnv observes non-stationary raw prices, and its reward ignores fees and open positions.
    """

    def __init__(self, csv: str, start: float = 0, end: float = 1, fee: float = 0.001) -> None:
        prices = read_prices(csv)
        row_count = len(prices)
        start_index, end_index = max(WINDOW_SIZE + 1, int(start * row_count)), int(end * row_count)
        require(
            start_index + 1 < end_index <= row_count,
            f"start={start} and end={end} must be fractions in [0, 1] that select at least 2 rows "
            f"after the first {WINDOW_SIZE + 1}; {csv} has {row_count} rows with a price",
        )
        super().__init__(prices, WINDOW_SIZE + 1, (start_index, end_index))
        self.fee = fee
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (WINDOW_SIZE + 1,))

    def _get_observation(self) -> np.ndarray:
        log_returns = np.diff(np.log(super()._get_observation()[:, 0]))
        return np.concatenate([log_returns, [self._position.value]], dtype=np.float32)

    def _calculate_reward(self, action: int) -> float:
        log_return = np.log(self.prices[self._current_tick] / self.prices[self._current_tick - 1])
        fee_penalty = np.log(1 - self.fee) if action != self._position.value else 0
        return float(log_return * (self._position == Positions.Long) + fee_penalty)


gym.register("Trading-v0", f"{__name__}:Trading")


def compute_buy_and_hold_return(env: Trading) -> float:
    env.reset()
    episode_return, truncated = 0.0, False
    while not truncated:
        _, reward, _, truncated, _ = env.step(1)
        episode_return += reward
    return episode_return


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit("usage: python examples/trading.py prices.csv")
    try:
        for start, end in [(0, 0.7), (0.7, 1)]:
            episode_return = compute_buy_and_hold_return(Trading(sys.argv[1], start, end))
            print(f"{start} to {end}: {episode_return:.3f}")
    except UsageError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
