"""Procgen's levels. Each is generated from its number, and --env-kwargs select a range of them."""

from typing import Any

from common.errors import require

# The test levels are the same for any training levels below FIRST_TEST_LEVEL.
FIRST_TEST_LEVEL, TEST_LEVEL_COUNT = 1_000_000, 1_000_000
MAX_LEVEL = 2**31 - 1 - TEST_LEVEL_COUNT


def get_level_range(env_kwargs: dict[str, Any]) -> range:
    """An empty range stands for all levels, as num_levels 0 does."""
    first, count = env_kwargs.get("start_level", 0), env_kwargs.get("num_levels", 0)
    require(
        type(first) is type(count) is int and 0 <= first <= first + count <= MAX_LEVEL,
        "start_level and num_levels in --env-kwargs must be integers of 0 or more, with a sum of "
        f"at most {MAX_LEVEL}",
    )
    return range(first, first + count)


def get_held_out_kwargs(env_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The same options, on levels that come after those of `env_kwargs`."""
    start_level = max(get_level_range(env_kwargs).stop, FIRST_TEST_LEVEL)
    return env_kwargs | {"start_level": start_level, "num_levels": TEST_LEVEL_COUNT}
