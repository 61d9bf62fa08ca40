"""The backend for any other Gymnasium environment: an id, a class, a function or an env_factory."""

import importlib
import importlib.util
import inspect
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

import gymnasium as gym
from gymnasium.spaces import Dict, Discrete
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.wrappers import AddRenderObservation, TransformObservation

from ..env_config import FACTORY_ID, EnvConfig
from ..errors import EXTRA_BY_MODULE, UsageError, format_install_hint, require
from ..runtime import require_memory
from . import ATARI_ENTRY_POINT, spaces
from .adapter import LIBRARY_PREFIXES, EnvAdapter, is_raised_by_user_code, iterate_wrappers
from .masks import ActionMaskWrapper
from .vector import AgentVectorEnv, EnvGroup, GymVectorEnv

WORKER_BYTES = 2**25
OPEN_ENVS: WeakValueDictionary[tuple[int, int], gym.Env] = WeakValueDictionary()  # by pid and id


def make_backend_envs(config: EnvConfig, num_envs: int, render: bool) -> AgentVectorEnv:
    require(
        config.env_factory or not FACTORY_ID.fullmatch(config.env_id),
        "this run was trained on an env_factory; call train(args, env_factory=...) with it again",
    )
    if not config.env_workers:  # with workers, only they import the user's code
        with ExitStack() as stack:
            extend_import_path(config, stack)
            is_batched = find_factory(config)[1]
        if is_batched:
            from . import batched

            return batched.make_backend_envs(config, num_envs, render)
    has_frames = [config.from_pixels or (render and index == 0) for index in range(num_envs)]
    return make_vector_env(config, [partial(make_env, config, x) for x in has_frames])


def make_vector_env(
    config: EnvConfig,
    builders: Sequence[Callable[[], gym.Env]],
    group_class: type[EnvGroup] = EnvGroup,
) -> GymVectorEnv:
    """Each builder returns one environment, before --env-wrappers and the encoder."""
    num_envs = len(builders)
    if config.encoding != "vector":
        require_memory(num_envs, 8 * config.obs_bytes, "--num-envs")
    factories = [partial(make_adapter, config, builder) for builder in builders]
    group: Any
    if worker_count := min(config.env_workers, num_envs):
        from .workers import WorkerGroup

        require_memory(worker_count, WORKER_BYTES, "--env-workers")
        group = WorkerGroup(factories, worker_count, config.env_timeout)
    else:
        group = group_class(factories)
    return GymVectorEnv(group, num_envs, config)


def extend_import_path(config: EnvConfig, stack: ExitStack) -> None:
    """Until `stack` closes, so that the user's modules can import lazily."""
    for name in [*([] if config.env_factory else [config.env_id]), *config.env_wrappers]:
        if source := name.rpartition(":")[0]:
            sys.path.append(os.path.abspath(Path(source).parent if source.endswith(".py") else ""))
            stack.callback(remove_last_entry, sys.path, sys.path[-1])


def open_env(
    config: EnvConfig, build_env: Callable[[], Any], stack: ExitStack, kind: type = gym.Env
) -> Any:
    """Returns an instance of `kind` with --env-wrappers applied, which `stack` closes."""
    extend_import_path(config, stack)
    stack.callback(lambda: env is None or env.close())
    env = None
    env = build_env()
    members = env.unwrapped.envs if isinstance(env.unwrapped, SyncVectorEnv) else ()
    for instance in (env, *members):
        key = os.getpid(), id(instance.unwrapped)
        require(
            key not in OPEN_ENVS,
            f"{config.env_id} returned an environment that is already open, so the episodes would "
            "mix; construct a new one in each call",
        )
        OPEN_ENVS[key] = instance.unwrapped
        stack.callback(OPEN_ENVS.pop, key, None)
    hint = "" if kind is gym.Env else ", which must be vector wrappers for a batched simulator"
    for name in config.env_wrappers:
        with explain_errors(f"cannot apply {name!r}; check --env-wrappers{hint}"):
            wrapper = import_attribute(name)
            require(
                callable(wrapper), f"--env-wrappers takes module:Name or file.py:Name, not {name!r}"
            )
            env = require_env(wrapper(env), name, kind)
    return env


