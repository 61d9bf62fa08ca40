"""Shows what a recurrent agent's hidden state holds. Requires the `plot` extra.

    python tools/inspect_memory.py RUN --probe state

Records the hidden states over episodes, plots their principal components, and reports the R² of a
linear probe for each quantity on held-out episodes. The same probe on an untrained network, and on
the observation alone, shows how much of that is due to training, and how much to memory.

Other flags, such as --env-id, --env-kwargs, --seed and --greedy, are passed to the run's script.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from plainrl.tools.linear_probe import FOLD_COUNT, compute_probe_r2
from plainrl.tools.memory_recording import Recording, record_episodes
from plainrl.tools.report_plots import select_colors
from plainrl.tools.scripts import find_script
from plainrl.tools.text_formats import Cell, format_table, normalize_text, write_csv

from common.args import parse_args
from common.directories import format_path_argument
from common.envs import make_envs
from common.errors import UsageError, exit_on_error, import_extra, require
from common.evaluation import load_agent
from common.flags import format_flag
from common.runtime import configure_runtime

DEFAULT_PROBES = ("state", "step")
COMPONENT_COUNT = 3
MAX_SCATTER_POINTS = 5000
MAX_CURVE_STEPS = 200
# Flags that --evaluate accepts, and that would have no effect here.
UNUSED_FLAGS = ["eval_episodes", "eval_max_steps", "num_envs", "env_workers", "env_timeout"]
UNUSED_FLAGS += ["info_keys", "render", "capture_video", "run_dir"]

ProbeScores = dict[tuple[str, int], dict[str, float]]  # (quantity, delay) -> features -> R²


@dataclass
class Options:
    run: tyro.conf.Positional[Path]  # a run directory or a checkpoint file, trained with --memory
    # Each is step, return, a key of the info, or an attribute of the environment. An array gets one
    # probe per element. Empty: step, and state if the environment has it.
    probe: tuple[str, ...] = ()
    delays: tuple[int, ...] = (0, 1)  # probe for the value of this many steps earlier
    episodes: int = 20  # episodes to record
    max_steps: int = 1000  # truncate an episode after this many steps
    out: Path = Path("report/memory")  # output directory
    script: Path | None = None  # the run's script, if it is not one of PlainRL's


def record_run(options: Options, script_flags: Sequence[str]) -> Recording:
    script = find_script(options.run, options.script)
    argv = [*script_flags, "--evaluate", format_path_argument(options.run)]
    args = parse_args(script.Args, getattr(script, "PRESETS", None), argv)
    for name in UNUSED_FLAGS:
        require(
            not args.is_explicit(name), f"{format_flag(name)} has no effect in this tool; drop it"
        )
    require(getattr(args, "memory", False), f"{options.run} was not trained with --memory")
    args = replace(args, env_workers=0, env_timeout=type(args).env_timeout)  # to read attributes
    agent, _ = load_agent(args, script.Agent)
    require(
        hasattr(agent, "actor") and hasattr(agent, "critic"),
        "the Agent must have the modules `actor` and `critic`, which take the same features",
    )
    with configure_runtime(args) as device, make_envs(args, 1) as envs:
        untrained_agent = script.Agent(envs, args).to(device).eval()
        # It keeps the input statistics, so that the two agents differ only in their weights.
        for untrained, trained in zip(untrained_agent.buffers(), agent.buffers(), strict=True):
            untrained.copy_(trained)
        names = options.probe or DEFAULT_PROBES
        recording = record_episodes(
            agent, untrained_agent, envs, names, options.episodes, options.max_steps, args.seed
        )
    for name in options.probe:
        require(
            any(key == name or key.startswith(f"{name}[") for key in recording.quantities),
            f"--probe {name} is neither a key of the info nor an attribute of {args.env_id}",
        )
    return recording


def delay_values(values: np.ndarray, steps: np.ndarray, delay: int) -> np.ndarray:
    """Returns each row's value from `delay` steps earlier in its episode, or NaN."""
    return np.where(steps >= delay, np.roll(values, delay), np.nan)


def compute_probe_scores(recording: Recording, delays: Sequence[int]) -> ProbeScores:
    features = {"Trained": recording.hidden_state, "Untrained": recording.untrained_hidden_state}
    if recording.observation.size:
        features["Observation"] = recording.observation
    scores = {}
    for name, values in recording.quantities.items():
        for delay in delays:
            target = delay_values(values, recording.step, delay)
            scores[name, delay] = {
                source: compute_probe_r2(x, target, recording.episode)
                for source, x in features.items()
            }
    return scores


