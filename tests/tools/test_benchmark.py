import importlib
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from support.helpers import parse_flags

from tools import benchmark


def test_stopwatch_excludes_the_warmup(monkeypatch):
    monkeypatch.setattr(benchmark, "time", SimpleNamespace(perf_counter=iter([5, 6, 7]).__next__))
    stopwatch = benchmark.Stopwatch(benchmark.Row("", "", warmup_steps=10, steps=20))
    assert [stopwatch.record_progress(step, []) for step in (0, 10, 20, 30)] == [
        True,
        True,
        True,
        False,
    ]
    assert (stopwatch.steps, stopwatch.seconds) == (20, 2)


def test_target_row_stops_when_twenty_episodes_reach_the_target():
    stopwatch = benchmark.Stopwatch(benchmark.Row("", "", 0, 100, target_return=5))
    states = [stopwatch.record_progress(1, returns) for returns in ([], [9], [4] * 20, [5] * 20)]
    assert states == [True, True, True, False]


def test_ratios_are_taken_within_pairs():
    plainrl_results = [benchmark.Result(steps, 1, 3, "bfloat16") for steps in (20, 90, 40)]
    peer_results = [benchmark.Result(steps, 2, 5, "float32") for steps in (20, 60, 10)]
    row = benchmark.format_row("x", plainrl_results, peer_results, has_target=False)
    assert row == "| x | 40 | 10 | 3.00 (2.00 to 8.00) | 3 | 5 | bfloat16 | float32 |"
    assert "| 2.00 (2.00 to 2.00) |" in benchmark.format_row(
        "x", plainrl_results, peer_results, has_target=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["sb3", "sbx"])
def test_a_row_runs_on_both_sides(peer, monkeypatch, capsys):
    if not find_spec("sbx"):
        pytest.skip("needs the bench extra")
    row = benchmark.Row("ppo_control", "--num-envs 2 --num-steps 8", 1, 1, peer=peer)
    monkeypatch.setitem(benchmark.ROWS, "tiny", row)
    benchmark.main(benchmark.Options(rows=["tiny"], repeats=1))
    cells = capsys.readouterr().out.splitlines()[-1].split(" | ")
    assert all(float(cell.replace(",", "")) > 0 for cell in cells[1:3])
    assert cells[-2:] == ["float32", "float32 |"]


@pytest.mark.parametrize("graphs", [False, True])
def test_graphs_option_reaches_only_the_scripts_that_have_the_flag(graphs, monkeypatch):
    rows = []

    def record_row(row, is_peer, flags):
        rows.append(row.peer_flags if is_peer and row.peer_flags else row.flags)
        return benchmark.Result(1, 1, 1, "float32")

    monkeypatch.setattr(benchmark, "import_extra", bool)
    monkeypatch.setattr(benchmark, "measure_in_subprocess", record_row)
    benchmark.main(benchmark.Options(["a2c", "gan-vs-none"], repeats=1, graphs=graphs))
    assert ["--graphs" in flags for flags in rows] == [False, False, graphs, graphs]


@pytest.mark.parametrize("name", benchmark.ROWS)
def test_row_flags_are_valid(name):
    row = benchmark.ROWS[name]
    script = importlib.import_module(row.script)
    args, _ = (parse_flags(script, flags) for flags in (row.flags, row.peer_flags or row.flags))
    if name.endswith("-float32"):
        assert args.precision == "float32"
    if name == "control-memory":  # RecurrentPPO backpropagates through the whole rollout
        assert args.bptt_steps == args.num_steps
