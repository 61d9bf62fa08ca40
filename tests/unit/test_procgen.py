import pytest

from common.envs.procgen import get_held_out_kwargs, validate_procgen_kwargs
from common.errors import UsageError

pytest.importorskip("envpool")


@pytest.mark.parametrize(
    ("task", "env_kwargs", "message"),
    [
        ("CoinrunExploration", {"num_levels": 200}, "use envpool:CoinrunHard-v0"),
        ("MazeExploration", {"start_level": 5}, "one fixed level"),
        ("MazeExploration", get_held_out_kwargs({}), "--test-levels"),
        ("MazeEasy", {"distribution_mode": 20, "num_levels": 1}, "one fixed level"),
        ("BigfishEasy", {"distribution_mode": 20}, "no such game and mode"),
        ("StarpilotEasy", {"distribution_mode": 5}, "no such game and mode"),
        ("MazeExploration", {"env_name": "bigfish"}, "no such game and mode"),
        ("MazeEasy", {"env_name": "Maze"}, "no such game and mode"),
        ("MazeEasy", {"base_path": "missing"}, "procgen/assets"),
        ("MazeEasy", {"num_levels": -1}, "0 or more"),
    ],
)
def test_options_that_abort_the_process_are_refused(task, env_kwargs, message):
    with pytest.raises(UsageError, match=message):
        validate_procgen_kwargs(f"envpool:{task}-v0", env_kwargs)


@pytest.mark.parametrize(
    ("task", "env_kwargs"),
    [
        ("CoinrunExploration", {"num_levels": 0}),
        ("CoinrunExploration", {"distribution_mode": 1, "num_levels": 200}),
        ("MazeMemory", {"start_level": 5, "num_levels": 200}),
        ("Pendulum", {"num_levels": -1}),
    ],
)
def test_supported_options_are_accepted(task, env_kwargs):
    validate_procgen_kwargs(f"envpool:{task}-v0", env_kwargs)
