"""Tunes PPO's hyper-parameters with Optuna, through train(args). Requires the `tune` extra.

    python examples/tune.py --env-id CartPole-v1 --total-timesteps 20000 --trials 20

Each trial reports its periodic evaluations, and is pruned if it falls below the median. The study
is stored in --out, so repeating the command continues it. The best trial's score is biased upwards
by the selection, so its parameters are finally trained on new seeds, beside the defaults.
"""

import json
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import tyro
from filelock import FileLock, Timeout

from common import UsageError, prepare_run, require
from common.errors import exit_on_error, import_extra
from ppo_control import Args, train

EVALUATIONS_PER_TRIAL = 5
FIRST_CHECK_SEED = 1_000_000  # a trial's seed is its number, so these seeds are new


@dataclass
class Options:
    env_id: str = "CartPole-v1"  # a Gymnasium id, module:Name or file.py:Name
    env_kwargs: str = "{}"  # a JSON object for the env's constructor
    env_wrappers: tuple[str, ...] = ()  # each as module:Name or file.py:Name; applied in order
    total_timesteps: int = 20_000  # per trial
    trials: int = 20  # in total, including those of earlier invocations
    check_seeds: int = 5  # new seeds for the final check
    out: Path = Path("runs/tune")  # output directory for study.db, result.json and the runs


def suggest_parameters(trial: Any) -> dict[str, Any]:
    """The search space. Each name is a field of Args."""
    return dict(
        learning_rate=trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True),
        ent_coef=trial.suggest_float("ent_coef", 1e-5, 3e-2, log=True),
        gae_lambda=trial.suggest_float("gae_lambda", 0.8, 1.0),
        clip_coef=trial.suggest_float("clip_coef", 0.1, 0.4),
        num_steps=trial.suggest_categorical("num_steps", [32, 64, 128]),
    )


def create_args(options: Options, **settings: Any) -> Args:
    names = "env_id", "env_kwargs", "env_wrappers", "total_timesteps"
    return Args(**{name: getattr(options, name) for name in names}, **settings)


def format_task(options: Options) -> str:
    """The flags that all trials of a study must share."""
    task = f"--env-id {options.env_id} --total-timesteps {options.total_timesteps}"
    if kwargs := json.loads(options.env_kwargs):
        task += f" --env-kwargs {shlex.quote(json.dumps(kwargs, sort_keys=True))}"
    if options.env_wrappers:
        task += f" --env-wrappers {shlex.join(options.env_wrappers)}"
    return task


def run_trial(trial: Any, options: Options) -> float:
    interval = max(1, options.total_timesteps // EVALUATIONS_PER_TRIAL)
    is_pruned = False

    def report_evaluation(evaluation: dict[str, Any]) -> bool:
        nonlocal is_pruned
        # The exact step depends on num_steps, and the pruner compares trials at equal steps.
        trial.report(evaluation["mean"], evaluation["step"] // interval)
        is_pruned = evaluation["step"] < options.total_timesteps and trial.should_prune()
        return is_pruned

    run_directory = str(options.out / "trials" / f"{trial.number:04d}")
    settings = dict(seed=trial.number, eval_every=interval, run_dir=run_directory)
    args = create_args(options, **settings, **suggest_parameters(trial))
    evaluation = train(args, on_evaluation=report_evaluation).evaluation
    if is_pruned:
        raise import_extra("optuna").TrialPruned
    assert evaluation is not None
    return evaluation["mean"]


def run_study(options: Options) -> Any:
    """Runs the trials that the stored study lacks, and returns the study."""
    optuna = import_extra("optuna")
    states, url_class = optuna.trial.TrialState, import_extra("sqlalchemy").URL
    study = optuna.create_study(
        storage=str(url_class.create("sqlite", database=str(options.out / "study.db"))),
        study_name="ppo_control",
        direction="maximize",
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=2),
        load_if_exists=True,
    )
    task = format_task(options)
    saved_task = study.user_attrs.get("task", task)
    require(task == saved_task, f"the study in {options.out} has {saved_task}; use another --out")
    study.set_user_attr("task", task)
    for trial in study.get_trials(states=[states.RUNNING]):  # its process was killed
        study.tell(trial.number, state=states.FAIL)
    # With a constant seed, a restarted study would repeat its first random trials.
    study.sampler = optuna.samplers.TPESampler(seed=len(study.trials), n_startup_trials=5)
    finished_count = len(study.get_trials(states=[states.COMPLETE, states.PRUNED]))
    study.optimize(
        lambda trial: run_trial(trial, options),
        n_trials=max(0, options.trials - finished_count),
        catch=[UsageError],  # a NaN loss fails only that trial
    )
    require(study.get_trials(states=[states.COMPLETE]), "no trial completed; see the errors above")
    return study


def check_parameters(study: Any, parameters: dict[str, Any], options: Options) -> list[float]:
    """Returns the evaluation on each new seed. Results are stored in the study, for a restart."""
    returns = []
    (options.out / "checks").mkdir(exist_ok=True)
    for seed in range(FIRST_CHECK_SEED, FIRST_CHECK_SEED + options.check_seeds):
        key = json.dumps(parameters | {"seed": seed}, sort_keys=True)
        if key not in study.user_attrs:
            run_directory = tempfile.mkdtemp(prefix=f"{seed}_", dir=options.out / "checks")
            result = train(create_args(options, seed=seed, run_dir=run_directory, **parameters))
            assert result.evaluation is not None
            study.set_user_attr(key, result.evaluation["mean"])
        returns.append(study.user_attrs[key])
    return returns


def main(options: Options) -> dict[str, Any]:
    require(min(options.trials, options.check_seeds) > 0, "--trials and --check-seeds must be > 0")
    with prepare_run(create_args(options)):
        pass  # an invalid environment fails here, not in every trial
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        lock = FileLock(options.out / ".lock", timeout=0).acquire()
    except Timeout:
        raise UsageError(f"another process is tuning in {options.out}") from None
    except OSError as error:
        raise UsageError(f"cannot write to --out {options.out}: {error}") from None
    with lock:
        study = run_study(options)
        result = {
            "parameters": study.best_params,
            "best_trial_return": study.best_value,
            "tuned_returns": check_parameters(study, study.best_params, options),
            "default_returns": check_parameters(study, {}, options),
        }
        (options.out / "result.json").write_text(json.dumps(result, indent=2))
    flags = [f"--{name.replace('_', '-')} {value:g}" for name, value in study.best_params.items()]
    print(f"best trial: {study.best_value:.1f} with {' '.join(flags)}")
    print(
        f"on {options.check_seeds} new seeds: {fmean(result['tuned_returns']):.1f} tuned, "
        f"{fmean(result['default_returns']):.1f} with the defaults"
    )
    return result


if __name__ == "__main__":
    with exit_on_error():
        main(tyro.cli(Options, description=__doc__))
