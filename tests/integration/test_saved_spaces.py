"""A saved agent opens only on spaces in which its inputs and outputs mean the same."""

from functools import partial

import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from support.faulty_envs import GivenSpaces, MatchCue, get_tiny_settings, get_vector_settings
from support.helpers import read_files
from support.toy_settings import STATE_SCRIPTS, parametrize_scripts

import ddpg_continuous
import ppo_atari
import ppo_control
import ppo_multimodal
import sac_continuous
from common.errors import UsageError

MODES = ("evaluate", "resume", "init_from")
BOX_SCRIPTS = [ddpg_continuous, sac_continuous, ppo_control, ppo_multimodal]


def make_dict_space(keys, make_part=lambda: Box(0, 1, (1,))):
    """Gymnasium keeps the order of a list of pairs."""
    return Dict([(key, make_part()) for key in keys])


def get_action_space(script):
    return Box(-1, 1, (2,)) if script.__name__.endswith("_continuous") else Discrete(2)


def train_on_spaces(script, tmp_path, *spaces):
    args = script.Args(**get_vector_settings(script, run_dir=tmp_path / "run", total_timesteps=48))
    script.train(args, partial(GivenSpaces, *spaces))


def open_run(script, tmp_path, mode, *spaces):
    settings = {mode: tmp_path / "run"} | ({} if mode == "resume" else {"run_dir": tmp_path / mode})
    settings |= {} if mode == "evaluate" else {"total_timesteps": 96}
    return script.train(script.Args(**settings, num_threads=1), partial(GivenSpaces, *spaces))


def assert_refused(script, tmp_path, modes, *spaces):
    files = read_files(tmp_path)
    for mode in modes:
        with pytest.raises(UsageError, match="do not fit the environment"):
            open_run(script, tmp_path, mode, *spaces)
        assert read_files(tmp_path) == files


@pytest.mark.slow
@parametrize_scripts(STATE_SCRIPTS)
@pytest.mark.parametrize(
    "nest", [lambda x: x, lambda x: Dict(a=x), lambda x: Tuple([x])], ids=["flat", "dict", "tuple"]
)
def test_reordered_or_renamed_observation_keys_are_refused(script, nest, tmp_path):
    actions = get_action_space(script)
    train_on_spaces(script, tmp_path, nest(make_dict_space("xy")), actions)
    for keys in ("yx", "xz"):
        assert_refused(script, tmp_path, MODES, nest(make_dict_space(keys)), actions)
    assert open_run(script, tmp_path, "evaluate", nest(make_dict_space("xy")), actions).evaluation


@pytest.mark.parametrize("make_part", [partial(Discrete, 2), partial(Box, 0, 1)], ids=str)
def test_reordered_action_keys_are_refused(make_part, tmp_path):
    train_on_spaces(ppo_multimodal, tmp_path, Box(0, 1), make_dict_space("xy", make_part))
    assert_refused(ppo_multimodal, tmp_path, MODES, Box(0, 1), make_dict_space("yx", make_part))


@pytest.mark.parametrize(
    ("saved_spaces", "spaces"),
    [
        ([Box(0, 1, (2, 3)), Discrete(2)], [Box(0, 1, (3, 2)), Discrete(2)]),
        ([Discrete(3), Discrete(2)], [Box(0, 1, (3,)), Discrete(2)]),
        ([Discrete(3), Discrete(2)], [Discrete(3, start=1), Discrete(2)]),
        ([MultiDiscrete([2, 3]), Discrete(2)], [MultiDiscrete([3, 2]), Discrete(2)]),
        ([Box(0, 1), Discrete(2)], [Box(0, 1), Discrete(2, start=-1)]),
        ([Box(0, 1), MultiDiscrete([2, 3])], [Box(0, 1), MultiDiscrete([3, 2])]),
    ],
    ids=["transposed", "kind", "start", "sizes", "action-start", "action-sizes"],
)
def test_other_space_of_the_same_size_is_refused(saved_spaces, spaces, tmp_path):
    train_on_spaces(ppo_control, tmp_path, *saved_spaces)
    assert_refused(ppo_control, tmp_path, MODES, *spaces)


@pytest.mark.slow
@parametrize_scripts(BOX_SCRIPTS)
def test_other_action_bounds_are_accepted_only_by_init_from(script, tmp_path):
    train_on_spaces(script, tmp_path, Box(0, 1), Box(-1, 1, (2,)))
    for actions in (Box(-3, 3, (2,)), Box(0, 1, (2,))):
        assert_refused(script, tmp_path, ("evaluate", "resume"), Box(0, 1), actions)
    assert open_run(script, tmp_path, "init_from", Box(0, 1), Box(-3, 3, (2,))).evaluation


@pytest.mark.slow
@parametrize_scripts(STATE_SCRIPTS)
def test_other_observation_bounds_are_accepted(script, tmp_path):
    actions = get_action_space(script)
    train_on_spaces(script, tmp_path, Box(0, 1, (2,)), actions)
    for mode in MODES:
        assert open_run(script, tmp_path, mode, Box(-5, 5, (2,)), actions).evaluation


@pytest.mark.slow
def test_frames_of_another_size_are_accepted(tmp_path):
    args = ppo_atari.Args(**get_tiny_settings(ppo_atari, run_dir=tmp_path / "run"))
    ppo_atari.train(args, partial(MatchCue, pixels=True))
    frames = Box(0, 255, (40, 30, 3), "uint8")
    assert open_run(ppo_atari, tmp_path, "evaluate", frames, Discrete(3)).evaluation
