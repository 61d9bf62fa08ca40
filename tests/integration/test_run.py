import shlex
import shutil

import gymnasium as gym
import pytest
import torch
from support.faulty_envs import MatchCue, get_tiny_settings, train_tiny
from support.helpers import (
    build_agent,
    get_toy_flags,
    have_equal_tensors,
    launch_script,
    read_checkpoint,
    read_episodes,
    read_evaluation,
    run_script,
    wait_until,
)
from support.toy_settings import SINGLE_PROCESS_SCRIPTS, parametrize_scripts
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import a3c_shared
import ppo_atari
import ppo_control
from common.envs.vector import Episode
from common.errors import DivergenceError, UsageError
from common.learners import LearnerPool
from common.optim import Muon
from common.run import Run

SMALL_FLAGS = "--num-envs 4 --num-steps 8 --num-minibatches 2 --update-epochs 1 --eval-episodes 0"


def test_simultaneous_episodes_each_get_a_row(tmp_path):
    env = get_toy_flags("Ranked", lengths=[8] * 4, returns=[1, 2, 3, 4])
    run_script(ppo_control, f"{env} {SMALL_FLAGS} --total-timesteps 32 --run-dir {tmp_path}")
    rows = read_episodes(tmp_path)
    assert list(rows[0]) == ["step", "seconds", "return", "length"]
    assert sorted(float(row["return"]) for row in rows) == [1, 2, 3, 4]
    assert {(row["step"], row["length"]) for row in rows} == {("32", "8")}


def test_many_simultaneous_episodes_get_a_row_each_and_one_event(tmp_path):
    args, envs, agent = build_agent(ppo_control, f"--info-keys energy --run-dir {tmp_path}")
    episodes = [Episode(index, index, 1) for index in range(19)]
    with Run(args, envs, agent) as run:
        run.record_steps(20, [*episodes, Episode(19, 19, 1, {"success_rate": 1, "energy": 3})])
    rows = read_episodes(tmp_path)
    assert [float(row["return"]) for row in rows] == list(range(20))
    assert [float(row["success_rate"]) for row in rows] == [0] * 19 + [1]
    events = EventAccumulator(str(tmp_path)).Reload()
    for name, mean in {"episodic_return": 9.5, "success_rate": 0.05, "energy": 3}.items():
        assert [event.value for event in events.Scalars(f"charts/{name}")] == pytest.approx([mean])


def test_crossed_intervals_cover_the_whole_loop_iteration(tmp_path):
    args, envs, agent = build_agent(ppo_control, f"--total-timesteps 36 --run-dir {tmp_path}")
    intervals = []
    with Run(args, envs, agent) as run:
        while run.should_continue():
            for _ in range(3):
                run.record_steps(4, [])
            run.should_continue()  # an extra call within the iteration has no effect
            intervals.append(list(run.get_crossed_intervals(5)))
    assert intervals == [[0, 1], [2, 3], [4, 5, 6]]


def test_learner_pool_refuses_a_wrapper_that_its_workers_would_lack(tmp_path):
    args, envs, agent = build_agent(ppo_control, f"--run-dir {tmp_path}")
    with (
        Run(args, gym.vector.VectorWrapper(envs), agent) as run,
        pytest.raises(UsageError, match="run_worker"),
    ):
        LearnerPool(run, 1, print)


def test_target_return_needs_twenty_episodes(tmp_path):
    run_script(
        ppo_control,
        f"{get_toy_flags('Counter', length=8)} {SMALL_FLAGS} --target-return 8"
        f" --run-dir {tmp_path}",
    )
    assert len(read_episodes(tmp_path)) == 20
    with pytest.raises(UsageError, match="--target-return"):
        run_script(ppo_control, f"--resume {tmp_path}")


def test_target_return_is_tested_after_all_episodes_of_a_step(tmp_path):
    args, envs, agent = build_agent(ppo_control, f"--target-return 1 --run-dir {tmp_path}")
    with Run(args, envs, agent) as run:
        run.record_steps(21, [Episode(score, score, 1) for score in [1] * 20 + [0]])
        assert run.should_continue()
        run.record_steps(1, [Episode(2, 2, 1)])
        assert not run.should_continue()