def make_adapter(config: EnvConfig, build_env: Callable[[], gym.Env]) -> EnvAdapter:
    with ExitStack() as stack:
        env = open_env(config, build_env, stack)
        if config.action_masks:
            env = ActionMaskWrapper(env, config.supports_action_masks, config.hint)
        env = select_pixels(env, config)
        validate_spaces(env, config)
        encoder = spaces.make_encoder(config, env.observation_space)
        adapter = EnvAdapter(env, encoder, config, config.frame_skip or 1)
        adapter.source_files = find_source_files(env, config)
        adapter.close = stack.pop_all().close  # type: ignore[method-assign]
    return adapter


def find_source_files(env: gym.Env, config: EnvConfig) -> list[str]:
    """The files of the user's classes in `env`, and those that --env-id and --env-wrappers name."""
    modules = [sys.modules.get(type(layer).__module__) for layer in iterate_wrappers(env)]
    names = [*([] if config.env_factory else [config.env_id]), *config.env_wrappers]
    sources = {name.rpartition(":")[0] for name in names} - {"", "envpool"}
    return sorted(
        {
            str(module.__file__)
            for module in (*modules, *map(import_source, sources))
            if module and getattr(module, "__file__", None)
            if not module.__name__.startswith(LIBRARY_PREFIXES)
        }
    )


def remove_last_entry(entries: list[str], entry: str) -> None:
    del entries[len(entries) - 1 - entries[::-1].index(entry)]


def import_source(source: str) -> ModuleType:
    """Imports a module by its name or, once per process, a .py file."""
    if not source.endswith(".py"):
        return importlib.import_module(source)
    path = Path(source).resolve()
    require(path.is_file(), f"there is no file {source} in {Path.cwd()}")
    name = path.stem
    while name in sys.modules or name in sys.stdlib_module_names:  # never shadow another module
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def import_attribute(name: str) -> Any:
    """Returns what module:Name or file.py:Name refers to, or None."""
    source, _, attribute = name.rpartition(":")
    return getattr(import_source(source), attribute, None) if source else None


@contextmanager
def explain_errors(message: str) -> Iterator[None]:
    """Turns a failed lookup or call into a UsageError. A bug in user code keeps its traceback."""
    try:
        yield
    except Exception as error:
        root = error.__cause__ or error
        missing = isinstance(root, ImportError) and root.name or ""
        if (module := re.sub(r"\W.*", "", missing).lower()) in EXTRA_BY_MODULE.keys() - {"pandas"}:
            raise UsageError(format_install_hint(module)) from None
        if isinstance(error, UsageError) or is_raised_by_user_code(error):
            raise
        cause = str(error).partition(" was raised from the environment creator")[0]
        raise UsageError(f"{message} ({type(error).__name__}: {cause})") from None


def is_registered_as(factory: Any, name: str) -> bool:
    """True if the factory's own package registers `name`. A user's Taxi is not Gymnasium's."""
    entry_points = (spec.entry_point for spec in gym.registry.values() if spec.name == name)
    modules = (getattr(entry_point, "__module__", entry_point) for entry_point in entry_points)
    package = getattr(factory, "__module__", getattr(factory, "__name__", "")).partition(".")[0]
    return any(re.split("[.:]", str(module))[0] == package for module in modules)


def explain_factory_errors(config: EnvConfig) -> AbstractContextManager[None]:
    return explain_errors(f"cannot make {config.env_id!r}; check --env-id and --env-kwargs")


def find_factory(config: EnvConfig) -> tuple[Callable[..., Any], bool]:
    """Returns the callable for --env-id, and whether it takes num_envs and makes a VectorEnv."""
    name = config.env_id.rpartition(":")[2]
    with explain_factory_errors(config):
        factory = config.env_factory or import_attribute(config.env_id)
        require(factory or not name.endswith(".py"), f"give --env-id as {name}:Name")
        if not factory or (not config.env_factory and is_registered_as(factory, name)):
            specs = [x for x in gym.registry.values() if name in (x.id, x.id.rpartition("-v")[0])]
            if specs and all(spec.entry_point is None for spec in specs):
                return partial(gym.make_vec, name), True
            return partial(gym.make, name, disable_env_checker=True), False
        if isinstance(factory, type) and issubclass(factory, gym.Env | VectorEnv):
            return factory, issubclass(factory, VectorEnv)
        return factory, "num_envs" in inspect.signature(factory).parameters


