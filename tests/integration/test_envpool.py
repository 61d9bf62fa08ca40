"""The envpool:Name backend."""

import sys

import cv2
import numpy as np
import pytest
from support.helpers import parse_flags, read_episodes, run_script

import ppo_atari
import ppo_control
from common.envs import make_envs
from common.envs.envpool import encode_mission
from common.errors import UsageError

envpool = pytest.importorskip("envpool")
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")

SHORT_RUN = "--num-envs 2 --num-steps 64 --total-timesteps 128 --update-epochs 1 --eval-episodes 3"


def open_envs(name, flags="", script=ppo_control, num_envs=3):
    return make_envs(parse_flags(script, f"--env-id envpool:{name} {flags}"), num_envs)


def collect_steps(envs, seed, step_count=40):
    """Always takes action 0. Returns arrays (T, N, ...) of obs, final_obs, reward and the ends."""
    obs, rows = envs.reset(seed=seed)[0], []
    action = np.zeros(envs.action_space.shape, envs.action_space.dtype)
    for _ in range(step_count):
        next_obs, reward, terminated, truncated, info = envs.step(action)
        rows.append((obs, info["final_obs"], reward, terminated, truncated))
        obs = next_obs
    return [np.array(column) for column in zip(*rows, strict=True)]


@pytest.mark.parametrize(
    "flags", ["", "--num-threads 2", "--env-workers 2", "--env-wrappers gymnasium:Wrapper"]
)
def test_transitions_equal_the_native_ones_without_the_reset_steps(flags):
    with open_envs("CartPole-v1", flags) as envs:
        columns = collect_steps(envs, seed=7)
    assert columns[3].sum(0).min() >= 3
    for index in range(3):
        native, expected = envpool.make_gymnasium("CartPole-v1", seed=[7 + index]), []
        obs = native.reset()[0]
        while len(expected) < 40:
            next_obs, reward, terminated, truncated, info = native.step(np.zeros(1, int))
            if info["elapsed_step"][0]:
                expected.append((obs[0], next_obs[0], reward[0], terminated[0], truncated[0]))
            obs = next_obs
        for column, expected_column in zip(columns, zip(*expected, strict=True), strict=True):
            np.testing.assert_array_equal(column[:, index], expected_column)


def test_reset_honours_each_new_seed():
    with open_envs("CartPole-v1") as envs:
        first, other, repeated = (collect_steps(envs, seed)[0] for seed in (1, 50, 1))
    assert (first == repeated).all() and (first != other).any()


@pytest.mark.parametrize(
    "name", ["Pendulum-v1", "MiniGrid-DoorKey-5x5-v0", "PendulumSwingup-v1", "FrozenLake-v1"]
)
def test_time_limit_truncates_without_terminating(name):
    flags = """--env-kwargs '{"max_episode_steps": 2}'"""
    with open_envs(name, flags, num_envs=1) as envs:
        *_, terminated, truncated = collect_steps(envs, seed=1, step_count=4)
    assert truncated[:, 0].tolist() == [False, True, False, True] and not terminated.any()


@pytest.mark.slow
def test_success_rate_and_info_keys_are_logged(tmp_path):
    flags = f"--env-id envpool:FetchReach-v4 --info-keys distance {SHORT_RUN} --run-dir {tmp_path}"
    evaluation = run_script(ppo_control, flags).evaluation
    assert evaluation["distance"] > 0 and 0 <= evaluation["success_rate"] <= 1
    assert {"distance", "success_rate"} <= read_episodes(tmp_path)[0].keys()


@pytest.mark.slow
def test_evaluation_repeats_and_records_a_video(tmp_path):
    flags = f"--env-id envpool:CartPole-v1 {SHORT_RUN} --capture-video --run-dir {tmp_path}"
    expected = run_script(ppo_control, flags).evaluation["returns"]
    flags = f"--evaluate {tmp_path} --eval-episodes 3 --no-capture-video"
    assert run_script(ppo_control, flags).evaluation["returns"] == expected
    video = cv2.VideoCapture(str(tmp_path / "video.webm"))
    frames = [video.read()[1] for _ in range(8)]
    assert (frames[0] != frames[-1]).any()


def test_action_masks_come_from_the_info():
    with open_envs("Taxi-v3") as envs:
        envs.reset(seed=1)
        assert envs.action_mask.shape == (3, 6) and not envs.action_mask.all()


@pytest.mark.slow
def test_channel_first_images_keep_their_pixels():
    flags = "--screen-size 64 --no-grayscale --frame-stack 1"
    with open_envs("StarpilotEasy-v0", flags, ppo_atari, num_envs=1) as envs:
        obs = envs.reset(seed=3)[0]
    expected = envpool.make_gymnasium("StarpilotEasy-v0", seed=[3]).reset()[0]
    np.testing.assert_array_equal(obs, expected.transpose(0, 2, 3, 1))


def test_from_pixels_renders_each_environment():
    with open_envs("MountainCar-v0", "--from-pixels --screen-size 84", ppo_atari) as envs:
        obs = envs.reset(seed=1)[0]
    assert obs.shape == (3, 84, 84, 4) and (obs[0] != obs[1]).any()


def test_missions_become_distinct_binary_features():
    missions = [
        f"go to the {colour} {kind}".encode()
        for colour in ("red", "green", "blue", "purple", "yellow", "grey")
        for kind in ("ball", "box", "key", "door")
    ]
    assert len({encode_mission(mission).tobytes() for mission in missions}) == len(missions)
    with open_envs("MiniGrid-DoorKey-5x5-v0") as envs:
        assert envs.reset(seed=1)[0].max() < 11  # the largest category; no character code


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("Cartpole-v1", "", "try CartPole-v1"),
        ("CartPole-v1", """--env-kwargs '{"mass": 1}'""", "refuses --env-kwargs .*mass"),
        ("CartPole-v1", """--env-kwargs '{"seed": 1}'""", "the script sets seed"),
        ("Taxi-v3", "--capture-video", "cannot render"),
    ],
)
def test_invalid_settings_are_refused(name, flags, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        run_script(ppo_control, f"--env-id envpool:{name} {flags} --run-dir {tmp_path}")


def test_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(UsageError, match=r"\[envpool\]"):
        open_envs("CartPole-v1")
