"""A training run: its step count, stop condition, checkpoints and directory."""

import copy
import dataclasses
import hashlib
import json
import math
import re
import shlex
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import torch
from filelock import FileLock, Timeout
from torch import nn

from . import checkpoint, signals
from .args import get_settings
from .directories import create_output_directory, format_path_argument
from .env_config import RETRO_ID
from .envs.spaces import require_same_spaces
from .envs.vector import Episode
from .episodes import read_episodes
from .errors import DivergenceError, Interrupted, UsageError, require
from .evaluation import Result, check_extra_instance, evaluate_policy, save_evaluation
from .flags import RunArgs
from .logger import Logger, ProgressBar
from .optim import get_hyperparameters, restore_optimizer
from .runtime import derive_seed, seed_everything
from .trust import format_env_flags, sign_settings

SAVE_INTERVAL_SECONDS = 60
LOG_INTERVAL_STEPS = 500
RETURN_WINDOW = 20  # episodes in the mean return

EvaluationHook = Callable[[dict[str, Any]], bool | None]


@dataclasses.dataclass
class Progress:
    """The counters in checkpoint.pt."""

    step: int = 0
    seconds: float = 0.0  # of training, without start-up and evaluation
    recent: tuple[float, ...] = ()  # the last RETURN_WINDOW returns


def compute_digest(paths: list[str]) -> str | None:
    """Lets a report separate the runs from before and after an edit of the environment."""
    content = b"".join(sorted(Path(path).read_bytes() for path in paths if Path(path).is_file()))
    return hashlib.sha256(content).hexdigest()[:12] if content else None


