import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from support.helpers import build_agent, has_exited, wait_until

import ppo_atari
from common.envs.doom import run_engines
from common.errors import UsageError

vizdoom = pytest.importorskip("vizdoom")


def make_doom_envs(env_id, **kwargs):
    return build_agent(ppo_atari, f"--env-id {env_id} --env-kwargs '{json.dumps(kwargs)}'")[1]


def run_first_episode(envs, action):
    with envs:
        envs.reset(seed=0)
        while not (step := envs.step(np.array([action])))[4]["episodes"]:
            pass
    return step


@pytest.mark.slow
def test_timeout_is_a_truncation_with_a_valid_final_frame():
    _, reward, terminated, truncated, info = run_first_episode(make_doom_envs("VizdoomBasic-v1"), 0)
    assert [episode[:3] for episode in info["episodes"]] == [(0, -300, 75)]
    assert reward == pytest.approx([-0.04]) and truncated[0] and not terminated[0]
    assert info["final_obs"][..., -1].std() > 10


@pytest.mark.slow
def test_termination_is_reported_and_reward_settings_reach_the_engine():
    envs = make_doom_envs("vizdoom.gymnasium_wrapper:VizdoomDefendCenter-v1", death_penalty=7)
    _, reward, terminated, truncated, info = run_first_episode(envs, 0)
    assert reward[0] == -7 and terminated[0] and not truncated[0]
    assert info["final_obs"][..., -1].any()


@pytest.mark.slow
def test_custom_scenario_leaves_no_file_in_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(vizdoom.scenarios_path, "basic.wad"), "mine.wad")
    settings = ["doom_scenario_path = mine.wad", "episode_timeout = 10", "living_reward = 2"]
    Path("mine.cfg").write_text("\n".join([*settings, "available_buttons = { ATTACK }", ""]))
    info = run_first_episode(make_doom_envs("mine.cfg"), 0)[4]
    assert [episode[:3] for episode in info["episodes"]] == [(0, 20, 3)]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.cfg", "mine.wad"]


@pytest.mark.parametrize(
    ("env_id", "kwargs", "message"),
    [
        ("VizdoomBasik-v1", {}, "VizdoomBasic-v1"),
        ("nowhere.cfg", {}, "no file"),
        ("VizdoomBasic-v1", {"kil_reward": 1}, "kil_reward"),
        ("VizdoomBasic-v1", {"doom_map": "map77"}, "doom_map"),
        ("VizdoomBasic-v1", {"spawn": "sparse"}, "x, y, heading"),
    ],
)
def test_invalid_input_names_the_cause(env_id, kwargs, message):
    with pytest.raises(UsageError, match=message):
        make_doom_envs(env_id, **kwargs).reset()


def test_engine_directory_exists_before_the_engines_start():
    directories = []
    game = SimpleNamespace(
        init=lambda: directories.append(Path("_vizdoom").absolute()),
        close=bool,
        get_instance_id=str,
    )
    with run_engines([game]):
        assert directories[0].is_dir()
    assert not directories[0].exists()


@pytest.mark.slow
def test_engines_start_at_the_first_reset_and_exit_on_close():
    before = set(psutil.Process().children())
    with build_agent(ppo_atari, "--env-id VizdoomBasic-v1", num_envs=3)[1] as envs:
        assert set(psutil.Process().children()) <= before
        for seed in (0, 1):
            envs.reset(seed=seed)
        started = set(psutil.Process().children()) - before
        assert [child.name() for child in started].count("vizdoom") == 3
    wait_until(lambda: all(map(has_exited, started)), 30)
