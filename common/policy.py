"""A trained agent on raw observations, without its simulator. Training does not import this."""

import copy
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from .args import create_args, resolve_args
from .checkpoint import get_checkpoint_path, load_checkpoint, load_weights
from .envs import make_envs
from .envs.masks import flatten_mask, get_choice_sizes
from .envs.spaces import is_image, make_encoder
from .envs.vector import AgentVectorEnv, stack_observations
from .errors import UsageError, require
from .flags import Scope, get_flag_names
from .runtime import compile_function, configure_runtime, require_compiler

State = dict[str, np.ndarray] | None  # the recurrent state and frame stacks of one episode
ANY_FRAME = gym.Space(dtype=np.uint8)  # uint8 (H, W, 3) of any size, from Doom or a console
FLOAT32_MAX = float(np.finfo(np.float32).max)


class Interface(NamedTuple):
    """The content of AgentVectorEnv.serialize_interface."""

    observation_space: Any
    native_observation_space: Any
    action_space: Any
    max_mean_reward: float
    clips_rewards: bool
    frame_skip: int
    has_masks: bool


def deserialize_space(content: dict[str, Any] | None) -> Any:
    if content is None:
        return None
    kind, shape, dtype = content["type"], content.get("shape", ()), content.get("dtype")
    parts = list(map(deserialize_space, content.get("spaces", ())))
    if kind == "Dict":
        return Dict(list(zip(content["keys"], parts, strict=True)))
    if kind == "Tuple":
        return Tuple(parts)
    if kind == "Box":
        return Box(*(np.full(shape, content[name], dtype) for name in ("low", "high")), dtype=dtype)
    if kind == "Discrete":
        return Discrete(content["n"], start=content["start"], dtype=dtype)
    if kind == "MultiDiscrete":
        nvec, start = (np.full(shape, content[name]) for name in ("nvec", "start"))
        return MultiDiscrete(nvec, dtype, start=start)
    if kind == "MultiBinary":
        return MultiBinary(shape[0] if len(shape) == 1 else shape)
    return gym.Space()


def deserialize_interface(content: dict[str, Any]) -> Interface:
    values = {name: content[name] for name in Interface._fields}
    return Interface(
        **{k: deserialize_space(v) if k.endswith("_space") else v for k, v in values.items()}
    )


def validate_input(space: Any, value: Any, name: str) -> Any:
    """Returns `value` with arrays as its leaves. As in training, a Box's bounds are not checked."""
    if space.dtype is None:  # a container, or a space that the encoder ignores
        if isinstance(space, Dict):
            keys = [key for key, part in space.spaces.items() if type(part) is not gym.Space]
            if not isinstance(value, Mapping) or not all(key in value for key in keys):
                found = [*value] if isinstance(value, Mapping) else type(value).__name__
                raise UsageError(f"{name} must be a dict with the keys {keys}, not {found}")
            return {k: validate_input(space[k], value[k], f"{name}[{k!r}]") for k in keys}
        if isinstance(space, Tuple):
            is_valid = isinstance(value, tuple | list | np.ndarray) and len(value) == len(space)
            require(is_valid, f"{name} must be a tuple of length {len(space)}")
            return tuple(validate_input(s, value[i], f"{name}[{i}]") for i, s in enumerate(space))
        return value
    require(not has_text(value), f"{name} contains text; expected numbers")  # NumPy would pad it
    try:
        array = np.asarray(value)
    except ValueError:
        raise UsageError(f"{name} has rows of different lengths; expected an array") from None
    if space is ANY_FRAME:
        if array.shape[2:] != (3,) or not array.size:
            raise UsageError(f"{name} has shape {array.shape}; expected (height, width, 3)")
    elif array.shape != space.shape:
        if {array.shape, space.shape} != {(), (1,)}:
            hint = "; use predict_batch for a batch" * (array.shape[1:] == space.shape)
            raise UsageError(f"{name} has shape {array.shape}; expected {space.shape}{hint}")
        array = array.reshape(space.shape)
    kind = array.dtype.kind
    if kind not in "biuf" or (kind in "bf" and (space is ANY_FRAME or is_image(space))):
        raise UsageError(f"{name} has dtype {array.dtype}; expected {space.dtype}")
    if kind == "f" and not float(np.abs(array).max(initial=0)) <= FLOAT32_MAX:
        raise UsageError(f"{name} contains NaN or a value that is infinite in float32")
    if array.dtype != space.dtype and space.dtype.kind != "f":
        with np.errstate(invalid="ignore"):
            converted = array.astype(space.dtype)
        is_exact = (converted == array).all()
        require(is_exact, f"{name} has {array.dtype} values that do not fit {space.dtype}")
        return converted
    return array


