import json
from dataclasses import replace

import gymnasium as gym
import pytest
import tyro
from support.helpers import read_checkpoint

from common.errors import UsageError
from examples import tune

optuna = pytest.importorskip("optuna")


@pytest.fixture
def options(tmp_path, monkeypatch):
    """Makes each run a few small updates."""
    create_args = tune.create_args
    small = dict(num_envs=1, num_minibatches=1, update_epochs=1, eval_episodes=1)
    monkeypatch.setattr(tune, "create_args", lambda *a, **k: create_args(*a, **k, **small))
    return tune.Options(total_timesteps=256, trials=2, check_seeds=1, out=tmp_path)


@pytest.mark.slow
def test_study_survives_a_restart_and_is_checked_on_new_seeds(options, tmp_path):
    first_result = tune.main(options)
    study = optuna.load_study(study_name=None, storage=f"sqlite:///{tmp_path}/study.db")
    study.ask()  # the state that a killed process leaves
    result = tune.main(replace(options, trials=3))
    states = [trial.state.name for trial in study.trials]
    assert states == ["COMPLETE", "COMPLETE", "FAIL", "COMPLETE"]
    assert len({trial.params["learning_rate"] for trial in study.trials if trial.params}) == 3
    assert result == json.loads((tmp_path / "result.json").read_text())
    assert result["default_returns"] == first_result["default_returns"]

    checks = [read_checkpoint(path)["args"] for path in tmp_path.glob("checks/*")]
    assert {args["seed"] for args in checks} == {tune.FIRST_CHECK_SEED}
    assert any(result["parameters"].items() <= args.items() for args in checks)
    assert tune.main(replace(options, trials=3)) == result
    assert len(list(tmp_path.glob("checks/*"))) == len(checks)
    with pytest.raises(UsageError, match="another --out"):
        tune.main(replace(options, env_id="Acrobot-v1"))


@pytest.mark.slow
def test_the_study_is_stored_in_any_output_directory(options, tmp_path):
    options = replace(options, total_timesteps=1, trials=1, out=tmp_path / "a?b %20")
    options.out.mkdir()
    tune.run_study(options)
    with pytest.raises(UsageError, match="cannot write to --out"):  # it is a file
        tune.main(replace(options, out=options.out / "study.db"))


@pytest.mark.slow
def test_pruning_stops_training_at_the_first_evaluation(options, tmp_path):
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(lower=1e9))
    study.enqueue_trial({"num_steps": 64})
    study.optimize(lambda trial: tune.run_trial(trial, options), n_trials=1)
    assert study.trials[0].state.name == "PRUNED"
    assert read_checkpoint(tmp_path / "trials/0000")["step"] == 64


def truncate_episodes(env):
    return gym.wrappers.TimeLimit(env, 5)


@pytest.mark.slow
def test_env_kwargs_and_wrappers_reach_every_run_and_identify_the_study(options, tmp_path):
    flags = ["--env-id", "examples.corridor:Corridor", "--env-kwargs", '{"length": 30}']
    flags += ["--env-wrappers", f"{__file__}:truncate_episodes", "--trials", "1"]
    options = tyro.cli(tune.Options, args=flags, default=options)
    result = tune.main(options)
    assert result["tuned_returns"] == result["default_returns"] == [result["best_trial_return"]]
    assert result["best_trial_return"] == -5
    assert read_checkpoint(tmp_path / "trials/0000")["interface"]["observation_space"]["n"] == 30
    assert tune.main(replace(options, env_kwargs='{ "length":30 }')) == result
    for change in ({"env_kwargs": '{"length": 31}'}, {"env_wrappers": ()}):
        with pytest.raises(UsageError, match="another --out"):
            tune.main(replace(options, **change))


@pytest.mark.parametrize(
    "change", [{"env_kwargs": "[1"}, {"env_kwargs": '{"typo": 1}'}, {"env_wrappers": ("typo",)}]
)
def test_an_invalid_environment_fails_before_the_study_is_created(options, change, tmp_path):
    with pytest.raises(UsageError, match="--env-"):
        tune.main(replace(options, **change))
    assert not (tmp_path / "study.db").exists()