class Run:
    """Entering the block creates or restores the run. Leaving it saves, and closes the envs.

    `stateful_objects` are optimisers, target networks and anything else with a state_dict. After an
    exception from an environment, the last finished update is saved. After any other, such as a NaN
    loss, the previous checkpoint stays.
    """

    def __init__(
        self,
        args: RunArgs,
        envs: Any,
        agent: nn.Module,
        on_evaluation: EvaluationHook | None = None,
        replay: Any = None,
        evaluate: Callable[..., dict[str, Any]] = evaluate_policy,
        **stateful_objects: Any,
    ) -> None:
        has_evaluations = args.eval_every and args.eval_episodes
        require(has_evaluations or not on_evaluation, "on_evaluation needs eval_every and episodes")
        self.args, self.envs, self.agent = args, envs, agent
        self.stateful_objects = {k: v for k, v in stateful_objects.items() if v is not None}
        self.inherited_objects = {
            k: v for k, v in stateful_objects.items() if getattr(v, "loads_with_init_from", False)
        }
        # Copied now, so that a schedule in the loop does not change what a resumed run starts from.
        self.settings = get_settings(args)
        self.initial_groups = {
            name: get_hyperparameters(optimizer)
            for name, optimizer in self.stateful_objects.items()
            if isinstance(optimizer, torch.optim.Optimizer)
        }
        self.on_evaluation, self.replay, self.evaluate = on_evaluation, replay, evaluate
        module = sys.modules[type(args).__module__]
        self.script = Path(getattr(module, "__file__", None) or f"{args.algorithm}.py")
        self.init_from, self.interface = args.init_from, envs.unwrapped.serialize_interface()
        self.env_digest = compute_digest(envs.unwrapped.source_files)
        self.is_new_env = True  # the weights have had no update on this environment
        self.progress = Progress()  # as of the last finished update
        self.best_return = -math.inf
        self.unsaved_best: dict[str, Any] | None = None
        self.is_stop_requested = self.is_evaluating = self.is_saved = False
        self.signals = signals.StopSignals(self.is_simulating, self.save_all, signals.GRACE_SECONDS)

    def __enter__(self) -> Self:
        args = self.args
        # The parent of asynchronous learners closes its envs before it evaluates.
        if args.eval_every and args.eval_episodes and getattr(args, "synchronous", True):
            check_extra_instance(args)
        if args.init_from:
            self.load_initial_state(args.init_from)
        if args.resume:
            self.directory = checkpoint.get_checkpoint_path(args.resume).parent
        else:
            # A file name is limited to 255 bytes.
            env_id, exp_name = args.env_id.encode(), (args.exp_name or self.script.stem).encode()
            name = (env_id[-100:] + b"__" + exp_name[:100]).decode(errors="ignore")
            stem = Path("runs", re.sub(r"[^\w.-]", "-", f"{name}__{args.seed}"))
            self.directory = create_output_directory(args.run_dir, stem)

        with ExitStack() as stack:
            stack.enter_context(self.signals)
            stack.callback(self.envs.close)
            try:
                stack.enter_context(FileLock(self.directory / ".lock", timeout=0))
            except Timeout:
                raise UsageError(f"another process is training in {self.directory}") from None
            except OSError as error:
                raise UsageError(f"cannot write in {self.directory}: {error.strerror}") from None
            if args.resume:
                self.restore_checkpoint(args.resume)
            self.step = self.previous_step = self.iteration_step = self.progress.step
            self.initial_progress, self.evaluated_step = self.progress, self.step
            self.recent_returns = deque(self.progress.recent, RETURN_WINDOW)
            self.logged_step = -LOG_INTERVAL_STEPS
            self.seed = derive_seed(args.seed, self.step, 1)  # for envs.reset
            if (path := self.directory / "episodes.csv").exists():
                # If the logger cannot read or rewrite it, this fails before any file has changed.
                read_episodes(path, args.info_keys)
                checkpoint.write_atomically(path, path.read_bytes())
            self.save_checkpoint()
            if args.keep_checkpoints and self.step == 0:
                self.save_snapshot()
            precision = getattr(args, "precision", "float32")
            print(
                f"{args.env_id} ({self.envs.unwrapped.description})",
                *([f"preset {args.preset}"] if hasattr(args, "preset") else []),
                f"{args.device}, {precision}, {args.num_threads} threads | {self.directory}",
                sep=" | ",
            )
            logger = Logger(self.directory, self.step, args.total_timesteps, args.info_keys)
            self.logger = stack.enter_context(logger)
            if args.track:
                from .tracking import open_tracker

                logger.track_scalars = stack.enter_context(open_tracker(args, self.directory))
            self.save_settings(is_finished=False)
            for path in (self.directory / "eval.json", self.directory / "video.webm"):
                with suppress(FileNotFoundError):
                    path.replace(path.with_stem(f"{path.stem}_{self.step:09d}"))
            self.resources = stack.pop_all()
        self.start_time = time.perf_counter() - self.progress.seconds
        return self

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> bool:
        with self.resources:
            if error is None:
                self.progress = self.get_progress()
            if error is None or self.is_evaluating or self.envs.unwrapped.has_env_error:
                self.is_evaluating = False
                self.save_all(keep_replay=bool(error or self.signals.number))
            elif not isinstance(error, UsageError):  # torch raises when it samples a NaN policy
                self.require_finite_weights()
        return self.is_saved and isinstance(error, Interrupted)  # evaluate_and_summarize reraises

    def load_initial_state(self, run: str) -> None:
        """On the same environment, this also loads each object that `loads_with_init_from`."""
        saved = checkpoint.load_checkpoint(run, type(self.args))
        require_same_spaces(saved, self.envs.unwrapped, is_init_from=True)
        checkpoint.load_weights(self.agent, saved["agent"])
        env_ids = {saved["args"]["env_id"], self.args.env_id}  # console ids may select levels
        self.is_new_env = len(env_ids) > 1 and not all(map(RETRO_ID.fullmatch, env_ids))
        if not self.is_new_env:
            had_masks = saved.get("interface", {}).get("has_masks", False)
            self.interface["has_masks"] = had_masks and self.args.action_masks
            for name in self.inherited_objects.keys() & saved.get("parts", {}):
                self.inherited_objects[name].load_state_dict(saved["parts"][name])

    def restore_checkpoint(self, run: str) -> None:
        saved, args = checkpoint.load_checkpoint(run, type(self.args)), self.args
        is_complete = (
            "seconds" in saved and checkpoint.get_checkpoint_path(run).name == "checkpoint.pt"
        )
        require(is_complete, f"--resume takes a run directory; for {run}, use --init-from")
        require_same_spaces(saved, self.envs.unwrapped)
        self.progress = Progress(*(saved[field.name] for field in dataclasses.fields(Progress)))
        self.best_return, self.is_new_env = saved["best_return"], saved.get("new_env", True)
        self.interface["has_masks"] = saved.get("interface", self.interface)["has_masks"]
        step, settings = self.progress.step, {}
        with suppress(OSError, ValueError):
            settings = json.loads((self.directory / "args.json").read_text())
        self.init_from = settings.get("init_from")
        if settings.get("env_digest") not in (None, self.env_digest):  # it has trained on both
            self.env_digest = f"{settings['env_digest'].split('+')[0]}+{self.env_digest}"
        self.is_stop_requested = self.has_reached_target(saved["recent"])
        # Otherwise, a run with no steps left only repeats its final evaluation.
        if settings.get("finished", True) and not args.resume_if_exists:
            require(not self.is_stop_requested, "the run has reached its --target-return; raise it")
            is_extended = step < args.total_timesteps
            require(is_extended, f"the run has done its {step:,} steps; raise --total-timesteps")

        checkpoint.load_weights(self.agent, saved["agent"])
        self.restore_objects(saved)
        seed_everything(derive_seed(args.seed, step, 2), args.device)
        if self.replay is not None and step < args.total_timesteps:
            from .replay_files import load_replay

            if header := load_replay(self.replay, self.directory / "replay.bin", args.algorithm):
                age = f"step {header['step']:,}" if "step" in header else "an unrecorded step"
                print(f"the checkpoint of step {step:,} continues with the replay buffer of {age}")
            else:
                print("no saved replay buffer fits; the saved policy refills it before updating")

    def restore_objects(self, saved: dict[str, Any]) -> None:
        """An explicit learning rate overrides the saved one, unless the command is a restart."""
        args, settings = self.args, self.settings
        has_new_schedule = settings.get("anneal_lr") != saved["args"].get("anneal_lr")
        explicit_rates = [
            value
            for name, value in settings.items()
            if name.endswith("learning_rate")
            if has_new_schedule or (args.is_explicit(name) and not args.resume_if_exists)
        ]
        for name, target in self.stateful_objects.items():
            require(name in saved["parts"], f"that run has no saved {name}; use --init-from")
            state = saved["parts"][name]
            if isinstance(target, torch.optim.Optimizer):
                initial_groups = saved.get("initial_groups", {}).get(name)
                restore_optimizer(target, state, initial_groups, explicit_rates)
            elif hasattr(target, "base_lrs"):  # a scheduler
                target.load_state_dict(state | {"base_lrs": target.base_lrs})
            else:
                target.load_state_dict(state)

    def should_continue(self) -> bool:
        self.iteration_step = self.step
        return self.step < self.args.total_timesteps and not self.should_stop()

    def should_stop(self) -> bool:
        return self.is_stop_requested or self.signals.number != 0

    def has_reached_target(self, returns: Any) -> bool:
        target = self.args.target_return
        return target is not None and len(returns) == RETURN_WINDOW and fmean(returns) >= target

    def is_simulating(self) -> bool:
        """While this is true no update is in progress, so the weights can be saved."""
        return self.envs.unwrapped.is_in_env_call or self.is_evaluating

    @property
    def remaining_fraction(self) -> float:
        """Falls from 1 to 0 over the run, for schedules."""
        return max(0.0, 1 - self.step / self.args.total_timesteps)

    def anneal_value(self, initial_value: float, is_enabled: bool = True) -> float:
        """Decays linearly to 0 over the run."""
        return initial_value * (self.remaining_fraction if is_enabled else 1)

    def get_crossed_intervals(self, interval: int) -> range:
        """The indices of the intervals of that many steps that this loop iteration completed."""
        return range(self.previous_step // interval, self.step // interval)

    def limit_warmup(self, learning_starts: int) -> int:
        """A resumed run spends at most half of its remaining steps on refilling the replay."""
        if not self.step:
            return learning_starts
        remaining_steps = self.args.total_timesteps - self.step
        return min(learning_starts, len(self.replay or ()) + remaining_steps // 2)

    def get_progress(self) -> Progress:
        seconds = time.perf_counter() - self.start_time
        return Progress(self.step, seconds, tuple(self.recent_returns))

    def record_steps(self, step_count: int, episodes: list[Episode]) -> None:
        """Advances the step count, and logs the episodes that ended on those steps."""
        self.previous_step, self.step = self.iteration_step, self.step + step_count
        seconds = time.perf_counter() - self.start_time
        if episodes:
            self.logger.log_episodes(episodes, self.step, seconds)
            self.recent_returns.extend(episode.score for episode in episodes)
            self.is_stop_requested |= self.has_reached_target(self.recent_returns)
        start = self.initial_progress
        self.speed = (self.step - start.step) / max(seconds - start.seconds, 1e-9)
        if not self.signals.number:  # the terminal may be gone, and must not prevent saving
            self.logger.show_progress(
                self.step, self.speed, fmean(self.recent_returns or [math.nan])
            )

    def log_losses(self, losses: dict[str, Any], learning_rate: float) -> None:
        """Call after each update. Raises at a NaN, and logs at most every LOG_INTERVAL_STEPS."""
        self.is_new_env = False
        scalars = {f"losses/{k}": x.item() if torch.is_tensor(x) else x for k, x in losses.items()}
        self.require_finite("a loss", all(map(math.isfinite, scalars.values())))
        if self.args.resume and self.logged_step < 0 and not self.signals.number:
            ProgressBar.write(
                f"resumed at step {self.initial_progress.step:,}, learning rate {learning_rate:.3g}"
            )
        if self.step - self.logged_step >= LOG_INTERVAL_STEPS:
            self.logged_step = self.step
            scalars |= {"charts/learning_rate": learning_rate, "charts/SPS": self.speed}
            self.logger.log_scalars(scalars, self.step)

    def require_finite_weights(self) -> None:
        self.require_finite("a weight", all(p.norm().isfinite() for p in self.agent.parameters()))

    def require_finite(self, name: str, is_finite: bool) -> None:
        if not is_finite:
            raise DivergenceError(
                f"{name} became NaN or infinite by step {self.step:,}; the last good checkpoint "
                f"stays in {self.directory}; resume it with a lower --learning-rate"
            )

    def save_checkpoint_if_due(self) -> None:
        """Call after each update. Tracks the best agent, and saves every SAVE_INTERVAL_SECONDS."""
        previous, self.progress = self.progress, self.get_progress()
        returns = self.progress.recent
        if returns and returns != tuple(previous.recent) and fmean(returns) > self.best_return:
            self.unsaved_best = copy.deepcopy(self.get_snapshot())
            if len(returns) == RETURN_WINDOW:  # the mean of fewer episodes is too noisy to keep
                self.best_return = fmean(returns)
        if self.progress.seconds - self.saved_seconds >= SAVE_INTERVAL_SECONDS:
            self.save_checkpoint()
        interval = self.args.eval_every or math.ceil(self.args.total_timesteps / 10)
        if self.args.keep_checkpoints and previous.step // interval < self.step // interval:
            self.save_snapshot()

    def get_snapshot(self) -> dict[str, Any]:
        """The part of a checkpoint that --evaluate and --init-from need."""
        self.require_finite_weights()
        self.interface["has_masks"] |= self.envs.unwrapped.action_mask.size > 0
        snapshot = dict(algorithm=self.args.algorithm, args=self.settings, step=self.step)
        snapshot["parts"] = {name: x.state_dict() for name, x in self.inherited_objects.items()}
        return snapshot | {"agent": self.agent.state_dict(), "interface": self.interface}

    def save_snapshot(self, name: str | None = None) -> None:
        path = self.directory / (name or f"checkpoint_{self.step:09d}.pt")
        checkpoint.save_checkpoint(self.get_snapshot(), path)

    def save_checkpoint(self) -> None:
        content = self.get_snapshot() | vars(self.progress)
        content |= {"best_return": self.best_return, "new_env": self.is_new_env}
        content["parts"] = {name: x.state_dict() for name, x in self.stateful_objects.items()}
        content["initial_groups"] = self.initial_groups
        if self.unsaved_best:
            checkpoint.save_checkpoint(self.unsaved_best, self.directory / "best.pt")
        checkpoint.save_checkpoint(content, self.directory / "checkpoint.pt")
        self.unsaved_best, self.saved_seconds = None, self.progress.seconds

    def save_all(self, keep_replay: bool = True) -> None:
        if not self.is_saved:
            self.save_checkpoint()
            if not keep_replay:
                (self.directory / "replay.bin").unlink(missing_ok=True)
            elif self.replay is not None:
                from .replay_files import save_replay

                save_replay(self.replay, self.step, self.directory / "replay.bin")
            self.is_saved = True

    def save_settings(self, is_finished: bool) -> None:
        commit = None
        with suppress(OSError):  # git may not be installed
            command = ["git", "-C", str(self.script.parent), "rev-parse", "--verify", "-q", "HEAD"]
            commit = subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
        versions = {name: version(name) for name in ("torch", "gymnasium", "numpy", "ale-py")}
        settings = self.settings | {"init_from": self.init_from, "env_digest": self.env_digest}
        settings |= dict(script=self.script.name, versions=versions, git_commit=commit)
        # For the report. Whether the environment has masks is unknown until its first reset.
        settings["has_applied_masks"] = self.interface["has_masks"] if is_finished else None
        checkpoint.save_json(settings | {"finished": is_finished}, self.directory / "args.json")

    def evaluate_if_due(self, poll_workers: Callable[[], None] | None = None) -> None:
        """Pauses the training clock, unless workers keep training and must be polled."""
        args, step, start_time = self.args, self.step, time.perf_counter()
        if not args.eval_every or self.evaluated_step // args.eval_every == step // args.eval_every:
            return

        def should_stop() -> bool:
            if poll_workers:
                poll_workers()
            return self.should_stop()

        self.evaluated_step, self.is_evaluating = step, True
        if args.eval_episodes and not self.should_stop():
            result = self.evaluate(self.agent, args, should_stop=should_stop, max_user_envs=1)
            if result:
                keys = result.keys() & {"success_rate", *args.info_keys}
                scalars = {f"eval/{key}": result[key] for key in keys}
                self.logger.log_scalars(scalars | {"eval/episodic_return": result["mean"]}, step)
                ProgressBar.write(f"step {step:,}: evaluation {result['mean']:.2f}")
                if self.on_evaluation and self.on_evaluation(result | {"step": step}):
                    self.is_stop_requested = True
        self.is_evaluating = False
        if not poll_workers:
            self.start_time += time.perf_counter() - start_time

    def evaluate_and_summarize(self) -> Result:
        """Call after the block. Raises Interrupted if a signal stopped the run."""
        args, progress, evaluation = self.args, self.progress, None
        with suppress(*[OSError] if self.signals.number else []):  # stdout may have been closed
            recent = progress.recent
            print(
                f"{'interrupted' if self.signals.number else 'trained'}: {progress.step:,} steps "
                f"in {progress.seconds:.1f} s"
                + (f", return {fmean(recent):.2f} (last {len(recent)} episodes)" if recent else "")
            )
            try:
                if args.eval_episodes and not self.signals.number:
                    with signals.StopSignals():
                        result = self.evaluate(self.agent, args, self.directory / "video.webm")
                    path = self.directory / "checkpoint.pt"
                    evaluation = save_evaluation(result, args, self.directory, path, progress.step)
            finally:
                self.print_commands()
        if self.signals.number:
            raise Interrupted(self.signals.number)
        self.save_settings(is_finished=True)
        return Result(self.agent.eval(), self.directory, evaluation)

    def print_commands(self) -> None:
        if self.args.env_factory:  # the command line cannot open this run
            return
        script = Path(self.script.name) if self.script.parent == Path.cwd() else self.script
        command = ["python", format_path_argument(script)]
        directory, flags = format_path_argument(self.directory), []
        if self.step >= self.args.total_timesteps:
            flags += ["--total-timesteps", str(2 * self.step)]
        if self.has_reached_target(self.recent_returns):
            flags += ["--target-return", "None"]
        if not sign_settings(self.settings):  # there is no key
            command += format_env_flags(self.args)
        print("watch: ", shlex.join([*command, "--evaluate", directory, "--render"]))
        print("resume:", shlex.join([*command, "--resume", directory, *flags]), flush=True)
