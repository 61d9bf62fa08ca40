"""make_envs selects the backend for an --env-id, and imports only that one."""

import importlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import gymnasium as gym

from ..args import resolve_args
from ..env_config import DOOM_ID, FACTORY_ID, RETRO_ID, EnvConfig
from ..errors import UsageError, require
from ..flags import RunArgs, format_flag
from ..runtime import configure_runtime
from .spaces import is_category_grid, is_image
from .vector import AgentVectorEnv

ATARI_ENTRY_POINT = "ale_py.env:AtariEnv"

EnvFactory = Callable[..., gym.Env]


def select_backend(config: EnvConfig) -> str:
    """Returns the name of a module in this package."""
    env_id, has_pixels = config.env_id.removeprefix("ale_py:"), config.encoding != "vector"
    if config.env_factory or FACTORY_ID.fullmatch(env_id):
        return "registry"
    if env_id.startswith("envpool:"):
        return "envpool"
    if has_pixels and DOOM_ID.fullmatch(env_id):
        return "doom"
    if has_pixels and env_id not in gym.registry and RETRO_ID.fullmatch(env_id):
        return "retro"
    if env_id not in gym.registry and ":" not in env_id:
        importlib.import_module(".atari", __name__)  # registers the ALE's ids
    is_atari = env_id in gym.registry and gym.registry[env_id].entry_point == ATARI_ENTRY_POINT
    return "atari" if has_pixels and is_atari else "registry"


def is_user_env(config: EnvConfig) -> bool:
    """A user's environment may hold a licence or a device, so its instances are counted."""
    entry_point = str(getattr(gym.registry.get(config.env_id), "entry_point", None))
    return select_backend(config) == "registry" and not entry_point.startswith("gymnasium.envs.")


def refuse_flags(config: EnvConfig, *names: str) -> None:
    """For a backend that does not build its environments with Gymnasium."""
    for name in names:
        require(
            not getattr(config, name),
            f"{format_flag(name)} does not apply to {config.env_id}, which has its own backend; "
            "drop it, or give a factory as --env-id",
        )


def make_envs(
    args: RunArgs, num_envs: int, render: bool = False, is_evaluation: bool = False
) -> AgentVectorEnv:
    """With `render`, envs.render_frame() shows the first environment."""
    config = (args if args.is_resolved else resolve_args(args)).get_env_config()
    backend = importlib.import_module(f".{select_backend(config)}", __name__)
    factory = backend.make_backend_envs
    if is_evaluation:  # a backend may have a variant that implements limit_to_envs
        factory = getattr(backend, "make_evaluation_envs", factory)
    envs = factory(config, num_envs, render)
    if len(envs.obs_shape) == 3:
        size, colour = config.screen_size, "grey" if config.grayscale else "RGB"
        pixels = f"{size}x{size} {colour}, stack {config.frame_stack}"
        pixels += f", skip {envs.metadata['frame_skip']}"
        envs.description = ", ".join(filter(None, [pixels, envs.description]))
    else:
        input_count = gym.spaces.flatdim(envs.single_observation_space)
        envs.description = " ".join(f"{input_count} inputs, {envs.decoder.space}".split())
    return envs


def has_images(args: RunArgs) -> bool:
    """True for an emulator, and for an observation that is an image or contains a large one."""
    config = replace(args.get_env_config(), encoding="pixels")
    if config.from_pixels or (backend := select_backend(config)) in ("atari", "doom", "retro"):
        return True
    module, probe = (
        importlib.import_module(f".{backend}", __name__),
        replace(config, encoding="vector"),
    )
    # A refusal is left to `train`, whose env_factory may replace --env-id.
    with (
        suppress(UsageError),
        configure_runtime(replace(args, device="cpu", num_threads=1)),
        module.make_backend_envs(probe, 1, False) as envs,
    ):
        return is_image(space := envs.env_observation_space) and not is_category_grid(space)
    return True
