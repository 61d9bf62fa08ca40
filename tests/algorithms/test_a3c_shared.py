import copy
import os

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from support.helpers import (
    TIMEOUT_SECONDS,
    build_agent,
    get_toy_flags,
    has_exited,
    have_equal_tensors,
    launch_script,
    parse_flags,
    read_checkpoint,
    read_episodes,
    run_script,
    train_and_score,
    wait_until,
)
from support.toy_envs import Cue
from support.toy_settings import get_script_toy_flags
from torch import nn

import a3c_shared as script
from common.errors import UsageError

SPAWN = torch.multiprocessing.get_context("spawn")
INVADERS = "--env-id SpaceInvadersNoFrameskip-v4"


def apply_test_gradients(shared, optimizer, gradients):
    local = nn.Linear(1, 1, bias=False)
    for gradient in gradients:
        local.zero_grad()
        (gradient * local.weight).sum().backward()
        script.apply_gradients(local, shared, optimizer)


def apply_in_child_process(*inputs):
    child = SPAWN.Process(target=apply_test_gradients, args=inputs)
    child.start()
    child.join()


@pytest.fixture
def shared():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model.share_memory()


@pytest.mark.slow
def test_every_gradient_reaches_the_shared_model(shared):
    apply_in_child_process(shared, torch.optim.SGD(shared.parameters(), 1.0), [1, 2, 3])
    assert shared.weight.item() == -6


@pytest.mark.slow
def test_workers_share_the_adam_step_count_after_loading(shared):
    optimizer = script.make_optimizer(shared, script.Args(optimizer="adam", learning_rate=0.1))
    script.share_optimizer_state(optimizer)
    apply_in_child_process(shared, optimizer, [1])
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    apply_in_child_process(shared, optimizer, [1])
    assert optimizer.state[shared.weight]["step"] == 2
    assert shared.weight.item() == pytest.approx(-0.2)


def test_memory_resets_between_episodes_in_rollout_and_update():
    flags = f"{get_toy_flags('Cue', pixels=True)} --preset paper --num-steps 6 --precision float32"
    args, envs, agent = build_agent(script, flags, num_envs=4)
    collector = script.RolloutCollector(agent, envs, 0, args)
    rollout = collector.collect_rollout()
    assert not collector.memory.any()
    _, value = agent.apply_heads(
        agent.unroll_memory(rollout.obs, rollout.memory, rollout.was_reset)
    )
    initial = agent(rollout.obs[4], collector.memory)
    assert torch.allclose(value[4], initial[1], atol=1e-6)
    assert torch.allclose(value[5], agent(rollout.obs[5], initial[2])[1], atol=1e-6)


@pytest.mark.slow
def test_paper_preset_learns(tmp_path):
    flags = f"{get_script_toy_flags(script)} --preset paper --num-workers 2"
    flags += " --total-timesteps 4096 --greedy"
    assert train_and_score(script, flags, tmp_path) == 1


@pytest.fixture
def running_script(tmp_path):
    flags = f"{get_script_toy_flags(script)} --num-workers 2"
    flags += f" --total-timesteps 99999999 --run-dir {tmp_path}"
    process = launch_script(script, flags)
    try:
        wait_until(lambda: len(read_episodes(tmp_path)) > 1000)
        children = psutil.Process(process.pid).children()
        yield process, [child for child in children if "spawn_main" in " ".join(child.cmdline())]
    finally:
        process.kill()
    process.communicate(timeout=TIMEOUT_SECONDS)  # waits until every child has closed stdout
    wait_until(lambda: all(has_exited(child) for child in children))


@pytest.mark.slow
def test_killed_worker_stops_the_run_and_saves_a_checkpoint(running_script, tmp_path):
    process, workers = running_script
    workers[0].kill()
    output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 1 and "died of SIGKILL" in output
    assert read_checkpoint(tmp_path)["step"] > 2000


@pytest.mark.slow
def test_workers_exit_when_the_parent_is_killed(running_script, tmp_path):
    process, workers = running_script
    process.kill()
    wait_until(lambda: all(map(has_exited, workers)))
    run_script(
        script, f"--resume {tmp_path} --total-timesteps 100 --num-workers 1 --eval-episodes 0"
    )
    assert read_checkpoint(tmp_path)["step"] >= 100


