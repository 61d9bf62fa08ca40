"""What the scripts share. docs/extending.md describes each name, which is imported on first use."""
# ruff: noqa: F401

import importlib
from typing import TYPE_CHECKING, Any

NAMES_BY_MODULE = {
    "args": "parse_args require_even_minibatches",
    "envs": "has_images make_envs select_backend",
    "envs.doom_map": "make_visit_map",
    "envs.levels": "LevelLogger evaluate_levels is_procgen validate_test_levels",
    "envs.masks": "get_choice_sizes",
    "envs.spaces": "iterate_leaves require_actions",
    "errors": "DivergenceError UsageError require",
    "evaluation": "Result evaluate_checkpoint evaluate_policy load_agent",
    "flags": "Count EpisodeCount Fraction Natural NonNegative PixelArgs Positive "
    "Precision RunArgs Scope ScreenSize Size StackSize",
    "layers": "ActionScaler FlattenPixels Normalizer PixelScaler ToFloat32 apply_action_mask "
    "count_features init_orthogonal make_normalizer",
    "learners": "LearnerPool",
    "optim": "Muon share_optimizer_state",
    "policy": "load_policy",
    "recurrent": "unroll_gru",
    "rewards": "RewardScaler",
    "run": "Run",
    "runtime": "accelerate_rollout compile_if_enabled derive_seed require_memory run_command",
    "startup": "prepare_run",
}
__all__ = " ".join(NAMES_BY_MODULE.values()).split()

if TYPE_CHECKING:  # the same names, for editors and type checkers
    from .args import parse_args, require_even_minibatches
    from .envs import has_images, make_envs, select_backend
    from .envs.doom_map import make_visit_map
    from .envs.levels import LevelLogger, evaluate_levels, is_procgen, validate_test_levels
    from .envs.masks import get_choice_sizes
    from .envs.spaces import iterate_leaves, require_actions
    from .errors import DivergenceError, UsageError, require
    from .evaluation import Result, evaluate_checkpoint, evaluate_policy, load_agent
    from .flags import (
        Count,
        EpisodeCount,
        Fraction,
        Natural,
        NonNegative,
        PixelArgs,
        Positive,
        Precision,
        RunArgs,
        Scope,
        ScreenSize,
        Size,
        StackSize,
    )
    from .layers import (
        ActionScaler,
        FlattenPixels,
        Normalizer,
        PixelScaler,
        ToFloat32,
        apply_action_mask,
        count_features,
        init_orthogonal,
        make_normalizer,
    )
    from .learners import LearnerPool
    from .optim import Muon, share_optimizer_state
    from .policy import load_policy
    from .recurrent import unroll_gru
    from .rewards import RewardScaler
    from .run import Run
    from .runtime import (
        accelerate_rollout,
        compile_if_enabled,
        derive_seed,
        require_memory,
        run_command,
    )
    from .startup import prepare_run
else:

    def __getattr__(name: str) -> Any:
        for module, names in NAMES_BY_MODULE.items():
            if name in names.split():
                return getattr(importlib.import_module(f".{module}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
