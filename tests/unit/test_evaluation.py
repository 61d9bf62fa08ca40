import os
import tracemalloc

import cv2
import numpy as np
import pygame
import pytest
import torch
from support.faulty_envs import MatchCue
from support.helpers import build_agent, get_toy_flags, read_evaluation, run_script

import ppo_atari
import ppo_control
from common.errors import UsageError
from common.evaluation import evaluate_policy
from common.runtime import derive_seed


def test_short_episodes_are_not_favoured():
    flags = get_toy_flags("Ranked", lengths=[1, 10], returns=[1, 10]) + " --eval-episodes 4"
    args, _, agent = build_agent(ppo_control, flags)
    assert evaluate_policy(agent, args)["mean"] == 5.5


@pytest.mark.slow
def test_episodes_differ_but_repeat_with_the_seed():
    args, _, agent = build_agent(ppo_control, "--env-id Pendulum-v1 --eval-episodes 20 --greedy")
    returns = evaluate_policy(agent, args)["returns"]
    assert len(set(returns)) == 20
    assert evaluate_policy(agent, args)["returns"] == returns
    args.seed = 2
    assert not set(evaluate_policy(agent, args)["returns"]) & set(returns)


def test_consecutive_seeds_share_no_env_seed():
    assert np.diff(sorted(derive_seed(seed, 0, 1) for seed in range(100))).min() > 1024


def test_endless_episode_is_truncated():
    args, _, agent = build_agent(
        ppo_control, get_toy_flags("Counter", length=-1) + " --eval-max-steps 50"
    )
    result = evaluate_policy(agent, args)
    assert result["lengths"] == [50] * 10
    assert result["mean"] == 50


@pytest.mark.slow
def test_episode_ends_when_the_policy_never_fires():
    args, _, agent = build_agent(ppo_atari, "--env-id ALE/Breakout-v5 --eval-episodes 2")
    agent.act = lambda obs: torch.zeros(len(obs), dtype=torch.long)
    assert max(evaluate_policy(agent, args)["lengths"]) < 1000


@pytest.mark.slow
def test_video_frames_differ_and_are_not_held_in_memory(tmp_path):
    args, _, agent = build_agent(
        ppo_atari, "--eval-episodes 1 --eval-max-steps 300 --capture-video"
    )
    tracemalloc.start()
    evaluate_policy(agent, args, tmp_path / "video.webm")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    video = cv2.VideoCapture(str(tmp_path / "video.webm"))
    frames = [video.read()[1] for _ in range(300)]
    assert frames[-1].shape == (210, 160, 3)
    assert np.abs(frames[100].astype(int) - frames[200]).max() > 100
    assert peak < sum(frame.nbytes for frame in frames) / 5


def test_one_window_shows_all_episodes_and_is_closed(tmp_path, monkeypatch):
    surfaces, means, environment = set(), set(), dict(os.environ)

    def record_window():
        surfaces.add(surface := pygame.display.get_surface())
        means.add(pygame.surfarray.array3d(surface).mean())

    pygame.display.quit()
    monkeypatch.setattr(pygame.display, "flip", record_window)
    args, _, agent = build_agent(ppo_control, get_toy_flags("Cue") + " --eval-episodes 2 --render")
    evaluate_policy(agent, args, tmp_path / "video.webm")
    assert len(surfaces) == 1 and means == {255 / 4}
    assert pygame.display.get_surface() is None and os.environ == environment


def test_exception_in_render_keeps_its_traceback(tmp_path, monkeypatch):
    monkeypatch.setattr(MatchCue, "render", lambda self: {}["camera"])
    args = ppo_control.Args(capture_video=True, total_timesteps=1, run_dir=tmp_path)
    with pytest.raises(KeyError, match="camera"):
        ppo_control.train(args, MatchCue)


def test_an_env_that_cannot_render_is_refused_before_training(tmp_path):
    with pytest.raises(UsageError, match="--capture-video"):
        run_script(
            ppo_control, f"{get_toy_flags('Counter')} --capture-video --run-dir {tmp_path}/run"
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_evaluating_on_another_environment(tmp_path):
    run_script(ppo_control, f"{get_toy_flags('Counter')} --total-timesteps 1 --run-dir {tmp_path}")
    run_script(
        ppo_control,
        f"--evaluate {tmp_path}/best.pt {get_toy_flags('Counter', length=7)}"
        f" --run-dir {tmp_path}/e",
    )
    assert (read_evaluation(tmp_path)["mean"], read_evaluation(tmp_path / "e")["mean"]) == (3, 7)
    assert read_evaluation(tmp_path / "e")["checkpoint"].endswith("best.pt")
    with pytest.raises(UsageError, match="do not fit"):
        run_script(ppo_control, f"--evaluate {tmp_path} --env-id CartPole-v1 --env-kwargs {{}}")
    assert not list(tmp_path.glob("eval__*"))
