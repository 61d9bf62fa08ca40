import csv
import itertools
import json
from fractions import Fraction
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from support.helpers import run_script

import ppo_control
from common.errors import UsageError
from tools import atari_scores, estimators, report, report_plots
from tools.comparison import compare_methods, read_reference_scores
from tools.run_results import group_runs, read_run, read_runs_by_env
from tools.text_formats import escape_csv_text

stats = pytest.importorskip("scipy.stats")
pytest.importorskip("matplotlib")


def write_run(root, score=1, episodes=None, evaluation=None, **settings):
    """`episodes` is the extra header and then each episode's extra cells."""
    directory = root / f"{len(list(root.iterdir())):03d}"
    directory.mkdir()
    settings = dict(env_id="A-v0", script="a.py", seed=directory.name, finished=True) | settings
    (directory / "args.json").write_text(json.dumps(settings))
    header, *cells = episodes or ["", ""]
    rows = [f"{10 * i},{i},{score},10{text}\n" for i, text in enumerate(cells, 1)]
    (directory / "episodes.csv").write_text(f"step,seconds,return,length{header}\n" + "".join(rows))
    if evaluation:
        (directory / "eval.json").write_text(json.dumps(evaluation))
    return directory


def read_groups(root):
    return {env_id: group_runs(runs) for env_id, runs in read_runs_by_env([root]).items()}


def compare_runs(root, metric="return", references=None):
    return compare_methods(read_groups(root), metric, references or {})


def get_iqms(comparison):
    return {method.label: method.iqm.value for method in comparison.methods}


def read_csv(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def convert_to_arrays(*tasks):
    return [np.array(scores, float) for scores in tasks]


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [
        ([[1, 2, 3, 100], [-50, 4, 5, 6]], (2 + 3 + 4 + 5) / 4),
        ([[1, 2, 4, 8, 16]], (2 + 4 + 8) / 3),
        ([[7]], 7),
        # The weights are 1/2 for 0, and 1/6 for the others. The central half is 1/4, 1/6 and 1/12.
        ([[0], [6, 12, 100]], (6 / 6 + 12 / 12) / 0.5),
    ],
)
def test_iqm_matches_manual_calculation(tasks, expected):
    assert estimators.compute_iqm(convert_to_arrays(*tasks)) == pytest.approx(expected)


def test_estimators_match_reference_implementations_on_each_resample():
    rng = np.random.default_rng(0)
    first, second = rng.integers(0, 9, (2, 7, 3, 5)).astype(float)  # (task, resample, seed)
    thresholds = np.array([-1, 0, 3, 3.5, 8])
    iqm = stats.trim_mean(np.hstack(first), 0.25, axis=1)
    u_statistic = stats.mannwhitneyu(first, second, axis=2).statistic
    profile = [(first > threshold).mean((0, 2)) for threshold in thresholds]
    assert np.allclose(estimators.compute_iqm(first), iqm)
    probability = estimators.compute_improvement_probability(first, second)
    assert np.allclose(probability, u_statistic.mean(0) / 25)
    assert np.allclose(estimators.compute_profile(first, thresholds), profile)


def test_tasks_have_equal_weight_despite_unequal_seed_counts():
    first, second = convert_to_arrays([1, 2, 3], [9]), convert_to_arrays([2], [0, 1])
    assert estimators.compute_improvement_probability(first, second) == pytest.approx(0.75)
    profile = estimators.compute_profile(first, np.array([1, 3, 9]))
    assert profile == pytest.approx([(2 / 3 + 1) / 2, 1 / 2, 0])


def test_interval_matches_enumeration_of_all_stratified_resamples():
    tasks = [[0, 3, 11], [5, 7, 20]]
    resamples = itertools.product(*(itertools.product(scores, repeat=3) for scores in tasks))
    iqms = sorted(Fraction(sum(sorted(a + b)[1:5]), 4) for a, b in resamples)  # 729 values
    estimate = estimators.estimate_with_interval(estimators.compute_iqm, convert_to_arrays(*tasks))
    assert estimate.value == 6.5
    assert iqms[11] <= estimate.low <= iqms[26]  # the quantiles 1.5% and 3.5%
    assert iqms[-27] <= estimate.high <= iqms[-12]


