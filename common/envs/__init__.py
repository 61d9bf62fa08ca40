"""make_envs selects the backend for an --env-id, and imports only that one."""

import importlib
from collections.abc import Callable

import gymnasium as gym

from common.args import PixelArgs, RunArgs, format_flag, resolve_args
from common.env_ids import DOOM_ID, RETRO_ID
from common.envs.vector import AgentVectorEnv
from common.errors import require

ATARI_ENTRY_POINT = "ale_py.env:AtariEnv"

EnvFactory = Callable[..., gym.Env]


def select_backend(args: RunArgs) -> str:
    """Returns the name of a module in this package."""
    env_id, has_pixels = args.env_id.removeprefix("ale_py:"), isinstance(args, PixelArgs)
    if args.env_factory:
        return "registry"
    if env_id.startswith("envpool:"):
        return "envpool"
    if has_pixels and DOOM_ID.fullmatch(env_id):
        return "doom"
    if has_pixels and env_id not in gym.registry and RETRO_ID.fullmatch(env_id):
        return "retro"
    if env_id not in gym.registry and ":" not in env_id:
        importlib.import_module("common.envs.atari")  # registers the ALE's ids
    is_atari = env_id in gym.registry and gym.registry[env_id].entry_point == ATARI_ENTRY_POINT
    return "atari" if has_pixels and is_atari else "registry"


def is_user_env(args: RunArgs) -> bool:
    """A user's environment may hold a licence or a device, so its instances are counted."""
    entry_point = getattr(gym.registry.get(args.env_id), "entry_point", None)
    return select_backend(args) == "registry" and not str(entry_point).startswith("gymnasium.envs.")


def refuse_flags(args: RunArgs, *names: str) -> None:
    """For a backend that does not build its environments with Gymnasium."""
    for name in names:
        message = f"{format_flag(name)} does not apply to {args.env_id}, which has its own backend"
        require(not getattr(args, name, None), f"{message}; drop it, or give a factory as --env-id")


def make_envs(
    args: RunArgs, num_envs: int, render: bool = False, is_evaluation: bool = False
) -> AgentVectorEnv:
    """With `render`, envs.render_frame() shows the first environment."""
    args = args if args.is_resolved else resolve_args(args)
    backend = importlib.import_module(f"common.envs.{select_backend(args)}")
    factory = backend.make_backend_envs
    if is_evaluation:  # a backend may have a variant that implements limit_to_envs
        factory = getattr(backend, "make_evaluation_envs", factory)
    envs = factory(args, num_envs, render)
    if isinstance(args, PixelArgs) and len(envs.obs_shape) == 3:
        size, colour = args.screen_size, "grey" if args.grayscale else "RGB"
        pixels = f"{size}x{size} {colour}, stack {args.frame_stack}, skip {envs.frame_skip}"
        envs.description = ", ".join(filter(None, [pixels, envs.description]))
    else:
        input_count = gym.spaces.flatdim(envs.single_observation_space)
        envs.description = " ".join(f"{input_count} inputs, {envs.decoder.space}".split())
    return envs