def test_best_checkpoint_has_the_highest_mean_of_twenty_episodes(tmp_path):
    args, envs, agent = build_agent(ppo_control, f"--eval-episodes 0 --run-dir {tmp_path}")
    with Run(args, envs, agent) as run:
        for marker, scores in enumerate([[100], [1] * 20, [5] * 20, [2] * 20]):
            agent.critic[-1].bias.data.fill_(marker)
            run.record_steps(1, [Episode(0, score, 1) for score in scores])
            run.save_checkpoint_if_due()
    assert read_checkpoint(tmp_path, "best.pt")["agent"]["critic.4.bias"] == 2


@pytest.mark.slow
def test_resuming_continues_the_schedule_and_the_optimiser(tmp_path, capsys):
    flags = f"{get_toy_flags('Cue', pixels=True)} {SMALL_FLAGS}"
    flags += " --learning-rate 2.5e-4 --total-timesteps 64"
    run_script(ppo_atari, f"{flags} --run-dir {tmp_path}")
    saved = read_checkpoint(tmp_path)["parts"]["optimizer"]["state"]
    args, envs, agent = build_agent(ppo_atari, f"--resume {tmp_path} --total-timesteps 128")
    optimizer = Muon(agent.parameters(), agent.encoder.parameters(), 1.0, 1e-5)
    with Run(args, envs, agent, optimizer=optimizer):
        restored = optimizer.state_dict()["state"]
        assert saved and all(have_equal_tensors(saved[index], restored[index]) for index in saved)
    run_script(ppo_atari, f"--resume {tmp_path}")
    assert "learning rate 0.000125" in capsys.readouterr().out
    with pytest.raises(UsageError, match="--total-timesteps"):
        run_script(ppo_atari, f"--resume {tmp_path}")


def test_steps_after_the_checkpoint_are_not_logged_twice(tmp_path):
    run_script(
        ppo_control,
        f"{get_toy_flags('Counter', length=8)} {SMALL_FLAGS} --total-timesteps 64"
        f" --run-dir {tmp_path}",
    )
    shutil.copy(tmp_path / "checkpoint.pt", tmp_path / "old")
    run_script(ppo_control, f"--resume {tmp_path} --total-timesteps 128")
    shutil.move(tmp_path / "old", tmp_path / "checkpoint.pt")  # as if killed before saving
    with open(tmp_path / "episodes.csv", "a") as file:
        file.write("13")
    run_script(ppo_control, f"--resume {tmp_path} --total-timesteps 160")
    expected = sorted([32, 64, 96, 128, 160] * 4)
    assert [int(row["step"]) for row in read_episodes(tmp_path)] == expected
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("charts/episodic_return")
    assert [event.step for event in events] == expected


@pytest.mark.slow
def test_resume_is_refused_while_running_and_works_after_sigkill(tmp_path):
    process = launch_script(
        ppo_control,
        f"{get_toy_flags('Cue')} {SMALL_FLAGS} --total-timesteps 99999999 --run-dir {tmp_path}",
    )
    try:
        wait_until(lambda: read_episodes(tmp_path))
        with pytest.raises(UsageError, match="another process"):
            run_script(ppo_control, f"--resume {tmp_path}")
    finally:
        process.kill()
        process.communicate()
    run_script(ppo_control, f"--resume {tmp_path} --total-timesteps 64")
    assert len(read_episodes(tmp_path)) == 32


@pytest.mark.parametrize("fault", ["observation", "reward", "loss"])
def test_nan_stops_the_run_and_keeps_a_finite_checkpoint(fault, tmp_path, monkeypatch):
    monkeypatch.setattr("common.run.SAVE_INTERVAL_SECONDS", 0)
    flags = f"{get_toy_flags('Counter', fault=fault, at=20)} {SMALL_FLAGS} --no-normalize-reward"
    with pytest.raises(UsageError, match=fault):
        run_script(ppo_control, f"{flags} --run-dir {tmp_path}")
    saved = read_checkpoint(tmp_path)
    assert saved["step"] == 64
    assert all(torch.isfinite(weight).all() for weight in saved["agent"].values())


