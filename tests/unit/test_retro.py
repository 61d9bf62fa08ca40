import gzip
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.helpers import build_agent

import ppo_atari
from common.envs.adapter import LEARNER_REWARD
from common.envs.retro import CONTEST_TEST, GAMES, Level, RetroEnv, find_levels, list_contest_levels
from common.envs.workers import WorkerGroup
from common.errors import UsageError

retro = pytest.importorskip("stable_retro")
AIRSTRIKER = "Airstriker-Genesis-v0"
SONIC = "SonicTheHedgehog-Genesis-v0"


class FakeEmulator:
    """Returns one of `scores` per frame, and records the pressed buttons."""

    gamename = SONIC

    def __init__(self, scores):
        self.scores, self.pressed = iter(scores), []
        self.data = SimpleNamespace(update_ram=bool)
        self.em = SimpleNamespace(
            step=bool, set_button_mask=lambda mask, _: self.pressed.append(int(mask[0]))
        )
        self.reset = self.get_screen = lambda **_: None

    def compute_step(self):
        return next(self.scores), False, {}


def make_fake_env(scores, frame_skip=1, **rules):
    env = RetroEnv([Level(SONIC, "", GAMES[SONIC]._replace(**rules))], frame_skip)
    env.game, env.masks = FakeEmulator(scores), np.arange(7)[:, None]
    env.reset(seed=0)
    return env


def test_sonic_rewards_only_new_progress_and_reports_the_full_score():
    env = make_fake_env([100, -60, 40, 70, -500], max_steps=5)
    _, scores, _, truncated, infos = zip(*(env.step(0) for _ in range(5)), strict=True)
    assert [info[LEARNER_REWARD] for info in infos] == pytest.approx([1, 0, 0, 0.5, 0])
    assert scores == (100, -60, 40, 70, -500)
    assert truncated == (False, False, False, False, True)


def test_previous_action_repeats_for_one_frame_with_probability_one_quarter():
    env = make_fake_env([0] * 8000, frame_skip=4)
    actions = np.arange(1, 2001) % 7
    for action in actions:
        env.step(action)
    pressed = np.reshape(env.game.pressed, (-1, 4))
    assert (pressed[:, 1:] == actions[:, None]).all()
    is_delayed = pressed[:, 0] != actions
    assert is_delayed.mean() == pytest.approx(0.25, abs=0.03)
    assert (pressed[is_delayed, 0] == (actions[is_delayed] - 1) % 7).all()


def test_contest_split_has_all_58_levels():
    train, test = list_contest_levels(is_test=False), list_contest_levels(is_test=True)
    assert (len(train), len(test)) == (47, 11)
    files = {(game, state) for game in CONTEST_TEST for state in retro.data.list_states(game)}
    assert {*train, *test} == files
    assert (SONIC, "GreenHillZone.Act2") in test and (SONIC, "GreenHillZone.Act1") in train
    assert all("contest" in retro.data.list_scenarios(game) for game in CONTEST_TEST)


def test_configured_buttons_exist_on_the_console():
    for game, rules in GAMES.items():
        known = retro.get_system_info(game.split("-")[1])["buttons"]
        assert {name for combo in rules.buttons for name in combo.split("+")} <= {"", *known}


