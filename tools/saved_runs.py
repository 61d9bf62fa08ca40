"""Loads the policy of a saved run, for export.py and serve.py."""

from dataclasses import dataclass, fields
from pathlib import Path
from types import ModuleType
from typing import Any

from common.policy import Policy, load_policy

from .scripts import find_script


@dataclass(kw_only=True)
class RunOptions:
    script: Path | None = None  # the file that trained the run, if it is not a PlainRL script
    env_id: str | None = None  # confirms the environment of a run that you did not train
    env_kwargs: str | None = None  # likewise
    env_wrappers: tuple[str, ...] | None = None  # likewise
    test_levels: str | None = None  # likewise

    def get_env_settings(self) -> dict[str, Any]:
        names = [field.name for field in fields(RunOptions) if field.name != "script"]
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


def load_run(run: Path, options: RunOptions) -> tuple[ModuleType, Policy]:
    script = find_script(run, options.script)
    return script, load_policy(run, script.Agent, **options.get_env_settings())