@pytest.mark.slow
def test_snapshots_and_evaluations_are_periodic_and_init_from_loads_a_snapshot(tmp_path):
    flags = "--total-timesteps 128 --eval-every 64 --eval-episodes 1 --keep-checkpoints"
    run_script(ppo_control, f"{get_toy_flags('Cue')} {SMALL_FLAGS} {flags} --run-dir {tmp_path}")
    names = sorted(path.name for path in tmp_path.glob("checkpoint_*"))
    assert names == [f"checkpoint_{step:09}.pt" for step in (0, 64, 128)]
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("eval/episodic_return")
    assert [event.step for event in events] == [64, 128]
    run_script(ppo_control, f"--init-from {tmp_path / names[1]} --run-dir {tmp_path}/new")
    assert have_equal_tensors(
        read_checkpoint(tmp_path / "new", names[0])["agent"],
        read_checkpoint(tmp_path, names[1])["agent"],
    )


def test_special_characters_in_names_are_escaped(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_script(
        ppo_control, f"{get_toy_flags('Cue')} {SMALL_FLAGS} --total-timesteps 1 --exp-name '../a b'"
    )
    (directory,) = (tmp_path / "runs").iterdir()
    assert directory.name.startswith("support.toy_envs-Cue-v0__..-a-b__1__")
    run_script(
        ppo_control,
        f"{get_toy_flags('Cue')} {SMALL_FLAGS} --total-timesteps 1 --run-dir 'my $run; x'",
    )
    assert "my $run; x" in shlex.split(capsys.readouterr().out.splitlines()[-1])


@parametrize_scripts(SINGLE_PROCESS_SCRIPTS)
def test_printed_line_and_eval_json_name_the_scored_policy(script, tmp_path, capsys):
    has_flag = hasattr(script.Args, "greedy")  # without it, the policy is deterministic
    for is_greedy in (False, True) if has_flag else (True,):
        directory, settings = tmp_path / str(is_greedy), {"greedy": is_greedy} if has_flag else {}
        train_tiny(script, directory, total_timesteps=48, **settings)
        assert read_evaluation(directory)["greedy"] == is_greedy
        assert f"with {'greedy' if is_greedy else 'sampled'} actions" in capsys.readouterr().out


@pytest.mark.slow
def test_evaluate_names_its_own_policy_and_not_the_saved_one(tmp_path, capsys):
    train_tiny(ppo_control, tmp_path, greedy=True)
    capsys.readouterr()
    assert run_script(ppo_control, f"--evaluate {tmp_path}").evaluation["greedy"] is False
    assert "with sampled actions" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "is_saved"),
    [(UsageError("the plant rejects this --learning-rate"), True), (DivergenceError("NaN"), False)],
    ids=["text", "type"],
)
def test_type_of_a_workers_error_decides_whether_a3c_saves(error, is_saved, tmp_path):
    class FailingEnv(MatchCue):
        total_step_count = 0

        def step(self, action):
            self.total_step_count += 1
            if self.total_step_count == 43:
                raise error
            return super().step(action)

    args = a3c_shared.Args(**get_tiny_settings(a3c_shared, run_dir=tmp_path))
    with pytest.raises(type(error), match=str(error)):
        a3c_shared.train(args, lambda: FailingEnv(pixels=True))
    assert (read_checkpoint(tmp_path)["step"] > 0) == is_saved


@pytest.mark.parametrize("has_nan_weight", [False, True])
def test_weights_and_not_the_message_identify_a_divergence(has_nan_weight, tmp_path):
    args, envs, agent = build_agent(ppo_control, f"--eval-episodes 0 --run-dir {tmp_path}")
    message = "any text" if has_nan_weight else "probability tensor contains either `inf`, `nan`"
    expected = DivergenceError if has_nan_weight else RuntimeError
    with pytest.raises(expected), Run(args, envs, agent):
        agent.critic[-1].bias.data.fill_(torch.nan if has_nan_weight else 0)
        raise RuntimeError(message)
    assert read_checkpoint(tmp_path)["agent"]["critic.4.bias"].isfinite().all()
