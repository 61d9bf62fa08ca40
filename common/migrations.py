"""Brings a checkpoint of an earlier format to the current one, in place."""

import json
from collections.abc import Callable
from typing import Any

import torch

Checkpoint = dict[str, Any]
# DDPG's format-1 replay files do not record their dtypes.
FORMAT_1_DTYPES = {"ddpg_continuous": ("int64", "float32", "float32", "float32", "float32", "bool")}
FORMAT_1_NAMES = {
    "actor_critic_cartpole": {"obs_stats": "normalizer", "return_stats": "return_normalizer"},
    "curious_gan": dict(
        verdict="discriminator_head", whiten="whitener", seen="covariance", pixels="scaler"
    ),
    "dqn_rainbow": {"volume": "noise_scale"},
}
# The values with which a run was trained if it was saved before these flags existed.
IMPLIED_SETTINGS: dict[str, dict[str, Any]] = {
    "ppo_control": dict(optimizer="adam", target_kl=None, initial_std=1.0),
    "sac_continuous": dict(n_atoms=51, anneal_lr=False, anneal_entropy=False),
}


def rename_keys(state: dict[Any, Any], renames: dict[str, str]) -> None:
    """Renames the components of dotted keys, in nested dictionaries too."""
    for key, value in list(state.items()):
        if isinstance(value, dict):
            rename_keys(value, renames)
        if isinstance(key, str):
            state[".".join(renames.get(name, name) for name in key.split("."))] = state.pop(key)


def set_reward_statistics(checkpoint: Checkpoint, **statistics: float) -> None:
    checkpoint.setdefault("parts", {})["reward_scaler"] = {"statistics": statistics}


def migrate_actor_critic(checkpoint: Checkpoint) -> None:
    """Up to format 3 the value was mean + std * output. Now the rewards are divided by that std."""
    agent = checkpoint["agent"]
    count, mean, variance = (
        agent.pop(f"return_normalizer.{name}").item() for name in ("count", "mean", "variance")
    )
    agent["critic.5.bias"] += mean / (variance**0.5 or 1)
    set_reward_statistics(checkpoint, count=count, variance=variance)


def migrate_ppo(checkpoint: Checkpoint) -> None:
    parts = checkpoint.get("parts", {})
    if moments := parts.pop("scaler", None) or parts.get("reward_scaler"):
        statistics = {key.removeprefix("moments."): x.item() for key, x in moments.items()}
        set_reward_statistics(checkpoint, **statistics)


def migrate_retro(checkpoint: Checkpoint) -> None:
    """Its scale was the standard deviation alone."""
    migrate_ppo(checkpoint)
    if "parts" in checkpoint:
        statistics = checkpoint["parts"]["reward_scaler"]["statistics"]
        statistics["variance"] = max(statistics["variance"] - (statistics["mean"] / 10) ** 2, 0)


def migrate_ddpg(checkpoint: Checkpoint) -> None:
    checkpoint["args"]["normalize_reward"] = False
    set_reward_statistics(checkpoint)


def migrate_sac(checkpoint: Checkpoint) -> None:
    set_reward_statistics(checkpoint, max_return=checkpoint["agent"].pop("max_return").item())


def migrate_rainbow(checkpoint: Checkpoint) -> None:
    settings, parts = checkpoint["args"], checkpoint.get("parts", {})
    if checkpoint["format"] == 1:
        for weights in (checkpoint["agent"], parts.get("target", {})):
            weights.pop("support", None)  # v_min and v_max determine it
    if parts:  # the peak was a fraction of the support, and format 1 was trained at scale 1
        peak = float(parts.get("reward_scaler", {}).get("peak", 1))
        low, high = min(settings["v_min"], 0), max(settings["v_max"], 0)
        set_reward_statistics(checkpoint, min_return=peak * low, max_return=peak * high)


def migrate_curious_gan(checkpoint: Checkpoint) -> None:
    settings = checkpoint["args"]
    if checkpoint["format"] == 1:
        settings.setdefault("adaptation_steps", 0)
    if "MyWayHome" in settings["env_id"]:  # --spawn implies these two
        kwargs = json.loads(settings["env_kwargs"])
        kwargs.pop("spawn", None)
        if kwargs.get("available_buttons") == ["TURN_LEFT", "TURN_RIGHT", "MOVE_FORWARD"]:
            del kwargs["available_buttons"]
        settings["env_kwargs"] = json.dumps(kwargs)
    model = checkpoint.get("parts", {}).get("model")
    if model and "noise_weights" not in model:  # formats 1 and 2
        # Zero weights on the noise input give the deterministic generator that was saved.
        action_count = len(checkpoint["agent"]["actor.bias"])
        model["noise_weights"] = torch.zeros(action_count, len(model["generator.0.bias"]))
        indices = checkpoint["parts"]["model_optimizer"]["param_groups"][0]["params"]
        indices.append(len(indices))


MIGRATIONS: dict[str, Callable[[Checkpoint], None]] = {
    "actor_critic_cartpole": migrate_actor_critic,
    "curious_gan": migrate_curious_gan,
    "ddpg_continuous": migrate_ddpg,
    "dqn_rainbow": migrate_rainbow,
    "ppo_control": migrate_ppo,
    "ppo_multimodal": migrate_ppo,
    "ppo_retro": migrate_retro,
    "sac_continuous": migrate_sac,
}


def migrate_checkpoint(checkpoint: Checkpoint, args_class: Any) -> None:
    """A subclass of a script's Args gets that script's migration."""
    algorithms = [getattr(cls, "algorithm", "") for cls in args_class.__mro__]
    algorithm = next(filter(MIGRATIONS.get, algorithms), "")
    checkpoint["args"] = IMPLIED_SETTINGS.get(algorithm, {}) | checkpoint["args"]
    if checkpoint["format"] == 4:
        return
    parts = checkpoint.get("parts", {})
    if checkpoint["format"] == 1:
        checkpoint["args"]["action_masks"] = False
        for state in (checkpoint["agent"], *parts.values()):
            # Its Normalizer added 1e-8 to the variance at each call.
            state.update(
                {k: v.double() + 1e-8 for k, v in state.items() if k.endswith(".variance")}
            )
            rename_keys(state, FORMAT_1_NAMES.get(algorithm, {}))
    if any(part.get("state") for part in parts.values()):  # an optimiser has taken a step
        checkpoint["new_env"] = False
    if algorithm:
        MIGRATIONS[algorithm](checkpoint)