@pytest.mark.parametrize(
    ("env_id", "kwargs", "message"),
    [
        ("SuperMarioBros-Nes", {}, "python -m stable_retro.import"),
        ("contest-train", {}, "python -m stable_retro.import"),
        ("Airstrike-Genesis", {}, "did you mean Airstriker-Genesis-v0"),
        (AIRSTRIKER, {"state": "Level9"}, "one of: Level1"),
        (SONIC, {"scenario": "race"}, "contest scenario xpos"),
        (AIRSTRIKER, {"buttons": ["JUMP"]}, "LEFT"),
        (AIRSTRIKER, {"buttons": "B"}, "must be like"),
        (AIRSTRIKER, {"stickiness": 0}, "sticky"),
        ("nowhere.csv", {}, "cannot read"),
    ],
)
def test_invalid_input_names_the_fix(env_id, kwargs, message):
    with pytest.raises(UsageError, match=message):
        find_levels(env_id, kwargs)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "stable_retro", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[retro\]'"):
        find_levels(AIRSTRIKER, {})


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff Game , STATE \r\n\r\n "Airstriker-Genesis", Level1 \r\n,\r\n',
        "\nnote;state;game\nx, y;Level1.state;Airstriker-Genesis-v0\n",
        "game\tstate\nAirstriker-Genesis\tLevel1\nAirstriker-Genesis-v0\tLevel1",
    ],
)
def test_level_list_accepts_spreadsheet_formats(text, tmp_path):
    (tmp_path / "L.CSV").write_bytes(text.encode())
    expected = [Level(AIRSTRIKER, "Level1", GAMES[AIRSTRIKER])]
    assert find_levels(str(tmp_path / "L.CSV"), {}) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Airstriker-Genesis,Level1", "line 1: the header"),
        ("game,state\n\nAirstriker-Genesis", "line 3: give a game and a state"),
        ("game,state\nAirstriker-Genesis,Level2", "line 2: Level2 is no"),
        ("game,state\n", "has no data rows"),
    ],
)
def test_invalid_level_list_names_the_line(text, message, tmp_path):
    (tmp_path / "l.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        find_levels(str(tmp_path / "l.csv"), {})


@pytest.mark.slow
def test_lost_life_is_terminal_only_for_the_learner():
    _, envs, _ = build_agent(ppo_atari, "--env-id Airstriker-Genesis")
    with envs:
        envs.reset(seed=0)
        rewards, termination_count, info = [], 0, {"episodes": []}
        while not info["episodes"]:
            _, reward, terminated, _, info = envs.step(np.array([3 * (len(rewards) % 2)]))
            rewards.append(reward[0])
            termination_count += terminated[0]
    assert set(rewards) == {0, 1} and termination_count >= 3
    assert info["episodes"][0].score >= 20 * sum(rewards)


@pytest.mark.slow
def test_levels_of_different_games_and_lengths_get_equal_steps(levels, tmp_path, monkeypatch):
    original = Path(retro.data.get_romfile_path(AIRSTRIKER)).parent
    shutil.copytree(original, tmp_path / "Copy-Genesis-v0")
    get_file_path = retro.data.get_file_path
    monkeypatch.setattr(
        retro.data,
        "get_file_path",
        lambda game, *rest: get_file_path(str(tmp_path / game) if "Copy" in game else game, *rest),
    )
    level_list = [
        level._replace(rules=level.rules._replace(max_steps=2))
        for level in find_levels(str(levels), {})
    ]
    level_list.append(Level("Copy-Genesis-v0", "Level1", GAMES[AIRSTRIKER]._replace(max_steps=6)))
    with RetroEnv(level_list, frame_skip=1) as env:
        screens = {}
        screen, info = env.reset(seed=5)
        for _ in range(48):
            screens[info["level"]] = screen.tobytes()
            assert env.game.gamename == level_list[info["level"]].game
            if env.step(0)[3]:
                screen, info = env.reset()
    assert env.step_counts.tolist() == [12] * 4
    assert len({screens[0], screens[1], screens[2]}) == 3


@pytest.mark.slow
@pytest.mark.parametrize("content", [b"junk", gzip.compress(b"junk", mtime=0)])
def test_corrupted_state_is_refused_at_startup(content, tmp_path):
    (tmp_path / "x.state").write_bytes(content)
    with pytest.raises(UsageError, match="cannot load .*x.state"):
        find_levels(AIRSTRIKER, {"state": str(tmp_path / "x.state")})


@pytest.mark.slow
def test_first_emulator_runs_in_process_and_is_isolated_from_later_ones(levels):
    def collect_frames(envs):
        return [envs.step(np.array([3 * (t % 2)]))[0].tobytes() for t in range(40)]

    with build_agent(ppo_atari, f"--env-id {levels}")[1] as first:
        first.reset(seed=0)
        with build_agent(ppo_atari, f"--env-id {levels}")[1] as second:
            second.reset(seed=0)
            assert isinstance(second.group, WorkerGroup) and not isinstance(
                first.group, WorkerGroup
            )
            expected = collect_frames(second)
        assert collect_frames(first) == expected and len(set(expected)) > 10
    assert not RetroEnv.emulator_owners