def make_env(config: EnvConfig, render: bool, num_envs: int | None = None) -> Any:
    """With `num_envs`, makes a batched simulator."""
    (factory, is_batched), kwargs = find_factory(config), dict(config.env_kwargs)
    if is_batched:
        require(num_envs, f"--env-workers does not apply to the batched {config.env_id}; drop it")
        kwargs["num_envs"] = num_envs
    with explain_factory_errors(config):
        parameters = inspect.signature(factory).parameters.values()
        if render and any(p.name == "render_mode" or p.kind is p.VAR_KEYWORD for p in parameters):
            kwargs["render_mode"] = "rgb_array"
        return require_env(factory(**kwargs), config.env_id, VectorEnv if is_batched else gym.Env)


def require_env(env: Any, name: str, kind: type = gym.Env) -> Any:
    if kind is gym.Env and isinstance(env, VectorEnv):
        env.close()
        raise UsageError(f"{name} returned a VectorEnv; give its factory a num_envs parameter")
    expected, prefix = ("Env", "") if kind is gym.Env else ("vector.VectorEnv", "single_")
    message = f"{name} returned {type(env).__name__}, not a gymnasium.{expected}"
    require(isinstance(env, kind), message)
    for attribute in (f"{prefix}observation_space", f"{prefix}action_space"):
        is_space = isinstance(getattr(env, attribute, None), gym.Space)
        require(is_space, f"{name} must set {attribute} to a gymnasium.spaces.Space")
    return env


class RenderRgb(gym.Wrapper):
    def render(self) -> Any:
        return spaces.convert_to_rgb(self.env.render())


def select_pixels(env: gym.Env, config: EnvConfig) -> gym.Env:
    """Applies --from-pixels, and unwraps an observation that is only a mask and one other entry."""
    if config.from_pixels:
        with explain_errors(
            f"--from-pixels needs {config.env_id} to render with render_mode='rgb_array'"
        ):
            return AddRenderObservation(RenderRgb(env), render_only=config.encoding != "multimodal")
    space = env.observation_space
    has_mask = isinstance(space, Dict) and len(space) == 2 and "action_mask" in space.spaces
    if has_mask and config.drops_mask_entry:
        (key,) = space.keys() - {"action_mask"}
        return TransformObservation(env, lambda obs: obs[key], space[key])
    return env


def refuse_images(space: gym.Space, config: EnvConfig) -> None:
    for leaf, _ in spaces.iterate_leaves(space):
        is_large = spaces.is_image(leaf) and math.prod(leaf.shape) > spaces.MAX_FLAT_IMAGE_SIZE
        require(
            config.is_saved_run or not is_large or spaces.is_category_grid(leaf),
            f"{config.env_id} returns images of shape {leaf.shape}; {config.hint}",
        )


def validate_spaces(env: gym.Env, config: EnvConfig) -> None:
    """Refuses a space that this kind of script cannot learn from, unless a saved run has it."""
    space: Any = env.observation_space
    if config.encoding == "vector":
        refuse_images(space, config)
    if config.encoding != "pixels":
        return
    if env.spec and env.spec.entry_point == ATARI_ENTRY_POINT and ":" not in config.env_id:
        require(config.env_factory, f"give the full Atari id, such as {env.spec.id}")
    require(
        spaces.is_image(space) and isinstance(env.action_space, Discrete),
        "this script needs uint8 (H, W) or (H, W, 3) images and Discrete actions, which "
        f"{config.env_id} does not have; {config.hint}",
    )
    require(
        config.is_saved_run or not spaces.is_category_grid(space),
        f"{config.env_id} returns a {space.shape} grid with values up to {space.high.max()}, which "
        f"resizing and grayscale conversion would destroy; {config.hint}",
    )