def has_text(value: Any) -> bool:
    return any(map(has_text, value)) if isinstance(value, list | tuple) else isinstance(value, str)


def has_finite_leaves(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(has_finite_leaves, value.values() if isinstance(value, dict) else value))
    return value is None or bool(np.isfinite(value).all())


def split_batch(batch: Any, has_tuple_rows: bool = True) -> list[Any]:
    """Returns the rows of a sequence, or of a vector env's dict or tuple of arrays."""
    if isinstance(batch, Mapping):
        return [dict(zip(batch, row, strict=True)) for row in split_batch((*batch.values(),))]
    if has_tuple_rows and isinstance(batch, tuple) and not all(isinstance(x, str) for x in batch):
        parts = list(map(split_batch, batch))
        require(len(set(map(len, parts))) == 1, "the entries of the batch differ in length")
        return list(zip(*parts, strict=True))
    require(np.iterable(batch), f"predict_batch takes a list or an array of rows, not {batch!r}")
    return list(batch)


class Policy:
    """Holds no episode state, so any number of episodes and threads can share one."""

    def __init__(
        self, agent_class: Any, args: Any, interface: Interface, weights: Any, trace: bool
    ) -> None:
        space = interface.observation_space
        native_space = interface.native_observation_space
        self.args, self.frame_skip = args, interface.frame_skip
        self.action_space = interface.action_space
        self.has_masks = interface.has_masks  # whether the training env had them
        self.choice_sizes = (
            get_choice_sizes(self.action_space) if args.supports_action_masks else []
        )
        self.conversion = None
        if space is not None and native_space is not None:
            from .envs.envpool import get_conversion

            self.conversion = get_conversion(native_space)
        config = args.get_env_config()
        self.encoder = make_encoder(config, space)
        space = getattr(self.encoder, "input_space", space)  # without the entries that it ignores
        self.observation_space = next(s for s in (native_space, space, ANY_FRAME) if s is not None)

        envs = AgentVectorEnv(1, self.encoder.agent_space, self.action_space, 0, config)
        envs.metadata.update({k: v for k, v in interface._asdict().items() if k in envs.metadata})
        envs.closed = True
        self.decoder, self.lock = envs.decoder, threading.Lock()
        self.agent = self.sampling_agent = agent_class(envs, args).eval().requires_grad_(False)
        load_weights(self.agent, weights)
        if hasattr(args, "greedy"):  # an Agent reads this flag at construction
            sampling_args = copy.copy(args)
            sampling_args.greedy = False
            self.sampling_agent = agent_class(envs, sampling_args).eval()
            self.sampling_agent.load_state_dict(self.agent.state_dict(), assign=True)

        agent_space = self.encoder.agent_space
        zeros = gym.vector.utils.create_empty_array(agent_space, 1)
        obs = list(map(torch.from_numpy, self.list_entries(zeros)))
        with torch.no_grad():
            _, memory = self.call_agent(self.agent, None, None, *obs)
        self.state_space = Dict()
        self.initial_memory, self.frame_keys = None, {}
        if memory is not None and memory.numel():
            self.initial_memory = np.zeros(memory.shape[1:], np.float32)
            self.state_space["memory"] = Box(-np.inf, np.inf, self.initial_memory.shape, np.float32)
        parts = agent_space.spaces if isinstance(agent_space, Dict) else {None: agent_space}
        for key, part in parts.items():
            stack_sizes = getattr(self.encoder, "stack_sizes", {})
            if stack_sizes.get(key, config.frame_stack) > 1:
                self.frame_keys[name := "frames" if key is None else f"frames.{key}"] = key
                self.state_space[name] = part
        self.call_greedy = compile_function(self.call_agent, "cpu") if trace else self.call_agent

    def predict(
        self, obs: Any, state: State = None, action_mask: Any = None, deterministic: bool = True
    ) -> tuple[Any, State]:
        """Returns the action for env.step, and the next call's `state`. None starts an episode."""
        actions, states = self.predict_rows(
            [self.encode_row(obs, state, action_mask)], deterministic
        )
        return actions[0], states[0]

    def predict_batch(
        self,
        obs: Any,
        states: Sequence[State] | None = None,
        action_masks: Any = None,
        deterministic: bool = True,
    ) -> tuple[Any, list[State]]:
        """`predict` on each row of `obs`. Set states[i] to None when episode i ends."""
        rows = split_batch(obs, isinstance(self.observation_space, Tuple))
        require(rows, "the batch is empty")
        states = [None] * len(rows) if states is None else states
        require(isinstance(states, Sequence), "states must be a list with one state per row")
        masks = [None] * len(rows) if action_masks is None else action_masks
        masks = split_batch(masks, isinstance(self.action_space, Tuple))
        require(
            len(rows) == len(states) == len(masks),
            f"got {len(rows)} observations, {len(states)} states and {len(masks)} action masks",
        )
        return self.predict_rows(list(map(self.encode_row, rows, states, masks)), deterministic)

    def encode_row(self, obs: Any, state: State, mask: Any) -> tuple[Any, Any, Any]:
        """Validates the inputs, and returns the agent's observation, memory and mask."""
        space = self.observation_space
        if isinstance(obs, dict) and "action_mask" in obs:
            if mask is None and self.args.action_masks and self.choice_sizes:
                mask = obs["action_mask"]
            if len(obs) == 2 and "action_mask" not in getattr(space, "spaces", ()):
                (key,) = obs.keys() - {"action_mask"}  # unwrapped, as in registry.select_pixels
                obs = obs if key in getattr(space, "spaces", ()) else obs[key]
        obs = validate_input(space, obs, "obs")
        if self.conversion:
            obs = self.conversion[0](obs)
        memory, previous = self.initial_memory, None
        if state is not None:
            if not isinstance(state, Mapping) or state.keys() != self.state_space.keys():
                raise UsageError("state must be None, or the state that this policy last returned")
            state = validate_input(self.state_space, state, "state")
            frames = {key: state[name] for name, key in self.frame_keys.items()}
            memory, previous = state.get("memory"), frames.get(None, frames or None)
        require(
            mask is not None or not self.has_masks,
            "this policy was trained with action masks; pass the environment's as action_mask",
        )
        mask = None if mask is None else self.encode_mask(mask)
        return self.encoder.encode_observation(obs, previous), memory, mask

    def encode_mask(self, mask: Any) -> np.ndarray:
        sizes = self.choice_sizes
        if not sizes:
            raise UsageError(
                f"{self.args.algorithm} cannot apply action_mask to {self.action_space}"
            )
        try:
            is_finite = has_finite_leaves(mask)
            mask = flatten_mask(self.action_space, mask)
        except (TypeError, ValueError):
            is_finite = False
        require(is_finite, "action_mask must be booleans: flat, or nested like the action space")
        require(len(mask) == sum(sizes), f"action_mask has {len(mask)} entries, not {sum(sizes)}")
        has_options = np.logical_or.reduceat(mask, np.cumsum([0, *sizes[:-1]])).all()
        require(has_options, "action_mask allows no action")
        return mask

    def predict_rows(self, rows: list[Any], deterministic: bool) -> tuple[Any, list[State]]:
        observations, memories, masks = zip(*rows, strict=True)
        memory = None if self.initial_memory is None else np.array(memories, np.float32)
        mask = None
        if any(row is not None for row in masks):
            mask = np.array([flatten_mask(self.action_space, row) for row in masks])
        arrays = memory, mask, *self.list_entries(stack_observations(observations))
        tensors = [None if x is None else torch.from_numpy(x) for x in arrays]
        with self.lock, torch.no_grad():  # the agent holds the recurrent state
            if deterministic:
                action, new_memory = self.call_greedy(self.agent, *tensors)
            else:
                action, new_memory = self.call_agent(self.sampling_agent, *tensors)
        states: list[Any] = [None] * len(rows)
        if self.state_space.spaces:
            for index, obs in enumerate(observations):
                states[index] = {} if memory is None else {"memory": new_memory[index].numpy()}
                for name, key in self.frame_keys.items():
                    states[index][name] = obs if key is None else obs[key]
        return self.decoder.decode_actions(action.numpy()), states

    def list_entries(self, obs: Any) -> list[Any]:
        return [obs[key] for key in self.encoder.agent_space] if isinstance(obs, dict) else [obs]

    def call_agent(self, agent: Any, memory: Any, mask: Any, *obs: Any) -> tuple[Any, Any]:
        """agent.act as a function of tensors. Returns the actions and the new memory."""
        space = self.encoder.agent_space
        inputs = [dict(zip(space, obs, strict=True)) if isinstance(space, Dict) else obs[0]]
        agent.memory = memory
        return agent.act(*inputs, *([] if mask is None else [mask])), agent.memory


