"""Every run can be resumed to its end, with the command that it printed."""

import errno
import json
import os
import shlex
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from support.faulty_envs import (
    MatchCue,
    format_flags,
    get_env_settings,
    get_space_kwargs,
    get_tiny_settings,
    train_tiny,
)
from support.helpers import (
    have_equal_tensors,
    parse_flags,
    read_checkpoint,
    read_files,
    read_settings,
    run_script,
)
from support.toy_settings import parametrize_scripts

import a3c_shared
import curious_gan
import ddpg_continuous
import dqn_rainbow
import ppo_control
import sac_continuous
from common.errors import UsageError
from common.run import Run

REPLAY_SCRIPTS = [ddpg_continuous, dqn_rainbow, sac_continuous]


def train_until_sigterm(script, args, step_count):
    """Returns the saved step. The signal arrives after `step_count` steps of each env."""

    class SignallingEnv(MatchCue):
        total_step_count = 0

        def step(self, action):
            self.total_step_count += 1
            if self.total_step_count == step_count:
                signal.raise_signal(signal.SIGTERM)
            return super().step(action)

    with pytest.raises(KeyboardInterrupt):
        script.train(args, lambda: SignallingEnv(**get_space_kwargs(script)))
    return read_checkpoint(Path(args.resume or args.run_dir))["step"]


def resume_run(script, run_directory, **settings):
    args = script.Args(resume=run_directory, device="cpu", num_threads=1, **settings)
    return script.train(args, lambda: MatchCue(**get_space_kwargs(script)))


@pytest.mark.slow
@parametrize_scripts(REPLAY_SCRIPTS)
def test_resume_names_the_steps_of_the_checkpoint_and_of_an_older_replay(script, tmp_path, capsys):
    run_directory = tmp_path / "run"
    args = script.Args(**get_tiny_settings(script, run_dir=run_directory, total_timesteps=200))
    replay_step = train_until_sigterm(script, args, 30)
    with (run_directory / "replay.bin").open("rb") as file:
        assert json.loads(file.readline())["step"] == replay_step
    shutil.copy(run_directory / "replay.bin", tmp_path)
    step = train_until_sigterm(script, script.Args(resume=run_directory, num_threads=1), 30)
    shutil.copy(tmp_path / "replay.bin", run_directory)  # SIGKILL would have left this one
    capsys.readouterr()

    resume_run(script, run_directory)

    expected = f"checkpoint of step {step} continues with the replay buffer of step {replay_step}"
    assert step > replay_step and expected in capsys.readouterr().out


@parametrize_scripts(REPLAY_SCRIPTS)
@pytest.mark.parametrize("step_count", [10, 60, 79])
def test_run_killed_without_a_replay_resumes_to_its_end(script, step_count, tmp_path):
    """The kill comes during the warm-up, within --learning-starts of the end, or at the end."""
    settings = get_tiny_settings(script, run_dir=tmp_path, total_timesteps=160, learning_starts=100)
    train_until_sigterm(script, script.Args(**settings), step_count)
    (tmp_path / "replay.bin").unlink()
    before = read_checkpoint(tmp_path)["agent"]

    result = resume_run(script, tmp_path)

    assert result.evaluation["step"] == 160
    assert step_count == 79 or not have_equal_tensors(before, result.agent.state_dict())


@pytest.mark.slow
@parametrize_scripts(REPLAY_SCRIPTS)
def test_finished_run_can_be_extended_by_less_than_learning_starts(script, tmp_path):
    settings = get_tiny_settings(script, run_dir=tmp_path, learning_starts=100)
    first = script.train(script.Args(**settings), lambda: MatchCue(**get_space_kwargs(script)))
    second = resume_run(script, tmp_path, total_timesteps=128 + 80)
    assert second.evaluation["step"] == 128 + 80
    assert not have_equal_tensors(first.agent.state_dict(), second.agent.state_dict())


def test_run_killed_in_its_final_evaluation_can_be_resumed(tmp_path):
    def raise_in_evaluation(**_):
        if (tmp_path / "checkpoint.pt").exists():
            raise RuntimeError("simulator failure")
        return MatchCue()

    args = ppo_control.Args(**get_tiny_settings(ppo_control, run_dir=tmp_path))
    with pytest.raises(RuntimeError, match="simulator failure"):
        ppo_control.train(args, raise_in_evaluation)
    assert resume_run(ppo_control, tmp_path).evaluation["step"] == 128


