"""Finds the training script of a saved run."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from common.errors import require

# A checkpoint is untrusted input, so its `algorithm` may select only one of these modules.
SCRIPT_NAMES = (
    "a3c_shared",
    "actor_critic_cartpole",
    "curious_gan",
    "ddpg_continuous",
    "dqn_rainbow",
    "ppo_atari",
    "ppo_control",
    "ppo_multimodal",
    "ppo_retro",
    "sac_continuous",
)


def find_script(run: str | Path, script: str | Path | None = None) -> ModuleType:
    """Returns the module that defines the `Args` and `Agent` of `run`, a directory or a .pt file.

    `script` is the user's --script: the path of a .py file, which is imported in place of ours.
    """
    # Deferred, because these import torch, which the sweep does not need.
    from common.checkpoint import read_checkpoint
    from common.envs.registry import import_source

    algorithm = read_checkpoint(run)["algorithm"]
    if script is None:
        require(
            algorithm in SCRIPT_NAMES,
            f"{run} has the algorithm {algorithm!r}, which is not a PlainRL script; "
            "add --script FILE.py",
        )
        return importlib.import_module(algorithm)

    require(Path(script).suffix == ".py", f"--script takes a .py file, not {str(script)!r}")
    sys.path.append(str(Path(script).resolve().parent))  # for the modules beside it
    module = import_source(str(script))
    require(
        hasattr(module, "Args") and hasattr(module, "Agent"),
        f"--script {script} must define Args and Agent",
    )
    script_algorithm = getattr(module.Args, "algorithm", None)
    require(
        script_algorithm == algorithm,
        f"{run} has the algorithm {algorithm!r}, but --script {script} has {script_algorithm!r}",
    )
    return module
