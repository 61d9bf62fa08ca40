import html
import json
import re

import cv2
import pytest
import torch

from common.errors import UsageError
from tools import report

matplotlib = pytest.importorskip("matplotlib")

SPECIAL_NAMES = [
    "_leading",
    "__bold__ _italic_ *a* **b** a_b",
    "~~deleted~~ ~a~ ^b^",
    "&amp; &copy; &#65; <b>a</b> <!-- b",
    r"$\frac$ $$x$$ \$",
    r"a|b \| `code` \\",
    "[a](b) ![c](d) [^1] www.example.com https://example.com :smile:",
]


def write_run(directory, returns=(1,), finished=True, evaluation_return=None, **settings):
    directory.mkdir(parents=True)
    settings = dict(env_id="CartPole-v1", script="a.py", gamma=0.9, finished=finished) | settings
    (directory / "args.json").write_text(json.dumps(settings))
    rows = [f"{10 * i},{6 * i},{value},10\n" for i, value in enumerate(returns, 1)]
    (directory / "episodes.csv").write_text("step,seconds,return,length\n" + "".join(rows) + "99,1")
    if evaluation_return is not None:
        (directory / "eval.json").write_text(json.dumps({"mean": evaluation_return}))


def run_report(directory):
    """Returns the table rows of scores.md."""
    report.main(report.Options([directory], directory / "out"))
    return (directory / "out/scores.md").read_text("utf-8").splitlines()[2:]


def create_groups(directory, run_settings):
    for index, settings in enumerate(run_settings):
        write_run(directory / f"{index:03d}", seed=index, **settings)
    (runs,) = report.read_runs_by_env([directory]).values()
    return report.group_runs(runs)


@pytest.mark.slow
def test_runs_that_differ_only_in_seed_form_a_group(tmp_path, capsys):
    runs = tmp_path / "runs"
    write_run(runs / "1", [0] * 10 + [10] * 20, evaluation_return=1, seed=1, num_threads=1)
    write_run(runs / "0/2", [30] * 30, evaluation_return=3, seed=2, num_threads=4)
    write_run(runs / "3", [5], finished=False, gamma=0.5)
    write_run(runs / "4", [], finished=False, script="b.py", env_id="Other-v0")
    write_run(runs / "5", ["invalid"])
    write_run(runs / "6", env_id=None)
    report.main(report.Options([runs, runs / "1"], tmp_path / "out"))
    assert (tmp_path / "out/scores.md").read_text().splitlines()[2:] == [
        "| CartPole-v1 | a gamma=0.9 | 2 | 300 +/- 0 | 3.0 +/- 0.0 | 20.0 +/- 14.1 | 2.0 +/- 1.4 |",
        "| CartPole-v1 | a gamma=0.5 | 1 (1 unfinished) | 10 | 0.1 | 5.00 |  |",
        "| Other-v0 | b | 1 (1 unfinished) |  |  |  |  |",
    ]
    assert capsys.readouterr().err.count("skipped the invalid run") == 2
    image = cv2.imread(str(tmp_path / "out/CartPole-v1.png"))
    assert (image == (180, 119, 31)).all(-1).sum() > 300  # color C0, in BGR


def test_directory_without_runs_is_rejected(tmp_path):
    with pytest.raises(UsageError, match="no runs"):
        run_report(tmp_path)


def test_unwritable_output_directory_is_rejected(tmp_path):
    write_run(tmp_path / "1")
    (tmp_path / "out").touch()
    with pytest.raises(UsageError, match="--out"):
        run_report(tmp_path)


def test_mean_excludes_unfinished_runs_and_other_experiments(tmp_path):
    write_run(tmp_path / "1", [100], seed=1, exp_name=None)
    write_run(tmp_path / "2", [0], finished=False, seed=1, exp_name=None)
    write_run(tmp_path / "3", [300], seed=1, exp_name="variant")
    first_row, second_row = run_report(tmp_path)
    assert "| 2 (1 unfinished) (a seed repeats) | 10 | 0.1 | 100.0 |" in first_row
    assert "| a exp_name=variant | 1 | 10 | 0.1 | 300.0 |" in second_row


def test_additional_csv_columns_are_ignored(tmp_path):
    write_run(tmp_path / "1")
    (tmp_path / "1/episodes.csv").write_text("step,seconds,return,length,is_success\n5,6,70,5,\n")
    assert "| 5 | 0.1 | 70.0 |" in run_report(tmp_path)[0]


@pytest.mark.parametrize(
    ("run_settings", "expected_sizes"),
    [
        ([{}, {"added": 1}], {"a": 2}),
        ([{"removed": 1}, {"added": 1}, {}], {"a": 3}),
        ([{}, {"preset": "fast"}], {"a": 2}),
        (
            [{}, {"added": 1}, {"gamma": 0.5}, {"gamma": 0.5, "added": 1}],
            {"a gamma=0.9": 2, "a gamma=0.5": 2},
        ),
        (
            [{}, {"added": 1}, {"gamma": 0.5, "added": 2}],
            {"a gamma=0.9 added=1": 2, "a gamma=0.5 added=2": 1},
        ),
        ([{}, {"added": 1}, {"added": 2}], {"a added=?": 1, "a added=1": 1, "a added=2": 1}),
        (
            [{"preset": "fast"}, {"preset": "paper", "gamma": 0.5}],
            {"a preset=fast": 1, "a preset=paper": 1},
        ),
    ],
)
def test_missing_key_splits_a_group_only_if_ambiguous(tmp_path, run_settings, expected_sizes):
    groups = create_groups(tmp_path, run_settings)
    assert {group.label: len(group.runs) for group in groups} == expected_sizes