def get_args_class(agent_class: Any) -> Any:
    """Returns the `Args` of the script that defines `agent_class`, or one of its base classes."""
    for cls in getattr(agent_class, "__mro__", ()):
        namespace = getattr(sys.modules.get(cls.__module__), "__dict__", None)
        namespace = namespace or getattr(vars(cls).get("__init__"), "__globals__", {})
        args_class = namespace.get("Args")
        if hasattr(agent_class, "act") and hasattr(args_class, "algorithm"):
            return args_class
    name = getattr(agent_class, "__name__", f"an instance of {type(agent_class).__name__}")
    raise UsageError(f"expected a script's Agent class, not {name}")


def load_policy(
    path: str | Path, agent_class: Any, trace: bool = False, **env_settings: Any
) -> Policy:
    """Loads a run directory or a .pt file, to act on the CPU in float32.

    With `trace`, a deterministic `predict` runs `act` through torch.compile.
    A format-1 run does not record its spaces, so its environment is made once. `env_settings` are
    the fields of Args, such as env_id and env_kwargs, that --evaluate would need for that.
    """
    args_class, path = get_args_class(agent_class), get_checkpoint_path(path)
    checkpoint = load_checkpoint(path, args_class)
    if trace:
        require_compiler("trace=True")
    names = set(get_flag_names(args_class))
    local = dict(device="cpu", num_threads=1, precision="float32", greedy=True)
    local = {name: value for name, value in local.items() if name in names}
    env_names = get_flag_names(args_class, Scope.ENV | Scope.IMPORT)
    unknown = env_settings.keys() - {*env_names, "env_factory"}
    require(
        not unknown, f"{sorted(unknown)} are not environment settings of {args_class.algorithm}"
    )
    try:
        names -= set(get_flag_names(args_class, Scope.LOCAL))
        saved = {k: v for k, v in checkpoint["args"].items() if k in names}
        args = create_args(args_class, saved | local)
        args.implicit |= {name: getattr(args, name) for name in saved}  # not given by the caller
        weights, interface = dict(checkpoint["agent"]), checkpoint.get("interface")
        interface = None if interface is None else deserialize_interface(interface)
    except (AttributeError, LookupError, TypeError, ValueError, UsageError) as error:
        raise UsageError(f"{path} is damaged; try another, such as best.pt ({error!r})") from None
    with configure_runtime(args), torch.inference_mode(False):
        if interface is None:
            env_args = resolve_args(args_class(evaluate=str(path), **local, **env_settings))
            with make_envs(env_args, 1) as envs:
                interface = deserialize_interface(envs.serialize_interface())
        return Policy(agent_class, args, interface, weights, trace)