@pytest.mark.slow
@pytest.mark.parametrize("name", ["-dash", "--dashes", "None", "two words", "it's $HOME & ~"])
def test_printed_commands_open_the_same_run(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train_tiny(ppo_control, f"./{name}")
    *_, watch_line, resume_line = capsys.readouterr().out.splitlines()
    (_, _, script_path, *watch_words), resume_words = map(shlex.split, (watch_line, resume_line))
    assert script_path == ppo_control.__file__

    watch_words.remove("--render")
    assert run_script(ppo_control, shlex.join(watch_words)).evaluation["step"] == 128
    assert run_script(ppo_control, shlex.join(resume_words[3:])).evaluation["step"] == 256
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("name", ["x" * 276, "實驗" * 60], ids=["ascii", "multibyte"])
def test_long_env_id_fits_in_the_run_directory_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    args = ppo_control.Args(**get_tiny_settings(ppo_control, env_id=name, exp_name=name))
    assert ppo_control.train(args, MatchCue).run_directory.is_dir()


@pytest.mark.slow
@parametrize_scripts()
def test_one_command_line_serves_the_first_start_and_every_restart(script, tmp_path):
    settings = get_tiny_settings(script, run_dir=tmp_path / "run", total_timesteps=160)
    settings |= dict(synchronous=True) if script is a3c_shared else {}
    settings.pop("num_workers", None)
    flags = f"{format_flags(settings)} --resume-if-exists"
    first_step, second_step = (
        train_until_sigterm(script, parse_flags(script, flags), 25) for _ in range(2)
    )
    assert 0 < first_step < second_step < 160
    factory = partial(MatchCue, **get_space_kwargs(script))
    finished, repeated = (script.train(parse_flags(script, flags), factory) for _ in range(2))
    assert finished.evaluation["step"] >= 160 and repeated.evaluation == finished.evaluation
    assert have_equal_tensors(finished.agent.state_dict(), repeated.agent.state_dict())
    assert read_settings(tmp_path / "run")["finished"]
    with pytest.raises(UsageError, match="holds results.*--resume-if-exists"):
        script.train(script.Args(**settings), factory)


@pytest.mark.slow
def test_restart_ignores_init_from_and_keeps_a_reached_target(tmp_path):
    train_tiny(ppo_control, tmp_path / "source", hidden_size=8)
    settings = dict(init_from=tmp_path / "source", run_dir=tmp_path / "run", resume_if_exists=True)
    args = ppo_control.Args(**settings, target_return=-1, total_timesteps=10**6)
    first = ppo_control.train(args)
    shutil.rmtree(tmp_path / "source")
    assert ppo_control.train(args).evaluation == first.evaluation
    assert read_settings(tmp_path / "run")["init_from"] == str(tmp_path / "source")


def test_restart_after_a_kill_during_the_first_save_starts_the_run(tmp_path):
    for name in (".lock", "checkpoint.partial"):
        (tmp_path / name).touch()
    assert train_tiny(ppo_control, tmp_path, resume_if_exists=True).evaluation["step"] == 128


@pytest.mark.parametrize("change", [dict(seed=7), dict(gamma=0.5)])
def test_restart_with_other_settings_is_refused(change, tmp_path):
    train_tiny(ppo_control, tmp_path)
    with pytest.raises(UsageError, match="in that run"):
        train_tiny(ppo_control, tmp_path, resume_if_exists=True, **change)


def test_resume_if_exists_needs_a_run_directory():
    with pytest.raises(UsageError, match="--resume-if-exists needs --run-dir"):
        parse_flags(ppo_control, "--resume-if-exists")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "settings", "names"),
    [
        (curious_gan, {}, ["model"]),
        (curious_gan, dict(curiosity="rnd"), ["model", "distillation"]),
        *((script, {}, ["reward_scaler"]) for script in (ppo_control, *REPLAY_SCRIPTS)),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
@pytest.mark.parametrize("file_name", ["checkpoint.pt", "checkpoint_000000128.pt"])
def test_kill_after_init_from_keeps_what_was_loaded(
    script, settings, names, file_name, tmp_path, monkeypatch
):
    """SIGKILL before the first periodic save leaves the checkpoint of step 0."""
    train_tiny(script, tmp_path / "source", **settings, keep_checkpoints=True, eval_every=128)
    source, states = read_checkpoint(tmp_path / "source"), []

    def record_state_and_fail(run):
        states.append({name: x.state_dict() for name, x in run.stateful_objects.items()})
        states[-1]["agent"] = run.agent.state_dict()
        raise SystemError  # not from the environment, so nothing is saved

    monkeypatch.setattr(Run, "should_continue", record_state_and_fail)
    for flags in (
        f"--init-from {tmp_path}/source/{file_name} --run-dir {tmp_path}/run",
        f"--resume {tmp_path}/run",
    ):
        with pytest.raises(SystemError):
            run_script(script, flags)
    for state in states:
        for name in names:
            torch.testing.assert_close(state[name], source["parts"][name], rtol=0, atol=0)
        assert have_equal_tensors(state["agent"], source["agent"])
    assert read_checkpoint(tmp_path / "run")["step"] == 0


@pytest.mark.parametrize(
    "content",
    [b"\xff\xfe\x00", b"step,seconds\n1,2\n", b"step,seconds,return,length\n1,2,x,4\n"],
    ids=["binary", "columns", "text"],
)
def test_damaged_episodes_leave_a_finished_run_unchanged(content, tmp_path):
    train_tiny(ppo_control, tmp_path)
    (tmp_path / "episodes.csv").write_bytes(content)
    files = read_files(tmp_path)
    with pytest.raises(UsageError, match="cannot read .*episodes.csv"):
        run_script(ppo_control, f"--resume {tmp_path} --total-timesteps 256")
    assert read_files(tmp_path) == files


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EIO], ids=errno.errorcode.get)
@pytest.mark.parametrize("name", ["checkpoint", "episodes"])
def test_failed_write_names_its_cause_and_changes_nothing(name, code, tmp_path, monkeypatch):
    train_tiny(ppo_control, tmp_path)
    files = read_files(tmp_path)

    def fail_to_flush(_):
        if (tmp_path / f"{name}.partial").exists():
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fail_to_flush)
    with pytest.raises(UsageError, match=f"cannot write .*{name}.*{os.strerror(code)}"):
        run_script(ppo_control, f"--resume {tmp_path} --total-timesteps 256")
    assert read_files(tmp_path) == files