def test_bootstrap_does_not_mix_tasks_or_methods():
    first, second = convert_to_arrays([0] * 3, [9] * 4), convert_to_arrays([1] * 5, [9] * 3)
    estimate = estimators.estimate_with_interval
    assert estimate(estimators.compute_iqm, first) == pytest.approx([4.5] * 3)
    assert estimate(estimators.compute_improvement_probability, first, second) == (0.25,) * 3
    profile = estimate(partial(estimators.compute_profile, thresholds=np.array([-1, 5])), first)
    assert np.allclose(profile, [[1, 0.5]] * 3)


@pytest.mark.parametrize(
    ("seed_counts", "has_interval"),
    [([1], False), ([4], False), ([5], True), ([3, 3], True), ([9, 2], False)],
)
def test_interval_requires_enough_seeds(seed_counts, has_interval):
    scores = [np.arange(float(count)) for count in seed_counts]
    estimate = estimators.estimate_with_interval(estimators.compute_iqm, scores)
    assert (estimate.low is not None) == has_interval


def test_repeated_seeds_and_unfinished_runs_are_not_samples(tmp_path):
    for score in range(5):
        write_run(tmp_path, score, seed=1)
    write_run(tmp_path, 1000, seed=2, finished=False)
    (method,) = compare_runs(tmp_path).methods
    assert (method.seed_counts, method.iqm) == ([1], (2, None, None))


def test_atari_table_names_57_games_of_the_ale():
    gym.register_envs(pytest.importorskip("ale_py"))
    assert len(atari_scores.RANDOM_AND_HUMAN_SCORES) == 57
    assert all(f"ALE/{game}-v5" in gym.registry for game in atari_scores.RANDOM_AND_HUMAN_SCORES)
    for env_id in ["ALE/Pong-v5", "PongNoFrameskip-v4", "ale_py:ALE/Pong-v5", "envpool:Pong-v5"]:
        assert atari_scores.get_atari_reference(env_id) == (-20.7, 14.6)
    for env_id in ["CartPole-v1", "mine:Pong-v0", "Pong-Atari2600-v0"]:
        assert atari_scores.get_atari_reference(env_id) is None


def test_report_writes_human_normalised_statistics(tmp_path, capsys):
    for _ in range(3):
        write_run(tmp_path, 14.6, env_id="ALE/Pong-v5", evaluation={"mean": -20.7})
        write_run(tmp_path, 59.2, env_id="ALE/Freeway-v5")
    report.main(report.Options([tmp_path], tmp_path / "out"))
    freeway, pong = read_csv(tmp_path / "out/scores.csv")
    assert float(freeway["Human-normalised mean"]) == pytest.approx(2)
    assert (pong["eval/Human-normalised mean"], freeway["Evaluation mean"]) == ("0.0", "")
    aggregate, task, _ = read_csv(tmp_path / "out/statistics.csv")
    assert [float(aggregate[key]) for key in ("Value", "Low", "High")] == pytest.approx([1.5] * 3)
    assert (task["Low"], task["Note"]) == ("", "too few seeds")
    text = (tmp_path / "out/statistics.md").read_text()
    assert "| a | 3 | 1.5 | 1.5 to 1.5 |" in text and "| 59.2 | too few seeds |" in text
    assert "DQN Zoo" in capsys.readouterr().out
    assert (tmp_path / "out/statistics.svg").exists()


def test_methods_are_matched_across_tasks_with_different_budgets(tmp_path):
    for env_id, scale in [("A-v0", 1), ("B-v0", 100)]:
        for gamma, score in [(0.5, 1), (0.9, 2), (0.99, 5)]:
            write_run(tmp_path, score * scale, env_id=env_id, gamma=gamma, total_timesteps=scale)
    write_run(tmp_path, env_id="C-v0", gamma=0.5)
    write_run(tmp_path, 1e6, script="b.py")
    comparison = compare_runs(tmp_path)
    assert get_iqms(comparison) == {"a gamma=0.99": 1, "a gamma=0.9": 0.25, "a gamma=0.5": 0}
    assert [entry.probability.value for entry in comparison.improvements] == [1, 1, 1]
    assert comparison.title == "min-max normalised return on 2 tasks"
    assert comparison.notes[1].endswith(": b.") and comparison.notes[2].endswith(": C-v0.")


def test_reference_scores_must_cover_every_task(tmp_path):
    write_run(tmp_path, 30)
    assert get_iqms(compare_runs(tmp_path, references={"A-v0": (10, 50)})) == {"a": 0.5}
    with pytest.raises(UsageError, match="no entry for A-v0"):
        compare_runs(tmp_path, references={"B-v0": (10, 50)})


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"a": 1}', '{"a": "12"}', '{"a": [1, 1]}'])
def test_invalid_reference_scores_are_rejected(tmp_path, text):
    (tmp_path / "scores.json").write_text(text)
    with pytest.raises(UsageError, match="--reference-scores"):
        read_reference_scores(tmp_path / "scores.json")