def compute_principal_components(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the projections (N, COMPONENT_COUNT), and their fractions of the total variance."""
    centered = states.astype(float) - states.mean(0)
    centered = np.pad(centered, [(0, 0), (0, max(0, COMPONENT_COUNT - states.shape[1]))])
    variances, directions = np.linalg.eigh(centered.T @ centered)  # in ascending order
    fractions = variances.clip(min=0) / (variances.sum() or 1)
    largest = slice(-1, -COMPONENT_COUNT - 1, -1)
    return centered @ directions[:, largest], fractions[largest]


def create_memory_figure(recording: Recording) -> Any:
    from matplotlib.colors import ListedColormap
    from matplotlib.figure import Figure

    components, fractions = compute_principal_components(recording.hidden_state)
    labels = [
        f"PC {i + 1} ({fraction:.0%} of the variance)" for i, fraction in enumerate(fractions)
    ]
    figure = Figure((13, 7), layout="constrained")
    axes = figure.subplot_mosaic([["time"] * 3, ["step", "action", "value"]], height_ratios=[2, 3])
    first_episode = components[recording.episode == 0][:MAX_CURVE_STEPS]
    axes["time"].plot(first_episode, label=labels, linewidth=1)
    axes["time"].set(xlabel="step of the first episode", ylabel="hidden state")
    axes["time"].legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)

    # In random order, so that later episodes do not cover earlier ones.
    rows = np.random.default_rng(0).permutation(len(components))[:MAX_SCATTER_POINTS]
    colors = {"step": recording.step, "action": recording.action[:, 0], "value": recording.value}
    for name, values in colors.items():
        label = "action[0]" if name == "action" and recording.action.shape[1] > 1 else name
        style: dict[str, Any] = {"c": values[rows], "s": 4}
        ticks = None
        if name == "action" and np.isin(values, np.arange(20)).all():  # a discrete action
            ticks = np.arange(values.max() + 1)
            colormap = ListedColormap(select_colors(len(ticks)))
            style |= dict(cmap=colormap, vmin=-0.5, vmax=len(ticks) - 0.5)
        points = axes[name].scatter(*components[rows, :2].T, **style)
        axes[name].set(xlabel="PC 1", ylabel="PC 2", title=f"coloured by {label}")
        figure.colorbar(points, ticks=ticks)
    return figure


def main(options: Options, script_flags: Sequence[str] = ()) -> ProbeScores:
    import_extra("matplotlib")
    require(options.episodes >= FOLD_COUNT, f"--episodes must be {FOLD_COUNT} or more")
    require(options.max_steps >= 1, "--max-steps must be 1 or more")
    require(min(options.delays, default=-1) >= 0, "--delays needs values of 0 or more")
    recording = record_run(options, script_flags)
    scores = compute_probe_scores(recording, options.delays)
    header = ["Quantity", "Delay", *next(iter(scores.values()))]
    csv_rows: list[list[Cell]] = [[*header]]
    text_rows = [header]
    for (name, delay), row in scores.items():
        values = [None if math.isnan(value) else value for value in row.values()]
        csv_rows.append([name, delay, *values])
        cells = ["undefined" if value is None else f"{value:.3f}" for value in values]
        text_rows.append([normalize_text(name), str(delay), *cells])

    arrays = recording._asdict()
    arrays |= {f"quantities/{name}": values for name, values in arrays.pop("quantities").items()}
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        np.savez(options.out / "recording.npz", **arrays)
        write_csv(csv_rows, options.out / "probes.csv")
        create_memory_figure(recording).savefig(options.out / "components.png")
    except OSError as error:
        raise UsageError(f"cannot write to --out {options.out}: {error}") from None
    print(
        f"R^2 of linear probes on held-out episodes ({options.episodes} episodes, "
        f"{len(recording.step):,} steps, {recording.hidden_state.shape[1]} hidden units)\n"
    )
    print(format_table(text_rows))
    print(f"wrote components.png, probes.csv and recording.npz to {options.out}")
    return scores


def run_cli() -> None:
    with exit_on_error():
        main(*tyro.cli(Options, description=__doc__, return_unknown_args=True))


if __name__ == "__main__":
    run_cli()