def test_read_only_run_directory_is_refused_with_the_cause(tmp_path, monkeypatch):
    """The error is injected, since file permissions do not apply to root."""
    train_tiny(ppo_control, tmp_path)
    files, open_file = read_files(tmp_path), os.open

    def refuse_lock_file(path, *inputs, **keywords):
        if str(path).endswith(".lock"):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return open_file(path, *inputs, **keywords)

    monkeypatch.setattr(os, "open", refuse_lock_file)
    with pytest.raises(UsageError, match="cannot write .*Read-only file system"):
        run_script(ppo_control, f"--resume {tmp_path} --total-timesteps 256")
    assert read_files(tmp_path) == files


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, b"", b"k" * 31], ids=["no-home", "empty", "short"])
def test_run_without_a_usable_key_prints_commands_that_work(key, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    if key is None:
        (tmp_path / "data").touch()  # no directory can be created below a file
    else:
        (tmp_path / "data/plainrl").mkdir(parents=True)
        (tmp_path / "data/plainrl/secret_key").write_bytes(key)
    settings = get_tiny_settings(ppo_control, run_dir=tmp_path / "run", resume_if_exists=True)
    settings |= get_env_settings(ppo_control) | dict(env_wrappers=("gymnasium:Wrapper",))
    ppo_control.train(ppo_control.Args(**settings))
    assert read_checkpoint(tmp_path / "run")["signature"] is None
    watch_words, resume_words = map(shlex.split, capsys.readouterr().out.splitlines()[-2:])

    assert run_script(ppo_control, shlex.join(watch_words[3:-1])).evaluation["step"] == 128
    assert run_script(ppo_control, shlex.join(resume_words[3:])).evaluation["step"] == 256
    assert ppo_control.train(ppo_control.Args(**settings)).evaluation["step"] == 256
    with pytest.raises(UsageError, match="not signed"):
        parse_flags(ppo_control, f"--evaluate {tmp_path}/run")
