"""Every run can be resumed to its end, with the command that it printed."""

import json
import shlex
import shutil
import signal

import pytest
from support.faulty_envs import MatchCue, get_space_kwargs, get_tiny_settings, train_tiny
from support.helpers import have_equal_tensors, read_checkpoint, run_script
from support.toy_settings import parametrize_scripts

import ddpg_continuous
import dqn_rainbow
import ppo_control
import sac_continuous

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
    return read_checkpoint(args.resume or args.run_dir)["step"]


def resume_run(script, run_directory, **settings):
    args = script.Args(resume=run_directory, device="cpu", num_threads=1, **settings)
    return script.train(args, lambda: MatchCue(**get_space_kwargs(script)))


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