@pytest.mark.slow
def test_env_exception_stops_the_run_with_its_traceback(tmp_path):
    flags = (
        f"{get_toy_flags('Cue', pixels=True, breaks_at=100)} --num-workers 1 --run-dir {tmp_path}"
    )
    process = launch_script(script, flags)
    output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 1
    assert "RuntimeError: the simulator broke" in output and "in a worker process" in output


@pytest.mark.slow
def test_cannon_shots_are_visible_after_preprocessing():
    """They are drawn only on every second frame, so two frames must be max-pooled."""
    _, envs, _ = build_agent(script, INVADERS)
    envs.reset(seed=0)
    frames = [envs.step(np.array([1]))[0][0, ..., -1] for _ in range(200)]
    cannon = np.flatnonzero(frames[50][37])  # it is stationary, and fires vertically
    below_the_barriers = np.array(frames)[40:, 35, cannon[0] : cannon[0] + 3]
    assert 0.03 < below_the_barriers.any(1).mean() < 0.5


@pytest.mark.slow
def test_each_worker_process_uses_one_thread(tmp_path, monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):  # torch's default in a new process
        monkeypatch.setenv(name, "2")

    class RecordThreadCount(gym.Wrapper):
        def step(self, action):
            (tmp_path / f"threads_{os.getpid()}").write_text(str(torch.get_num_threads()))
            return super().step(action)

    args = script.Args(
        num_workers=1,
        num_envs=1,
        total_timesteps=16,
        subtract_background=False,
        eval_episodes=0,
        run_dir=str(tmp_path / "run"),
    )
    script.train(args, env_factory=lambda: RecordThreadCount(Cue(pixels=True)))
    (path,) = tmp_path.glob("threads_*")
    assert path.name != f"threads_{os.getpid()}"
    assert path.read_text() == "1"


A2C_FLAGS = "--preset a2c --num-envs 8 --frame-stack 1"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "low", "high"), [("Cue", 0.9, 1), ("Quit", 0.5, 0.6)])
def test_a2c_learns_in_one_process(name, low, high, tmp_path, monkeypatch):
    monkeypatch.delattr(script, "LearnerPool")
    flags = f"{get_toy_flags(name, pixels=True)} {A2C_FLAGS} --num-steps 2 --total-timesteps 4096"
    assert low <= train_and_score(script, flags, tmp_path) <= high


@pytest.mark.slow
def test_a2c_weights_depend_only_on_the_seed(tmp_path):
    flags = f"{A2C_FLAGS} --num-envs 2 --total-timesteps 200 --eval-max-steps 5 --eval-episodes 1"
    for name, extra in dict(a="", b="--eval-every 50 --capture-video", c="--seed 2").items():
        run_script(script, f"{flags} {extra} --device cpu --run-dir {tmp_path}/{name}")
    a, b, c = (read_checkpoint(tmp_path / name)["agent"] for name in "abc")
    assert have_equal_tensors(a, b) and not have_equal_tensors(a, c)


def test_a2c_resumes_synchronously_with_its_optimizer_state(tmp_path, monkeypatch):
    monkeypatch.delattr(script, "LearnerPool")
    flags = f"{get_toy_flags('Cue', pixels=True)} {A2C_FLAGS} --no-subtract-background"
    run_script(script, f"{flags} --total-timesteps 80 --eval-episodes 0 --run-dir {tmp_path}")
    run_script(script, f"--resume {tmp_path} --total-timesteps 200")
    saved = read_checkpoint(tmp_path)
    assert saved["step"] == 200 and saved["parts"]["optimizer"]["state"][0]["step"] == 5
    assert saved["parts"]["optimizer"]["param_groups"][0]["lr"] == pytest.approx(7e-4 * 0.2)


def test_a2c_refuses_workers():
    with pytest.raises(UsageError, match="--num-workers does nothing without --no-synchronous"):
        parse_flags(script, "--preset a2c --num-workers 2")
