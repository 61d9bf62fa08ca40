"""Procgen's levels. Each is generated from its number, and --env-kwargs select a range of them."""

from pathlib import Path
from typing import Any

from ..env_config import PROCGEN_ID
from ..errors import import_extra, require

# The test levels are the same for any training levels below FIRST_TEST_LEVEL.
FIRST_TEST_LEVEL, TEST_LEVEL_COUNT = 1_000_000, 1_000_000
MAX_LEVEL = 2**31 - 1 - TEST_LEVEL_COUNT
MODE_NAMES = {"0": "Easy", "1": "Hard", "2": "Extreme", "10": "Memory", "20": "Exploration"}


def get_level_range(env_kwargs: dict[str, Any]) -> range:
    """An empty range stands for all levels, as num_levels 0 does."""
    first, count = env_kwargs.get("start_level", 0), env_kwargs.get("num_levels", 0)
    require(
        type(first) is type(count) is int and 0 <= first <= first + count <= MAX_LEVEL,
        "start_level and num_levels in --env-kwargs must be integers of 0 or more, with a sum of "
        f"at most {MAX_LEVEL}",
    )
    return range(first, first + count)


def validate_procgen_kwargs(env_id: str, env_kwargs: dict[str, Any]) -> None:
    """Refuses the options on which Procgen's native code overflows or aborts the process."""
    if not (match := PROCGEN_ID.fullmatch(env_id)):
        return
    game, mode = str(env_kwargs.get("env_name", match[1].lower())), match[2]
    if "distribution_mode" in env_kwargs:
        mode = MODE_NAMES.get(str(env_kwargs["distribution_mode"]), "")
    require(
        not env_kwargs.keys() & {"env_name", "distribution_mode"}  # the pool checks the id itself
        or game.islower()
        and PROCGEN_ID.fullmatch(f"envpool:{game.title()}{mode}-v0")
        and f"{game.title()}{mode}-v0" in import_extra("envpool").list_all_envs(),
        "Procgen has no such game and mode; drop env_name and distribution_mode from --env-kwargs",
    )
    require(
        get_level_range(env_kwargs).stop == 0 or mode != "Exploration",
        "Procgen's Exploration mode has one fixed level; for num_levels, start_level or "
        f"--test-levels, use envpool:{game.title()}Hard-v0",
    )
    require(
        "base_path" not in env_kwargs or Path(f"{env_kwargs['base_path']}/procgen/assets").is_dir(),
        "base_path in --env-kwargs must contain the directory procgen/assets",
    )


def get_held_out_kwargs(env_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The same options, on levels that come after those of `env_kwargs`."""
    start_level = max(get_level_range(env_kwargs).stop, FIRST_TEST_LEVEL)
    return env_kwargs | {"start_level": start_level, "num_levels": TEST_LEVEL_COUNT}
