"""A run from another user imports no module and passes on no argument that was not typed."""

import shutil
import sys

import pytest
import torch
from support.faulty_envs import format_flags, get_tiny_settings, train_tiny
from support.helpers import ROOT, parse_flags, read_checkpoint, run_script
from support.toy_settings import ENV_ID_SCRIPTS, FORMAT_1_SCRIPTS, parametrize_scripts

import ppo_atari
import ppo_control
import ppo_retro
from common.errors import UsageError
from common.evaluation import load_agent

MODES = ["evaluate", "resume", "init_from"]
MODULE_SOURCE = "import pathlib; pathlib.Path('imported').touch()"


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def edit_saved_settings(run_directory, **settings):
    """Leaves args.json and the signature as they are."""
    checkpoint = read_checkpoint(run_directory)
    checkpoint["args"] |= settings
    torch.save(checkpoint, run_directory / "checkpoint.pt")


def copy_unsigned_run(script, tmp_path, **settings):
    source = ROOT / "tests/fixtures/format1" / script.__name__
    run_directory = shutil.copytree(source, tmp_path / "download")
    edit_saved_settings(run_directory, **settings)
    return run_directory


@parametrize_scripts(FORMAT_1_SCRIPTS)
@pytest.mark.parametrize("mode", MODES)
def test_saved_env_id_imports_no_module(script, mode, tmp_path):
    run_directory = copy_unsigned_run(script, tmp_path, env_id="download.payload:CartPole-v1")
    (run_directory / "payload.py").write_text(MODULE_SOURCE)
    with pytest.raises(UsageError, match="add: --env-id download.payload:CartPole-v1"):
        script.train(script.Args(**{mode: run_directory}))
    assert not (tmp_path / "imported").exists() and "download.payload" not in sys.modules


@parametrize_scripts(FORMAT_1_SCRIPTS)
@pytest.mark.parametrize("mode", MODES)
def test_saved_env_kwargs_must_be_retyped(script, mode, tmp_path):
    run_directory = copy_unsigned_run(script, tmp_path, env_kwargs='{"game_args": "+logfile x"}')
    with pytest.raises(UsageError, match=r"--env-kwargs '.*\+logfile x"):
        script.train(script.Args(**{mode: run_directory}))


@pytest.mark.parametrize("env_id", ["scenario.cfg", "download/levels.csv", "../Pong-v5", "a.b:C"])
def test_saved_path_must_be_retyped(env_id, tmp_path):
    run_directory = copy_unsigned_run(ppo_atari, tmp_path, env_id=env_id)
    with pytest.raises(UsageError, match="not signed"):
        load_agent(ppo_atari.Args(evaluate=run_directory), ppo_atari.Agent)


@pytest.mark.parametrize("test_levels", ["download/levels.csv", "payload:A-v0", "factory(a:B-v0)"])
def test_saved_test_levels_must_be_retyped(test_levels, tmp_path):
    run_directory = copy_unsigned_run(ppo_retro, tmp_path, test_levels=test_levels)
    with pytest.raises(UsageError, match="--test-levels"):
        parse_flags(ppo_retro, f"--evaluate {run_directory}")


def test_typed_env_id_does_not_admit_the_saved_kwargs(tmp_path):
    run_directory = copy_unsigned_run(ppo_control, tmp_path)
    with pytest.raises(UsageError, match="--env-kwargs"):
        parse_flags(ppo_control, f"--evaluate {run_directory} --env-id Pendulum-v1")


def test_another_console_game_does_not_admit_the_saved_kwargs(tmp_path):
    run_directory = copy_unsigned_run(ppo_retro, tmp_path, env_kwargs='{"scenario": "x.json"}')
    with pytest.raises(UsageError, match="not signed"):
        parse_flags(ppo_retro, f"--init-from {run_directory} --env-id Other-Genesis")


def test_editing_a_signed_run_invalidates_its_signature(tmp_path):
    train_tiny(ppo_control, tmp_path / "run")
    edit_saved_settings(tmp_path / "run", env_id="payload:CartPole-v1")
    with pytest.raises(UsageError, match="not signed"):
        parse_flags(ppo_control, "--evaluate run")


@pytest.mark.slow
@parametrize_scripts([script for script in ENV_ID_SCRIPTS if script.__name__ != "a3c_shared"])
def test_only_the_owner_opens_a_run_without_flags(script, tmp_path, monkeypatch):
    expected = train_tiny(script, tmp_path / "run").evaluation["returns"]
    (tmp_path / "run").rename("moved")
    flags = "--evaluate moved --eval-episodes 2 --device cpu"
    flags += " --precision float32" * hasattr(script.Args, "precision")
    assert run_script(script, flags).evaluation["returns"] == expected

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "other_user"))
    with pytest.raises(UsageError, match="not signed") as raised:
        run_script(script, flags)
    flags += str(raised.value).partition("add:")[2]
    assert run_script(script, flags).evaluation["returns"] == expected


@pytest.mark.slow
def test_foreign_run_on_a_built_in_id_needs_no_flag(tmp_path, monkeypatch):
    run_script(ppo_control, format_flags(get_tiny_settings(ppo_control, run_dir="run")))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "other_user"))
    for flags in ("--evaluate run", "--init-from run", "--resume run --total-timesteps 256"):
        assert run_script(ppo_control, flags).evaluation["env_id"] == "Acrobot-v1"
    load_agent(ppo_atari.Args(evaluate=ROOT / "examples/pong"), ppo_atari.Agent)
