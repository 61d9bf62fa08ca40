"""The report's tables, formatted for reading and at full precision for CSV."""

from collections.abc import Callable
from statistics import fmean, stdev

from .atari_scores import get_atari_reference
from .comparison import RETURN_METRICS, Comparison
from .estimators import CONFIDENCE_LEVEL, MIN_SEEDS_PER_TASK, MIN_TOTAL_RUNS, Estimate
from .run_results import RunGroup
from .text_formats import Cell, format_table, normalize_text

COLUMNS = ["Environment", "Settings", "Runs", "Steps", "Minutes", "Score", "Evaluation"]
TOO_FEW_SEEDS = "too few seeds"

GroupsByEnv = dict[str, list[RunGroup]]


def list_metrics(groups_by_env: GroupsByEnv) -> list[str]:
    """Returns RETURN_METRICS, then each other metric followed by its value in the evaluation."""
    runs = (run for groups in groups_by_env.values() for group in groups for run in group.runs)
    names = {name for run in runs for name in run.metrics}.difference(RETURN_METRICS)
    ordered = sorted(names, key=lambda name: (name.removeprefix("eval/"), name.startswith("eval/")))
    return [*RETURN_METRICS, *ordered]


def list_value_columns(groups_by_env: GroupsByEnv) -> list[str]:
    has_atari = any(map(get_atari_reference, groups_by_env))
    return list_metrics(groups_by_env) + ["Human-normalised", "eval/Human-normalised"] * has_atari


def collect_values(env_id: str, group: RunGroup, columns: list[str]) -> list[list[float]]:
    """Returns the values of the group's runs: steps, minutes, and then each of `columns`."""
    scored_runs = [run for run in group.runs if len(run.steps)]
    scored_runs = [run for run in scored_runs if run.finished] or scored_runs
    values = {}
    for name in columns:
        runs = group.runs if name.startswith("eval/") else scored_runs
        values[name] = [run.metrics[name] for run in runs if name in run.metrics]
    if reference := get_atari_reference(env_id):
        random_score, human_score = reference
        for prefix in ("", "eval/"):
            values[f"{prefix}Human-normalised"] = [
                (score - random_score) / (human_score - random_score)
                for score in values[f"{prefix}return"]
            ]
    return [
        [run.step_count for run in scored_runs or group.runs if run.step_count],
        [float(run.minutes[-1]) for run in scored_runs],
        *values.values(),
    ]


def format_number(value: float, decimals: int | None = None) -> str:
    """Without `decimals`, keeps at least three significant digits."""
    if decimals is None and abs(value) < 100:
        return f"{value:.3g}"
    return f"{value:,.{decimals or 0}f}"


def format_statistics(values: list[float], decimals: int | None = None) -> str:
    if not values:
        return ""
    deviation = f" +/- {format_number(stdev(values), decimals)}" if len(values) > 1 else ""
    return format_number(fmean(values), decimals) + deviation


def format_run_count(group: RunGroup) -> str:
    text = str(len(group.runs))
    if unfinished_count := sum(not run.finished for run in group.runs):
        text += f" ({unfinished_count} unfinished)"
    if len({run.seed for run in group.runs}) < len(group.runs):
        text += " (a seed repeats)"
    return text


def build_score_rows(groups_by_env: GroupsByEnv) -> list[list[str]]:
    columns = list_value_columns(groups_by_env)
    rows = [COLUMNS + columns[len(RETURN_METRICS) :]]
    for env_id, groups in groups_by_env.items():
        for group in groups:
            steps, minutes, scores, evaluations, *others = collect_values(env_id, group, columns)
            decimals = 1 if any(abs(score) >= 10 for score in scores) else 2
            cells = [format_statistics(steps, 0), format_statistics(minutes, 1)]
            cells += [format_statistics(values, decimals) for values in (scores, evaluations)]
            cells += map(format_statistics, others)
            rows.append([env_id, group.label, format_run_count(group), *cells])
    return rows


def build_score_csv_rows(groups_by_env: GroupsByEnv) -> list[list[Cell]]:
    columns = list_value_columns(groups_by_env)
    names = [*COLUMNS[3:], *columns[len(RETURN_METRICS) :]]
    headers = [f"{name} {statistic}" for name in names for statistic in ("mean", "std")]
    rows: list[list[Cell]] = [[*COLUMNS[:3], "Unfinished", *headers]]
    for env_id, groups in groups_by_env.items():
        for group in groups:
            unfinished_count = sum(not run.finished for run in group.runs)
            row: list[Cell] = [env_id, group.label, len(group.runs), unfinished_count]
            for values in collect_values(env_id, group, columns):
                row.append(fmean(values) if values else None)
                row.append(stdev(values) if len(values) > 1 else None)
            rows.append(row)
    return rows


def format_estimate(estimate: Estimate) -> list[str]:
    if estimate.low is None:
        return [format_number(estimate.value), TOO_FEW_SEEDS]
    value, low, high = map(format_number, estimate)
    return [value, f"{low} to {high}"]


def format_comparison(
    comparison: Comparison, escape_text: Callable[[str], str], has_task_table: bool
) -> str:
    """Returns Markdown, in which `escape_text` has been applied to all content."""
    interval = f"{CONFIDENCE_LEVEL:.0%} interval"
    iqm_rows = [["Method", "Seeds per task", "Interquartile mean", interval]]
    for method in comparison.methods:
        seed_range = sorted({min(method.seed_counts), max(method.seed_counts)})
        seeds = " to ".join(map(str, seed_range))
        iqm_rows.append([method.label, seeds, *format_estimate(method.iqm)])
    improvement_rows = [["Method", "Baseline", "Probability of improvement", interval]]
    for label, baseline_label, probability in comparison.improvements:
        improvement_rows.append([label, baseline_label, *format_estimate(probability)])
    task_rows = [["Environment", "Method", "Seeds", "Interquartile mean, not normalised", interval]]
    for env_id, label, seed_count, iqm in comparison.task_results if has_task_table else []:
        task_rows.append([env_id, label, str(seed_count), *format_estimate(iqm)])

    tables = [rows for rows in (iqm_rows, improvement_rows, task_rows) if len(rows) > 1]
    notes = list(comparison.notes)
    if any(row[-1] == TOO_FEW_SEEDS for rows in tables for row in rows):
        notes.append(
            f"An interval needs, per method, {MIN_SEEDS_PER_TASK} finished seeds on each task "
            f"and {MIN_TOTAL_RUNS} over all tasks."
        )

    def format_text(text: str) -> str:
        return escape_text(normalize_text(text))

    blocks = [f"# Statistics: {format_text(comparison.title)}\n"]
    blocks += [f"{format_text(note)}\n" for note in notes]
    blocks += [format_table([list(map(format_text, row)) for row in rows]) for rows in tables]
    return "\n".join(blocks)


def build_comparison_csv_rows(comparison: Comparison) -> list[list[Cell]]:
    rows: list[list[Cell]] = []
    for method in comparison.methods:
        rows.append(["IQM", comparison.title, method.label, None, *method.iqm])
    for label, baseline_label, probability in comparison.improvements:
        name = "Probability of improvement"
        rows.append([name, comparison.title, label, baseline_label, *probability])
    for env_id, label, _, iqm in comparison.task_results:
        rows.append(["Task IQM", env_id, label, None, *iqm])
    header: list[Cell] = ["Statistic", "Scope", "Method", "Baseline", "Value", "Low", "High"]
    return [[*header, "Note"], *([*r, TOO_FEW_SEEDS if r[-1] is None else None] for r in rows)]