@pytest.mark.parametrize(
    ("key", "values", "expected_sizes"),
    [
        ("eval_max_steps", [10, 10, 99], {"a eval_max_steps=10": 2, "a eval_max_steps=99": 1}),
        ("env_digest", ["a" * 64, "b" * 64], {f"a env_digest={c * 8}": 1 for c in "ab"}),
        ("env_digest", [None, None], {"a": 2}),
    ],
)
def test_unlike_environments_and_evaluations_split_a_group(tmp_path, key, values, expected_sizes):
    groups = create_groups(tmp_path, [{key: value} for value in values])
    assert {group.label: len(group.runs) for group in groups} == expected_sizes


@pytest.mark.parametrize("returns", [[], [1]])
@pytest.mark.parametrize("has_evaluation", [False, True])
def test_steps_include_those_after_the_last_episode(tmp_path, has_evaluation, returns):
    write_run(tmp_path / "1", returns)
    if has_evaluation:
        (tmp_path / "1/eval.json").write_text('{"mean": 1, "step": 16}')
    else:
        checkpoint = dict(format=2, algorithm="a", args={}, agent={}, step=16)
        torch.save(checkpoint, tmp_path / "1/checkpoint.pt")
    assert run_report(tmp_path)[0].startswith("| CartPole-v1 | a | 1 | 16 |")


def test_score_is_that_of_the_last_episodes_in_a_sorted_file(tmp_path, capsys):
    write_run(tmp_path / "1")
    write_run(tmp_path / "2", ["1,5"])
    rows = [f"{step};10;{step};{step}" for step in range(40, 0, -1)]
    (tmp_path / "1/episodes.csv").write_text("\n".join(["Return;Length;Seconds;Step", *rows]))
    assert "| 40 | 0.7 | 30.5 |" in run_report(tmp_path)[0]
    assert "episodes.csv: a row has more cells" in capsys.readouterr().err


@pytest.mark.slow
def test_long_and_colliding_env_ids_get_distinct_files(tmp_path):
    env_ids = ["a" * 276, "a" * 275 + "b", "é" * 200, "x/y", "x:y", "X/Y"]
    for index, env_id in enumerate(env_ids):
        write_run(tmp_path / str(index), env_id=env_id)
    assert {row.split(" | ")[0][2:] for row in run_report(tmp_path)} == set(env_ids)
    assert len({path.name.lower() for path in tmp_path.glob("out/*.png")}) == len(env_ids)


@pytest.mark.parametrize("name", SPECIAL_NAMES)
def test_markdown_escaping_is_complete_and_reversible(name):
    escaped = report.escape_markdown(name)
    unescaped_characters = re.sub(r"\\.|&#\d+;", "", escaped).replace("a_b", "")
    assert not re.search(r"[\\|*`\[\]_&<>~$^]|www\.|://|:smile:", unescaped_characters)
    assert html.unescape(re.sub(r"\\(.)", r"\1", escaped)) == name


def test_names_are_escaped_in_markdown_but_not_on_stdout(tmp_path, capsys):
    write_run(tmp_path / "1", env_id="_a_|$b$\n\x1b\ud800", script="~c_d&.py")
    (row,) = run_report(tmp_path)
    assert row.startswith(r"| \_a\_\|&#36;b&#36; \\x1b\\ud800 | &#126;c_d&#38; |")
    assert "| ~c_d& |" in capsys.readouterr().out


def test_legend_shows_every_name_literally(tmp_path):
    groups = create_groups(tmp_path, [{"script": name} for name in SPECIAL_NAMES])
    figure = report.create_figure(r"$\frac$", groups)
    figure.draw_without_rendering()  # raises if \frac is parsed as math
    assert [text.get_text() for text in figure.legends[0].get_texts()] == SPECIAL_NAMES


@pytest.mark.parametrize("group_count", [11, 25])
def test_every_group_has_a_distinct_color(tmp_path, group_count):
    groups = create_groups(tmp_path, [{"gamma": index} for index in range(group_count)])
    lines = report.create_figure("Other-v0", groups).legends[0].get_lines()
    assert len({matplotlib.colors.to_hex(line.get_color()) for line in lines}) == group_count


@pytest.mark.filterwarnings("error")  # a missing glyph, or axes with zero size
def test_long_title_and_labels_fit_in_the_figure(tmp_path):
    groups = create_groups(tmp_path, [{"exp_name": "W" * 276}, {"exp_name": "実験"}])
    figure = report.create_figure("W" * 276, groups)
    figure.draw_without_rendering()
    for artist in (*figure.texts, *figure.legends):
        assert all(figure.bbox.contains(x, y) for x, y in artist.get_window_extent().corners())