def test_task_metrics_are_tabulated_and_selectable(tmp_path):
    episodes = [",distance,success_rate", *[",9,0.0"] * 5, *[",,1.0"] * 5, *[",0.002,0.0"] * 15]
    evaluation = dict(step=5, mean=1, std=0, returns=[1], success_rate=0.75, distance=3)
    directory = write_run(tmp_path, episodes=episodes, evaluation=evaluation)
    write_run(tmp_path, script="b.py")
    report.main(report.Options([tmp_path], tmp_path / "out", metric="eval/success_rate"))
    header, _, first_row, second_row = (tmp_path / "out/scores.md").read_text().splitlines()
    assert header.endswith("| distance | eval/distance | success_rate | eval/success_rate |")
    assert first_row.endswith("| 0.002 | 3 | 0.25 | 0.75 |")
    assert second_row.endswith("| 1.00 |  |  |  |  |  |")
    assert read_csv(tmp_path / "out/statistics.csv")[0]["Value"] == "0.75"
    assert read_run(directory, "distance").curve[[9, -1]] == pytest.approx([9, 0.002])
    with pytest.raises(UsageError, match="'eval/success_rate'"):
        report.main(report.Options([tmp_path], tmp_path / "out", metric="success"))


def test_incidental_flags_do_not_split_a_group(tmp_path):
    write_run(tmp_path)  # format 1
    write_run(tmp_path, action_masks=False, has_applied_masks=False)  # format 1, then resumed
    write_run(tmp_path, action_masks=True, has_applied_masks=False, env_workers=0, track=False)
    write_run(tmp_path, action_masks=True, has_applied_masks=None, finished=False, info_keys=[])
    write_run(tmp_path, env_workers=2, env_timeout=5, info_keys=["a"], track=True)
    assert [group.label for group in read_groups(tmp_path)["A-v0"]] == ["a"]


def test_masked_and_unmasked_runs_are_separate_groups(tmp_path):
    flags = "--env-id Taxi-v4 --num-envs 1 --num-steps 16 --total-timesteps 16 --eval-episodes 0"
    for name in ("action-masks", "no-action-masks"):
        run_script(ppo_control, f"{flags} --update-epochs 1 --{name} --run-dir {tmp_path / name}")
    labels = [group.label for group in read_groups(tmp_path)["Taxi-v4"]]
    assert labels == ["ppo_control action_masks=True", "ppo_control action_masks=False"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[(text, f"'{text}") for text in ("=1+1", "+1", "-1", "@SUM(1)", "\uff1d1")],
        ("\t\r =1", "'=1"),
        ("a;=1", "a;'=1"),
        ("a gamma=-1", "a gamma=-1"),
    ],
)
def test_formula_prefixes_are_escaped(text, expected):
    assert escape_csv_text(text) == expected


def test_csv_files_keep_text_as_text_and_numbers_as_numbers(tmp_path):
    write_run(tmp_path, -5, [",=key", ",1"], env_id='=A("x",1)', script="@b.py")
    report.main(report.Options([tmp_path], tmp_path / "out"))
    (row,) = read_csv(tmp_path / "out/scores.csv")
    assert (row["Environment"], row["Settings"]) == ('\'=A("x",1)', "'@b")
    assert (row["Score mean"], row["'=key mean"]) == ("-5.0", "1.0")
    assert read_csv(tmp_path / "out/statistics.csv")[1]["Scope"] == row["Environment"]


@pytest.mark.slow
def test_reused_figure_equals_a_new_one(tmp_path):
    write_run(tmp_path, 1e7, env_id="CartPole-v1", script="a" * 200)
    write_run(tmp_path, -3, ["", "", "", ""], env_id="B-v0")
    groups = read_groups(tmp_path)
    used_figure = report_plots.create_figure("CartPole-v1", groups["CartPole-v1"])
    used_figure.canvas.draw()
    images = []
    for figure in (used_figure, None):
        canvas = report_plots.create_figure("B-v0", groups["B-v0"], figure=figure).canvas
        canvas.draw()
        images.append(np.array(canvas.buffer_rgba()))
    assert np.array_equal(*images)
