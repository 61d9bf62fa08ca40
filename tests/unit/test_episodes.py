"""episodes.csv as spreadsheets and pandas save it, and as a crash leaves it."""

import numpy as np
import pytest

from common.envs.vector import Episode
from common.episodes import read_episodes
from common.errors import UsageError
from common.logger import Logger

LINES = [
    "step,seconds,return,length,Coins",
    "8,0.500,-1.5,8,",
    "16,1.000,7.0,8,2.0",
    "16,1.000,3.0,16,1.0",
    "16,1.250,2.0,16,4.0",
]
CLEAN = "\n".join(LINES) + "\n"
VARIANTS = {
    "clean": CLEAN,
    "sorted": "\n".join(LINES[index] for index in (0, 4, 2, 3, 1)),
    "reordered": "\n".join(",".join(line.split(",")[::-1]) for line in LINES),
    "index": "\n".join(f"{index or ''},{line}" for index, line in enumerate(LINES)),
    "pandas_index": "\n".join(f"{i or 'Unnamed: 0'},{line}" for i, line in enumerate(LINES)),
    "upper_case": CLEAN.upper(),
    "bom_and_crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank_rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n"),
    "quotes": "\n".join('"' + line.replace(",", '","') + '"' for line in LINES),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", ", "),
    "no_final_newline": CLEAN.rstrip(),
    "partial_write": CLEAN + "16,1.500,-",
    "partial_write_of_length": CLEAN + "16,1.500,4.0,",
    "partial_write_of_metric": CLEAN + "16,1.500,4.0,8,-",
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_is_read_and_resumed_like_the_clean_file(name, tmp_path):
    path = tmp_path / "episodes.csv"
    path.write_bytes(VARIANTS[name].encode())
    table = read_episodes(path, ["Coins"])
    assert list(table) == LINES[0].split(",")
    np.testing.assert_array_equal(table["return"], [-1.5, 7, 3, 2])
    np.testing.assert_array_equal(table["Coins"], [np.nan, 2, 1, 4])
    with Logger(tmp_path, 16, 32, ["Coins"]) as logger:
        logger.log_episodes([Episode(0, 5.0, 8, {"Coins": 6.0})], 24, 2)
    assert path.read_text() == CLEAN + "24,2.000,5.0,8,6.0\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("return", "reward").encode(), "column 'return' once"),
        (CLEAN.replace("Coins", "step").encode(), "column 'step' once"),
        (f"My run\n{CLEAN}".encode(), "first row"),
        (CLEAN.replace(",", ";").replace(".", ",").encode(), "'0,500'"),
        (CLEAN.replace(".", ",").encode(), "more cells"),
        (CLEAN.replace("-1.5", "").encode(), "''"),
        (CLEAN.replace("\n16", "\n1.016").encode(), "not an integer"),
        (CLEAN.replace("-1.5", '"-1.5').encode(), "end of data"),
        (CLEAN.encode("utf-16"), "utf-8"),
    ],
)
def test_damaged_file_is_refused_before_any_write(content, cause, tmp_path):
    path = tmp_path / "episodes.csv"
    path.write_bytes(content)
    with pytest.raises(UsageError, match=f"episodes.csv: .*{cause}.*save it as UTF-8 CSV"):
        Logger(tmp_path, 16, 32, [])
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == content
