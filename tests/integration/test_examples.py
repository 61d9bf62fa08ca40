import numpy as np
import pytest
from support.helpers import TIMEOUT_SECONDS, launch_script, parse_flags, train_and_score

import actor_critic_cartpole
import ppo_control
import ppo_multimodal
from common.envs import make_envs
from examples.camera_robot import CameraRobot


@pytest.mark.slow
def test_corridor_is_learned(tmp_path):
    flags = "--env-id examples.corridor:Corridor-v0 --total-timesteps 10000 --greedy"
    assert train_and_score(actor_critic_cartpole, flags, tmp_path) == -7


@pytest.mark.slow
def test_robot_hand_observes_only_the_joint_angles():
    envpool = pytest.importorskip("envpool")
    flags = "--env-id envpool:HandReachDense-v3 --env-wrappers examples.robot_hand:KeepJointAngles"
    with make_envs(parse_flags(ppo_control, flags), 1) as envs:
        obs = envs.reset(seed=1)[0]
    native_obs = envpool.make_gymnasium("HandReachDense-v3", seed=[1]).reset()[0]
    np.testing.assert_array_equal(obs, native_obs["observation"][:, :24])
    np.testing.assert_array_equal(native_obs["observation"][:, 48:], native_obs["achieved_goal"])


@pytest.mark.slow
def test_robot_hand_trains_after_the_software_renderer_has_loaded(tmp_path):
    """A new process, since the crash depends on the order in which libraries are loaded."""
    pytest.importorskip("envpool")
    flags = "--env-id envpool:HandReachDense-v3 --env-wrappers examples.robot_hand:KeepJointAngles"
    flags += " --from-pixels --state-keys joint_angles --num-envs 1 --num-steps 8"
    flags += f" --total-timesteps 16 --eval-episodes 0 --run-dir {tmp_path}"
    process = launch_script(ppo_multimodal, flags)
    output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
    if "EnvPool cannot render" in output:
        pytest.skip("no OpenGL driver")
    assert process.returncode == 0, output


def test_camera_robot_shows_the_target_only_in_the_image():
    env = CameraRobot()
    obs, _ = env.reset(seed=0)
    assert not obs["joints"].any()
    target = np.argwhere(obs["camera"][..., 0]).min(0) / 28 - 1
    for _ in range(20):
        obs, _, _, truncated, info = env.step(((target - obs["joints"]) / 0.2).clip(-1, 1))
    assert truncated and info["distance"] < 0.06
