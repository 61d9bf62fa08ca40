"""Compares runs: learning curves, final scores, and statistics across tasks. Extra: `plot`.

    python tools/report.py runs --out report

Runs that differ only in their seed form a group. A score is the mean return of a run's last 20
training episodes. Each curve is a group's mean with a band of one standard error, up to the end of
its shortest run; longer and unfinished runs are plotted individually. The table gives the mean and
standard deviation of the finished runs or, if there are none, of the unfinished ones.

statistics.md has the interquartile mean, the probability of improvement and 95% stratified
bootstrap intervals, and statistics.svg the performance profiles (Agarwal et al. 2021).
"""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

import tyro
from plainrl.tools import report_tables
from plainrl.tools.comparison import compare_methods, read_reference_scores
from plainrl.tools.report_plots import create_comparison_figure, create_figure
from plainrl.tools.run_results import group_runs, read_runs_by_env
from plainrl.tools.text_formats import escape_markdown, format_table, normalize_text, write_csv

from common.errors import UsageError, exit_on_error, import_extra, require

MAX_STEM_BYTES = 200  # NAME_MAX is 255 bytes


@dataclass
class Options:
    runs: tyro.conf.Positional[list[Path]]  # directories to search recursively for runs
    out: Path = Path("report")  # output directory for the tables and plots
    metric: str = "return"  # to plot and compare: return, success_rate, an info key, or eval/NAME
    reference_scores: Path | None = None  # JSON of the values that map to 0 and 1: {"id": [0, 9]}


def create_file_stem(env_id: str, used_stems: list[str]) -> str:
    """Returns a valid file stem that is unique even on a case-insensitive file system."""
    stem = re.sub(r"[^\w-]", "-", env_id)
    if len(stem.encode()) > MAX_STEM_BYTES:
        digest = hashlib.sha256(ascii(env_id).encode()).hexdigest()[:8]
        stem = f"{stem.encode()[:MAX_STEM_BYTES].decode(errors='ignore')}-{digest}"
    while stem.casefold() in map(str.casefold, used_stems):
        stem += "-"
    return stem


def main(options: Options) -> None:
    import_extra("matplotlib")
    import_extra("scipy")
    reference_scores = read_reference_scores(options.reference_scores)
    curve_column = options.metric.removeprefix("eval/")
    runs_by_env = read_runs_by_env(options.runs, curve_column)
    require(runs_by_env, "found no runs; pass directories that contain args.json and episodes.csv")
    groups_by_env = {env_id: group_runs(runs) for env_id, runs in sorted(runs_by_env.items())}
    metrics = report_tables.list_metrics(groups_by_env)
    require(
        options.metric in metrics,
        f"no run has the --metric {options.metric!r}; choose one of {metrics}",
    )
    comparison = compare_methods(groups_by_env, options.metric, reference_scores)
    rows = report_tables.build_score_rows(groups_by_env)
    rows = [[normalize_text(cell) for cell in row] for row in rows]

    out = options.out
    stems: list[str] = []
    try:
        out.mkdir(parents=True, exist_ok=True)
        escaped_rows = [[escape_markdown(cell) for cell in row] for row in rows]
        (out / "scores.md").write_text(format_table(escaped_rows), "utf-8")
        write_csv(report_tables.build_score_csv_rows(groups_by_env), out / "scores.csv")
        text = report_tables.format_comparison(comparison, escape_markdown, has_task_table=True)
        (out / "statistics.md").write_text(text, "utf-8")
        write_csv(report_tables.build_comparison_csv_rows(comparison), out / "statistics.csv")
        (out / "statistics.svg").unlink(missing_ok=True)  # from an earlier report
        if comparison.thresholds.size:
            create_comparison_figure(comparison).savefig(out / "statistics.svg")
        figure = None
        for env_id, groups in groups_by_env.items():
            stems.append(create_file_stem(env_id, stems))
            figure = create_figure(env_id, groups, curve_column, figure)
            figure.savefig(out / f"{stems[-1]}.png")
    except OSError as error:
        raise UsageError(f"cannot write to --out {out}: {error}") from None
    print(format_table(rows))
    print(report_tables.format_comparison(comparison, str, has_task_table=False))
    print(f"wrote scores.md, statistics.md, their CSV files and the plots to {out}")


def run_cli() -> None:
    with exit_on_error():
        main(tyro.cli(Options, description=__doc__))


if __name__ == "__main__":
    run_cli()
