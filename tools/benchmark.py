"""Times PlainRL beside Stable-Baselines3 (SB3) and its JAX port SBX. Needs the `bench` extra.

    python tools/benchmark.py --rows ppo-paper ppo-fast --repeats 5

Each side runs in a new process, alternately, with the same network, batch and epochs, and with its
own default number of threads. Timing starts after a warm-up, and stops at the same point of the
update cycle. A machine's speed drifts, so the result is the median of the ratios within each pair.
Run nothing else meanwhile.

The peers compute in float32. PlainRL uses --precision auto, except in the rows named *-float32.
With --graphs, compiling is part of the warm-up, except in the rows that have none.
"""

import contextlib
import importlib
import io
import math
import multiprocessing
import resource
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any, Literal, NamedTuple

import tyro

from common.args import parse_args
from common.errors import exit_on_error, import_extra, require
from common.run import Run


class Row(NamedTuple):
    script: str
    flags: str  # SB3's settings are derived from these
    warmup_steps: int  # a whole number of rollouts
    steps: int  # timed; also a whole number of rollouts
    peer_flags: str | None = None  # for rows that give SB3 its own usual settings
    target_return: float = math.inf  # timing stops once the mean of 20 episodes reaches this
    peer: Literal["sb3", "sbx", "self"] = "sb3"  # self: the same script with peer_flags
    peer_steps: int | None = None  # for a peer that is far slower


CHEETAH = "--env-id HalfCheetah-v5"
DDPG = f"{CHEETAH} --preset paper --noise gaussian --hidden-sizes 256 256 --batch-size 256"
DDPG += " --learning-starts 100"
TD3 = f"{DDPG} --twin-critics --policy-noise 0.2 --policy-frequency 2"
SB3_TD3 = f"{TD3} --hidden-sizes 400 300"
SAC = f"{CHEETAH} --preset paper --learning-starts 100"
A2C = "--preset a2c --env-id BreakoutNoFrameskip-v4"
REPLAY = "--learning-starts 400 --buffer-size 20000"
RAINBOW = f"--preset paper {REPLAY}"
DQN = f"{RAINBOW} --no-double --no-dueling --no-prioritized --n-step 1 --no-distributional"
DQN += " --no-noisy"
CARTPOLE, FLOAT32 = "--env-id CartPole-v1", "--precision float32"
CONTROL = f"{CARTPOLE} --optimizer adam --target-kl None"  # as the peers have
MEMORY = f"{CONTROL} --memory --num-steps 128 --bptt-steps 128"
ROWS = {
    "ppo-paper": Row("ppo_atari", "--preset paper", 1024, 2048),
    "ppo-paper-float32": Row("ppo_atari", f"--preset paper {FLOAT32}", 1024, 2048),
    "ppo-fast": Row("ppo_atari", "--preset fast", 3072, 6144),
    "ppo-fast-vs-zoo": Row(
        "ppo_atari", "--preset fast", 2048, 10_240, "--preset paper", peer_steps=2048
    ),
    "a2c": Row("actor_critic_cartpole", "", 1024, 10_240),
    "a2c-race": Row("actor_critic_cartpole", "", 0, 200_000, "--num-steps 5", target_return=475),
    "ddpg": Row("ddpg_continuous", DDPG, 200, 500),
    "ddpg-float32": Row("ddpg_continuous", f"{DDPG} {FLOAT32}", 200, 500),
    "td3": Row("ddpg_continuous", TD3, 200, 500),
    "td3-float32": Row("ddpg_continuous", f"{TD3} {FLOAT32}", 200, 500),
    "td3-sbx": Row("ddpg_continuous", TD3, 200, 500, peer="sbx"),
    "td3-sbx-float32": Row("ddpg_continuous", f"{TD3} {FLOAT32}", 200, 500, peer="sbx"),
    "ddpg-fast-vs-td3": Row(
        "ddpg_continuous", f"{CHEETAH} --learning-starts 100", 400, 2000, SB3_TD3, peer_steps=300
    ),
    "sac": Row("sac_continuous", SAC, 200, 500),
    "sac-float32": Row("sac_continuous", f"{SAC} {FLOAT32}", 200, 500),
    "sac-sbx": Row("sac_continuous", SAC, 200, 500, peer="sbx"),
    "sac-sbx-float32": Row("sac_continuous", f"{SAC} {FLOAT32}", 200, 500, peer="sbx"),
    "sac-humanoid-sbx": Row("sac_continuous", f"{SAC} --env-id Humanoid-v5", 200, 500, peer="sbx"),
    "control-paper": Row("ppo_control", f"{CARTPOLE} --preset paper", 2048, 4096),
    "control-paper-sbx": Row("ppo_control", f"{CARTPOLE} --preset paper", 2048, 4096, peer="sbx"),
    "control-fast": Row("ppo_control", CONTROL, 2048, 20_480),
    "control-fast-sbx": Row("ppo_control", CONTROL, 2048, 20_480, peer="sbx"),
    # RecurrentPPO backpropagates through its whole rollout of 128 steps.
    "control-memory": Row("ppo_control", MEMORY, 2048, 4096),
    "dqn": Row("dqn_rainbow", DQN, 500, 600),
    "dqn-float32": Row("dqn_rainbow", f"{DQN} {FLOAT32}", 500, 600),
    "rainbow-paper": Row("dqn_rainbow", RAINBOW, 500, 600),
    "rainbow-paper-float32": Row("dqn_rainbow", f"{RAINBOW} {FLOAT32}", 500, 600),
    "rainbow-fast-vs-zoo": Row(
        "dqn_rainbow", f"--preset fast {REPLAY}", 1024, 6144, RAINBOW, peer_steps=600
    ),
    "a2c-pixels": Row("a3c_shared", A2C, 2000, 8000),
    "a2c-pixels-float32": Row("a3c_shared", f"{A2C} {FLOAT32}", 2000, 8000),
    "a3c-fast-vs-zoo": Row(
        "a3c_shared", "", 6000, 20_000, "--num-steps 5 --screen-size 84", peer_steps=4000
    ),
    "a3c-scaling": Row(
        "a3c_shared", "--num-workers 2", 6000, 20_000, "--num-workers 1", peer="self"
    ),
    "retro-paper": Row("ppo_retro", "--preset paper", 0, 4096),
    "gan-vs-none": Row("curious_gan", "", 3072, 8192, "--curiosity none", peer="self"),
}


