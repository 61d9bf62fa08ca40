"""Records a recurrent agent's hidden states, and quantities of its environment, over episodes."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from common.envs.vector import AgentVectorEnv
from common.errors import UsageError, require
from common.runtime import derive_seed


class Recording(NamedTuple):
    """One row per step. A row's hidden state has consumed that step's observation."""

    episode: np.ndarray  # (N,)
    step: np.ndarray  # (N,) within the episode
    hidden_state: np.ndarray  # (N, M)
    untrained_hidden_state: np.ndarray  # (N, M) on the same observations
    observation: np.ndarray  # (N, D) the vector parts; images are omitted
    action: np.ndarray  # (N, A) in the agent's units
    value: np.ndarray  # (N,) the critic's estimate
    quantities: dict[str, np.ndarray]  # (N,) each, before the action; NaN where unavailable


def flatten_to_numpy(tensors: Any) -> np.ndarray:
    """Concatenates a tensor, or a tuple or dict of them. Integer dtypes are preserved."""
    return torch.cat([tensor.flatten() for tensor in tree_leaves(tensors)]).cpu().numpy()


def select_vector_parts(obs: Any) -> np.ndarray:
    arrays = [x[0] for x in tree_leaves(obs) if x.ndim == 2 and x.dtype.kind == "f"]
    return np.concatenate([np.empty(0), *arrays])


def get_adapters(envs: AgentVectorEnv) -> list[Any]:
    """Empty unless the backend holds Gymnasium environments in this process."""
    return getattr(getattr(envs, "group", None), "adapters", [])


def read_quantity(name: str, envs: AgentVectorEnv, info: dict[str, Any]) -> Any:
    """Looks in the info, and then in the environment's attributes. None if it is in neither."""
    env_info = info["env_infos"][0] if "env_infos" in info else {}
    if name in env_info:
        return env_info[name]
    if isinstance(info.get(name), np.ndarray) and "env_infos" not in info:  # a native vector env
        return info[name][0]
    for adapter in get_adapters(envs):
        if adapter.env.has_wrapper_attr(name):
            return adapter.env.get_wrapper_attr(name)
    return None


def split_components(name: str, value: Any) -> dict[str, float]:
    """Returns {name: value} for a number, and {"name[0]": ..., "name[1]": ...} for an array."""
    try:
        array = np.asarray(value, float)
    except (TypeError, ValueError):
        raise UsageError(
            f"--probe {name} must be a number or an array, not {type(value).__name__}"
        ) from None
    if array.size == 1:
        return {name: array.item()}
    require(array.size <= 256, f"--probe {name} has {array.size:,} elements; the maximum is 256")
    return {f"{name}[{index}]": number for index, number in enumerate(array.ravel().tolist())}


def compute_value(agent: Any, actor_input: torch.Tensor) -> float:
    """`act` does not return the value, but the critic takes the same features as the actor."""
    output = agent.critic(actor_input)
    return (agent.value_head(output) if hasattr(agent, "value_head") else output).item()


@torch.no_grad()
def record_episodes(
    agent: Any,
    untrained_agent: Any,
    envs: AgentVectorEnv,
    names: Sequence[str],
    episode_count: int,
    max_steps: int,
    seed: int,
) -> Recording:
    """`agent` acts in the single environment of `envs`, and `untrained_agent` only observes."""
    for adapter in get_adapters(envs):
        adapter.info_keys.update(names)
    convert_to_tensor = partial(torch.as_tensor, device=next(agent.parameters()).device)
    rows, quantity_rows, actor_inputs = [], [], []
    with agent.actor.register_forward_pre_hook(lambda _, inputs: actor_inputs.append(inputs[0])):
        for episode in range(episode_count):
            obs, info = envs.reset(seed=derive_seed(seed, episode))
            agent.memory = untrained_agent.memory = None
            episode_return = 0.0
            for step in range(max_steps):
                quantities: dict[str, float] = {}
                for name in names:
                    counters = {"step": step, "return": episode_return}
                    value = counters[name] if name in counters else read_quantity(name, envs, info)
                    if value is not None:
                        quantities |= split_components(name, value)
                quantity_rows.append(quantities)

                inputs = [obs, info["action_mask"]] if info["action_mask"].size else [obs]
                inputs = tree_map(convert_to_tensor, inputs)
                action = agent.act(*inputs)
                untrained_agent.act(*inputs)
                states = map(flatten_to_numpy, (agent.memory, untrained_agent.memory))
                value = compute_value(agent, actor_inputs.pop())
                observation = select_vector_parts(obs)
                rows.append((episode, step, *states, observation, flatten_to_numpy(action), value))

                obs, _, _, _, info = envs.step(action.cpu().numpy())
                episode_return += float(info["score"][0])
                if info["was_reset"][0]:
                    break
    keys = dict.fromkeys(key for row in quantity_rows for key in row)
    columns = {key: np.array([row.get(key, np.nan) for row in quantity_rows]) for key in keys}
    return Recording._make([*map(np.array, zip(*rows, strict=True)), columns])
