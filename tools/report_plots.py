"""The report's figures. Matplotlib is an extra, so it is imported on first use."""

import colorsys
import textwrap
from typing import Any

import gymnasium as gym
import numpy as np

from .comparison import Comparison
from .run_results import SCORE_WINDOW, RunGroup, RunResult
from .text_formats import normalize_text


def select_colors(count: int) -> list[Any]:
    if count <= 10:  # the length of Matplotlib's color cycle
        return [f"C{index}" for index in range(count)]
    # Adjacent hues are similar, so the brightness alternates.
    return [colorsys.hsv_to_rgb(i / count, 0.85, 0.6 if i % 2 else 0.9) for i in range(count)]


def format_plot_text(text: str) -> str:
    """Wraps `text`, and escapes the characters for which the font has no glyph."""
    from matplotlib.font_manager import FontProperties, findfont, get_font

    glyphs = get_font(findfont(FontProperties())).get_charmap()
    text = "".join(c if ord(c) in glyphs else ascii(c)[1:-1] for c in normalize_text(text))
    return textwrap.fill(text, width=90, max_lines=20, break_on_hyphens=False)


def add_title_and_legend(figure: Any, title_text: str, lines: list[Any], labels: list[str]) -> None:
    """Also sizes the figure. A constrained layout would lay out every tick three more times."""
    title = figure.suptitle(format_plot_text(title_text), va="top")
    # The labels are explicit because automatic detection omits those with a leading underscore.
    labels = [format_plot_text(label) for label in labels]
    legend = figure.legend(lines, labels, loc="lower center", frameon=False)
    for text in (title, *legend.get_texts()):
        text.set_parse_math(False)  # $ is a literal character
    sizes = np.array([artist.get_window_extent().size for artist in (title, legend)]) / figure.dpi
    width, height = max(9, sizes[:, 0].max() + 0.4), 3.3 + sizes[:, 1].sum()  # inches
    figure.set_size_inches(width, height)
    title.set_y(1 - 0.08 / height)
    top, bottom = 1 - (sizes[0, 1] + 0.25) / height, (sizes[1, 1] + 0.6) / height
    figure.subplots_adjust(1 / width, bottom, 1 - 0.25 / width, top, wspace=0.06)


def create_blank_figure() -> Any:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    # Without a canvas, each measurement of a text creates a renderer and misses the layout cache.
    return FigureCanvasAgg(Figure()).figure


def plot_group(axes: Any, x_field: str, runs: list[RunResult], color: Any) -> Any:
    """Plots the curves of `runs` against `x_field`, and returns the line of their mean."""
    runs = [run for run in runs if not np.isnan(run.curve).all()]
    finished_curves = [(getattr(run, x_field), run.curve) for run in runs if run.finished]
    x_end = min((x[-1] for x, _ in finished_curves), default=0)
    x_start = min(x_end, max((x[0] for x, _ in finished_curves), default=0))
    grid = np.linspace(x_start, x_end, 200)
    mean = np.full(len(grid), np.nan)
    if finished_curves:
        scores = np.array([np.interp(grid, x, y) for x, y in finished_curves])
        mean, error = scores.mean(0), scores.std(0) / np.sqrt(max(len(scores) - 1, 1))
        axes.fill_between(grid, mean - error, mean + error, color=color, alpha=0.2, linewidth=0)
    (mean_line,) = axes.plot(grid, mean, color=color)
    for is_finished, style in ((True, "-"), (False, ":")):
        tails = []  # NaN separates the runs: one line costs a fraction of one per run
        for run in runs:
            x = getattr(run, x_field)
            if bool(run.finished) == is_finished and (x[-1] > x_end or not is_finished):
                tail = np.append(np.linspace(x_end if is_finished else x[0], x[-1], 200), np.nan)
                tails.append([tail, np.interp(tail, x, run.curve)])
        if tails:
            axes.plot(*np.hstack(tails), style, color=color, linewidth=1)
    return mean_line


def create_curve_axes() -> Any:
    """Returns a figure with one axes for steps and one for minutes."""
    from matplotlib.ticker import EngFormatter

    figure = create_blank_figure()
    step_axes, minute_axes = figure.subplots(1, 2, sharey=True)
    step_axes.set(xlabel="steps", ylabel=f"mean of the last {SCORE_WINDOW} episodes")
    step_axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    minute_axes.set_xlabel("minutes")
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        axes.locator_params(nbins=6)  # ticks take most of the drawing time
        # Automatic positions would measure every tick label again.
        axes.set_title("", y=1)
        axes.xaxis.set_label_coords(0.5, -0.12)
    step_axes.yaxis.set_label_coords(-0.2, 0.5)
    minute_axes.yaxis.set_label_coords(0, 0.5)
    return figure


def remove_curves(figure: Any) -> None:
    """Unlike Figure.clear, keeps the axes and their ticks, which are slow to create."""
    for legend in list(figure.legends):
        legend.remove()
    for axes in figure.axes:
        for artist in [*axes.lines, *axes.collections]:
            artist.remove()
        axes.relim()


def create_figure(
    env_id: str, groups: list[RunGroup], curve_column: str = "return", figure: Any = None
) -> Any:
    """Returns the learning curves of one environment, in an earlier result if `figure` is one."""
    figure = figure or create_curve_axes()
    remove_curves(figure)
    spec = gym.registry.get(env_id) if curve_column == "return" else None
    threshold = getattr(spec, "reward_threshold", None)
    labels = []
    for group in groups:
        has_dotted_line = any(len(run.steps) and not run.finished for run in group.runs)
        labels.append(group.label + " (unfinished: dotted)" * has_dotted_line)
    colors = select_colors(len(groups))
    for axes, x_field in zip(figure.axes, ["steps", "minutes"], strict=True):
        lines = [plot_group(axes, x_field, g.runs, c) for g, c in zip(groups, colors, strict=True)]
        if threshold is not None:
            lines.append(axes.axhline(threshold, color="grey", linestyle="--"))
    if threshold is not None:
        labels.append("reward threshold")
    title = env_id if curve_column == "return" else f"{env_id}: {curve_column}"
    add_title_and_legend(figure, title, lines, labels)
    return figure


def create_comparison_figure(comparison: Comparison) -> Any:
    """Returns the methods' performance profiles, beside their interquartile means."""
    figure, lines = create_blank_figure(), []
    profile_axes, iqm_axes = figure.subplots(1, 2, width_ratios=[3, 2])
    thresholds, colors = comparison.thresholds, select_colors(len(comparison.methods))
    for index, (method, color) in enumerate(zip(comparison.methods, colors, strict=True)):
        profile, iqm = method.profile, method.iqm
        lines += profile_axes.step(thresholds, profile.value, where="post", color=color)
        iqm_axes.plot([iqm.value] * 2, [index - 0.35, index + 0.35], color=color, linewidth=2)
        if iqm.low is not None:
            style = dict(color=color, alpha=0.25, linewidth=0)
            profile_axes.fill_between(thresholds, profile.low, profile.high, step="post", **style)
            iqm_axes.fill_betweenx([index - 0.35, index + 0.35], iqm.low, iqm.high, **style)
    profile_axes.set(xlabel="score threshold", ylabel="fraction of runs above it")
    profile_axes.set_ylim(-0.02, 1.02)
    iqm_axes.set(xlabel="interquartile mean", yticks=[], ylim=(len(lines) - 0.4, -0.6))
    iqm_axes.locator_params("x", nbins=5)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    labels = [m.label + " (too few seeds)" * (m.iqm.low is None) for m in comparison.methods]
    add_title_and_legend(figure, comparison.title, lines, labels)
    return figure