@dataclass
class Options:
    rows: list[str] = field(default_factory=lambda: list(ROWS))  # which comparisons to run
    repeats: int = 3  # pairs of runs for each row
    device: str = "cpu"  # for both sides
    num_threads: int | None = None  # for both sides; None: each side's default
    scale: int = 1  # time this many times more steps
    graphs: bool = False  # pass --graphs to each PlainRL script that has that flag


class Result(NamedTuple):
    steps: int
    seconds: float
    megabytes: float  # the process's peak resident memory
    precision: str


class Stopwatch:
    def __init__(self, row: Row) -> None:
        self.row = row
        self.start: tuple[int, float] | None = None
        self.steps, self.seconds = 0, 0.0

    def record_progress(self, step: int, returns: Sequence[float]) -> bool:
        """Call between updates, with the last 20 returns. False once the row has been timed."""
        if self.start is None:
            if step >= self.row.warmup_steps:
                self.start = (step, time.perf_counter())
            return True
        self.steps, self.seconds = step - self.start[0], time.perf_counter() - self.start[1]
        has_reached_target = len(returns) == 20 and fmean(returns) >= self.row.target_return
        return self.steps < self.row.steps and not has_reached_target


def measure_row(row: Row, is_peer: bool, flags: list[str]) -> Result:
    script: Any = importlib.import_module(row.script)
    if is_peer and row.peer_steps:
        row = row._replace(warmup_steps=640, steps=row.peer_steps)
    stopwatch, should_continue = Stopwatch(row), Run.should_continue

    def record_and_continue(run: Run) -> bool:
        if not run.is_stop_requested:
            run.is_stop_requested = not stopwatch.record_progress(run.step, run.recent_returns)
        return should_continue(run)

    with tempfile.TemporaryDirectory() as run_directory, contextlib.redirect_stdout(io.StringIO()):
        row_flags = row.peer_flags if is_peer and row.peer_flags else row.flags
        flags = [
            *flags,
            *shlex.split(row_flags),
            "--eval-episodes",
            "0",
            "--run-dir",
            run_directory,
        ]
        flags += ["--total-timesteps", str(row.steps if row.target_return < math.inf else 10**9)]
        args = parse_args(script.Args, argv=flags)
        if is_peer and row.peer != "self":
            from plainrl.tools import sb3_peers

            sb3_peers.train_peer(script, args, stopwatch.record_progress, row.peer)
            precision = "float32"
        else:
            Run.should_continue = record_and_continue  # type: ignore[method-assign, assignment]
            script.main(args)  # unlike train, it tunes the allocator, as on the command line
            precision = getattr(args, "precision", "float32")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / 2 ** (20 if sys.platform == "darwin" else 10)
    return Result(stopwatch.steps, stopwatch.seconds, megabytes, precision)


