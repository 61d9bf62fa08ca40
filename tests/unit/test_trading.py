"""The trading example: price file formats, caching, rewards and the command line."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from common.errors import UsageError

pd = pytest.importorskip("pandas")
gym_anytrading = pytest.importorskip("gym_anytrading")

from examples import trading  # noqa: E402

DATES = pd.date_range("2020-01-09", periods=40, tz="UTC")
ISO_DATES = list(DATES.strftime("%Y-%m-%d"))
PRICES = [100 * 1.01**day for day in range(40)]


@pytest.fixture
def write_prices(tmp_path):
    def write_file(prices=PRICES, dates=ISO_DATES, separator=";"):
        rows = [f"{date}{separator}{price}" for date, price in zip(dates, prices, strict=False)]
        path = tmp_path / "prices.csv"
        path.write_text("\n".join([f"Date{separator}Close", *rows]), encoding="utf-8")
        return str(path)

    return write_file


def test_buy_and_hold_incurs_one_fee_and_starts_at_the_next_close(write_prices):
    env = trading.Trading(write_prices(PRICES[::-1], ISO_DATES[::-1]))
    expected = 17 * np.log(1.01) + np.log(0.999)
    assert trading.compute_buy_and_hold_return(env) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y%m%d",
        "%Y/%m/%d",
        "%Y.%m.%d",
        "%Y-%m-%dT01:00:00+01:00",
        "%m/%d/%Y",
        "%d/%m/%Y",
        "%m/%d/%y",
        "%d.%m.%y",
        "%d.%m.%Y 00:00:00.000",
        "%m-%d-%Y 12:00 AM",
        "%a %d/%m/%Y",
        "%d-%b-%y",
        "%b %d, %Y",
        "%A, %d %B %Y",
    ],
)
def test_date_formats_give_the_same_dates(write_prices, date_format):
    prices = trading.read_prices(write_prices(dates=DATES.strftime(date_format)))
    assert prices["Date"].tolist() == list(DATES)
    assert prices["Close"].tolist() == pytest.approx(PRICES)


@pytest.mark.parametrize(
    ("first_date", "day_length"), [(43839, 1), (1578528000, 86400), (1578528000000, 86400000)]
)
def test_serial_numbers_and_unix_timestamps_are_dates(write_prices, first_date, day_length):
    path = write_prices(dates=[first_date + day * day_length for day in range(40)])
    assert trading.read_prices(path)["Date"].tolist() == list(DATES)


@pytest.mark.parametrize(
    ("dates", "message"),
    [
        (["01/01/2020", "01/02/2020"], "line 3: date '01/02/2020' is ambiguous.*YYYY-MM-DD"),
        (["2020-01-20", "01/02/2021"], "line 3: date '01/02/2021' is ambiguous"),
        (["20-01-29", "20-01-30", "20-02-01"], "line 2: .*two-digit year"),
        (["01/13/2020", "14/01/2020"], "line 3: date '14/01/2020' is invalid"),
        (["2020-01-09", "2020-02-30"], "line 3: .*is invalid"),
        (["2020-01-09", "2020-13-01"], "line 3: .*is invalid"),
        (["2020-01-09", "Jan 10"], "line 3: .*is invalid"),
        (["2020-01-09", "today"], "line 3: .*is invalid"),
        (["2020-01-09", ""], "line 3: .*is invalid"),
        (["2020-01-09", "2020-01-09"], "line 3: .*duplicate"),
    ],
)
def test_invalid_or_ambiguous_date_is_reported(write_prices, dates, message):
    with pytest.raises(UsageError, match=message):
        trading.read_prices(write_prices(dates=dates))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1234,25", "1230"], [1234.25, 1230]),
        (["998,5", "1.002", "1.003,25"], [998.5, 1002, 1003.25]),
        (["998.5", "1,002", "1,003.25"], [998.5, 1002, 1003.25]),
        (["998", "1,002"], [998, 1002]),
        (["12", "12,125"], [12, 12.125]),
        (["0,998", "1,002"], [0.998, 1.002]),
        (["1 234,5 €", "1\u202f235,5\u00a0€"], [1234.5, 1235.5]),
        (["1'234.5", "1\u2019235.5"], [1234.5, 1235.5]),
        (["$1,23,456.5", "+1.5E+05"], [123456.5, 150000]),
        (["12.5", "null", "", "--", "#N/A", "13.5"], [12.5, 13.5]),
    ],
)
def test_number_formats_give_the_expected_prices(write_prices, values, expected):
    assert trading.read_prices(write_prices(values))["Close"].tolist() == expected


@pytest.mark.parametrize("separator", ",;")
@pytest.mark.parametrize("values", [[1.002, 1.013], [1, 1.002], [0.998, 1.002], [998, 998.125]])
def test_three_decimals_are_not_thousands(write_prices, values, separator):
    path = write_prices(values, separator=separator)
    assert trading.read_prices(path)["Close"].tolist() == values


@pytest.mark.parametrize("separator", ",;")
@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["998", "1.002"], "line 3: close '1.002' is ambiguous.*thousands separator"),
        (["1.002", "998"], "line 3: close '998' is ambiguous"),
        (["998", "1.002", "1.01"], "line 3: close '1.002' is ambiguous"),
        (["998.5", "1.002"], "line 3: close '1.002' is ambiguous"),
        (["12.5", '"13,5"'], "line 3: close '13,5' is not a positive number"),
        (["12.5", "0"], "line 3: close '0'"),
        (["12.5", "inf"], "line 3: close 'inf'"),
        (["12.5", "1 3"], "line 3: close '1 3'"),
        (["null"], "has no prices"),
    ],
)
def test_invalid_or_ambiguous_price_is_reported(write_prices, values, message, separator):
    with pytest.raises(UsageError, match=message):
        trading.read_prices(write_prices(values, separator=separator))


def test_bundled_stock_file_matches_pandas():
    path = Path(gym_anytrading.__file__).parent / "datasets/data/STOCKS_GOOGL.csv"
    assert trading.read_prices(str(path))["Close"].tolist() == pd.read_csv(path)["Close"].tolist()


def test_file_is_parsed_once_until_it_changes(write_prices, monkeypatch):
    calls, read_table = [], trading.read_table
    monkeypatch.setattr(
        trading, "read_table", lambda *args: calls.append(args) or read_table(*args)
    )
    path = write_prices([10] * 40)
    env = trading.Trading(path)
    env.df["Close"] = 0.0
    assert trading.Trading(path, start=0.7).prices[0] == 10
    assert len(calls) == 1
    assert trading.Trading(write_prices([20] * 40)).prices[0] == 20
    assert len(calls) == 2


def test_too_few_rows_are_reported(write_prices):
    with pytest.raises(UsageError, match="start=0 and end=1 .* has 22 rows"):
        trading.Trading(write_prices(PRICES[:22]))


@pytest.mark.slow
def test_command_line_prints_returns_or_one_error_line(write_prices, monkeypatch):
    command = [sys.executable, trading.__file__, write_prices()]
    output = subprocess.check_output(command, text=True, timeout=120)
    assert output.splitlines() == ["0 to 0.7: 0.049", "0.7 to 1: 0.099"]
    monkeypatch.setattr(sys, "argv", ["trading.py", write_prices(["1234,25"], separator=",")])
    with pytest.raises(SystemExit, match="^error: [^\n]*line 2[^\n]*$"):
        trading.main()