def measure_in_subprocess(row: Row, is_peer: bool, flags: list[str]) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_row, row, is_peer, flags).result()


def enable_graphs(row: Row) -> Row:
    """A peer that is the same script gets the flag too. SB3 and SBX ignore it."""
    peer_flags = row.peer_flags and f"{row.peer_flags} --graphs"
    return row._replace(flags=f"{row.flags} --graphs", peer_flags=peer_flags)


def format_row(
    name: str, plainrl_results: list[Result], peer_results: list[Result], has_target: bool
) -> str:
    """Compares steps per second or, with `has_target`, the seconds to reach the target return."""
    pairs = list(zip(plainrl_results, peer_results, strict=True))
    ratios = [b.seconds / a.seconds * (1 if has_target else a.steps / b.steps) for a, b in pairs]
    cells = [
        ", ".join(f"{result.seconds:.1f}" for result in side) + " s"
        if has_target
        else f"{median(result.steps / result.seconds for result in side):,.0f}"
        for side in (plainrl_results, peer_results)
    ]
    cells.append(f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    cells += [
        f"{max(result.megabytes for result in side):,.0f}"
        for side in (plainrl_results, peer_results)
    ]
    cells += [side[0].precision for side in (plainrl_results, peer_results)]
    return f"| {name} | {' | '.join(cells)} |"


def main(options: Options) -> None:
    require(set(options.rows) <= set(ROWS), f"--rows must be among: {' '.join(ROWS)}")
    require(min(options.repeats, options.scale) >= 1, "--repeats and --scale must be 1 or more")
    import_extra("sb3_contrib")
    flags = ["--device", options.device]
    if options.num_threads is not None:
        flags += ["--num-threads", str(options.num_threads)]
    print(
        "| Row | PlainRL steps/s | Peer steps/s | Ratio (range) | PlainRL MB | Peer MB "
        "| PlainRL precision | Peer precision |"
    )
    print("|---" * 8 + "|")
    for name in options.rows:
        row = ROWS[name]._replace(steps=ROWS[name].steps * options.scale)
        row = row._replace(peer_steps=row.peer_steps and row.peer_steps * options.scale)
        if options.graphs and hasattr(importlib.import_module(row.script).Args, "graphs"):
            row = enable_graphs(row)
        plainrl_results, peer_results = [], []
        for seed in range(101, 101 + options.repeats):
            plainrl_results.append(measure_in_subprocess(row, False, [*flags, "--seed", str(seed)]))
            peer_results.append(measure_in_subprocess(row, True, [*flags, "--seed", str(seed)]))
        print(
            format_row(
                name, plainrl_results, peer_results, has_target=row.target_return < math.inf
            ),
            flush=True,
        )


def run_cli() -> None:
    with exit_on_error():
        main(tyro.cli(Options, description=__doc__))


if __name__ == "__main__":
    run_cli()
