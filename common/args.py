"""Parses and validates Args. An explicit value overrides a saved one, and that a preset."""

import dataclasses
import json
import math
import os
import re
import sys
from contextlib import nullcontext
from enum import Enum
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import numpy as np
import torch
import tyro
from typeguard import CollectionCheckStrategy, TypeCheckError, check_type

from .checkpoint import load_checkpoint
from .env_config import FACTORY_ID, RETRO_ID
from .errors import UsageError, exit_on_error, require
from .flags import Range, RunArgs, Scope, format_flag, get_flag_names
from .runtime import require_compiler, select_device, select_precision, select_thread_count
from .trust import require_trusted_settings

TRACKING_FLAGS = ("track", "wandb_project_name", "wandb_entity")
BUDGET_FLAGS = ("total_timesteps", "buffer_size")
RESERVED_INFO_KEYS = {"step", "seconds", "return", "length", "returns", "lengths", "mean", "std"}
RESERVED_INFO_KEYS |= {"clipped_returns", "checkpoint", "env_id", "greedy"}
RESERVED_INFO_KEYS |= {"levels", "success_rate"}


def parse_args[Args: RunArgs](
    cls: type[Args], presets: dict[str, dict[str, Any]] | None = None, argv: list[str] | None = None
) -> Args:
    """Parses and resolves `argv`. Without it, parses the command line and exits on an error."""
    cls.presets = presets or cls.presets
    description = (sys.modules[cls.__module__].__doc__ or "").partition("\n")[0]
    parsed = tyro.cli(cls, args=argv, description=description)
    words = sys.argv[1:] if argv is None else argv
    flags = {word.partition("=")[0].replace("_", "-") for word in words}
    names = get_flag_names(cls)
    typed = [name for name in names if flags & {format_flag(name), format_flag(f"no_{name}")}]
    defaults = {field.name: field.default for field in dataclasses.fields(cls)}
    for name in names:  # given under an alias
        if defaults[name] is not dataclasses.MISSING and getattr(parsed, name) != defaults[name]:
            typed += [] if dataclasses.is_dataclass(defaults[name]) else [name]
    with exit_on_error() if argv is None else nullcontext():
        args = resolve_args(cls(**{name: getattr(parsed, name) for name in typed}))
    for name in names:  # --extra.coef changes one field of a nested dataclass, and keeps the others
        if any(flag.startswith(f"{format_flag(name)}.") for flag in flags):
            setattr(args, name, getattr(tyro.cli(cls, args=argv, default=args), name))
    return args


def resolve_args[Args: RunArgs](given: Args, env_factory: Any = None) -> Args:
    """Returns a validated copy with the preset and saved settings applied, and no `auto` left."""
    cls, env_factory = type(given), env_factory or given.env_factory
    explicit = {k: v for k, v in get_settings(given).items() if given.is_explicit(k)}
    if env_factory and not FACTORY_ID.fullmatch(explicit.get("env_id", "")):
        label = explicit.get("env_id", getattr(env_factory, "__name__", "callable"))
        explicit["env_id"] = f"factory({label})"
    if given.resume_if_exists and not given.resume:
        require(given.run_dir, "--resume-if-exists needs --run-dir")
        if Path(explicit["run_dir"], "checkpoint.pt").exists():
            explicit.update(resume=explicit["run_dir"], run_dir=None, init_from=None)
    args = create_args(cls, explicit, env_factory)
    sources = [run for run in (args.resume, args.init_from, args.evaluate) if run is not None]
    require(len(sources) <= 1, "give only one of --resume, --init-from and --evaluate")
    inherited = inherit_settings(args, load_checkpoint(sources[0], cls)) if sources else {}
    vars(args).update(inherited)
    settings = convert_to_plain(args.get_defaults() | inherited | explicit)
    settings["env_id"], settings["env_kwargs"] = args.env_id, args.env_kwargs
    args = create_args(cls, settings, env_factory)
    state = vars(args)
    step_limit = min(args.total_timesteps, state.get("buffer_size", math.inf))
    has_new_budget = not sources or (args.init_from and explicit.keys() & BUDGET_FLAGS)
    if has_new_budget and "learning_starts" in state.keys() - explicit.keys():
        state["learning_starts"] = min(state["learning_starts"], step_limit // 10)
    state["implicit"] = {name: None for name in get_flag_names(cls) if name not in explicit}
    state.update({name: value for name, value in vars(given).items() if name not in state})

    require(not (args.resume and args.run_dir), "--resume writes to its own run; drop --run-dir")
    require(
        not (args.run_dir and explicit.get("exp_name")), "give --run-dir or --exp-name, not both"
    )
    require(
        args.eval_episodes or not (args.evaluate or args.render or args.capture_video),
        "--evaluate, --render and --capture-video need --eval-episodes 1 or more",
    )
    has_workers = args.env_workers or RETRO_ID.fullmatch(args.env_id)
    args.reject_inactive_flags(has_workers, "--env-workers", "env_timeout")
    require(not (args.track and args.evaluate), "--track logs training; drop it with --evaluate")
    args.reject_inactive_flags(args.track, "--track", "wandb_project_name", "wandb_entity")
    reserved = RESERVED_INFO_KEYS.intersection(args.info_keys)
    require(not reserved, f"--info-keys cannot log {reserved}: the run's files use that name")
    args.validate_args()
    require(
        state.get("learning_starts", 0) < step_limit,
        "no update would run; set --learning-starts below --total-timesteps and --buffer-size",
    )
    state["device"] = select_device(args.device)
    state["num_threads"] = args.num_threads or select_thread_count(args)
    if state.get("precision") == "auto":
        state["precision"] = select_precision(args.device)
    if state.get("graphs"):
        require_compiler("--graphs")
    state["implicit"] = {name: state[name] for name in args.implicit}
    return args


def inherit_settings(args: RunArgs, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Returns the saved values that replace those in `args`, and refuses invalid changes."""
    cls = type(args)
    names = {*get_flag_names(cls)} - {*get_flag_names(cls, Scope.LOCAL)}
    saved = create_args(cls, {k: v for k, v in checkpoint["args"].items() if k in names})
    if not args.init_from and args.env_factory and FACTORY_ID.fullmatch(saved.env_id):
        args.env_id = saved.env_id  # the callable may have another name
    inherited = {name for name in names if not args.is_explicit(name)}
    if args.evaluate:
        inherited -= {"eval_episodes", "greedy"}
    if not (args.resume and checkpoint["is_signed"]):  # uploads need this user's consent
        inherited -= set(TRACKING_FLAGS)
    if "env_id" not in inherited and args.env_id != saved.env_id:
        inherited -= set(get_flag_names(cls, Scope.ENV))
    values = {name: getattr(saved, name) for name in inherited}
    if RETRO_ID.fullmatch(saved.env_id) and RETRO_ID.fullmatch(values.get("env_id", args.env_id)):
        # The buttons and rules of a console game carry over to another level.
        rules = {k: v for k, v in json.loads(saved.env_kwargs).items() if k != "state"}
        kwargs = rules | json.loads(values.get("env_kwargs", args.env_kwargs))
        values["env_kwargs"] = json.dumps(kwargs, sort_keys=True)
    merged = dataclasses.replace(args, **values)
    if not checkpoint["is_signed"]:
        require_trusted_settings(args, merged)

    fixed = {"preset", *args.network_flags}
    if args.resume:
        fixed |= set(args.resume_flags)
        if args.resume_if_exists:  # other settings mean another experiment
            fixed |= names - {*get_flag_names(cls, Scope.EXECUTION), "total_timesteps"} | {"seed"}
    elif args.evaluate:
        fixed |= names - {*get_flag_names(cls, Scope.EVALUATION), *TRACKING_FLAGS}
    for name in sorted(filter(args.is_explicit, fixed & names)):
        value = getattr(saved, name)
        message = f"{format_flag(name)} is {value} in that run; drop the flag"
        require(getattr(args, name) == value, message)
    require(
        not args.resume or merged.get_env_config().env_kwargs == saved.get_env_config().env_kwargs,
        f"--env-kwargs is {saved.env_kwargs} in that run and cannot change",
    )
    return values


def get_settings(args: RunArgs) -> dict[str, Any]:
    """The flags' values, as checkpoints and args.json hold them."""
    return convert_to_plain({name: getattr(args, name) for name in get_flag_names(type(args))})


def convert_to_plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, dict):
        return {key: convert_to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(convert_to_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return convert_to_plain(value.tolist())
    if isinstance(value, os.PathLike | torch.device):
        return str(value)
    return value.name if isinstance(value, Enum) else value


def convert_to_type(value: Any, hint: Any) -> Any:
    """The inverse of convert_to_plain. A value that does not fit `hint` is returned unchanged."""
    origin, parameters = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return value if value is None else convert_to_type(value, parameters[0])
    if isinstance(value, tuple) and (origin or hint) in (list, tuple):
        item_hint = parameters[0] if origin is list or ... in parameters else Any
        return (origin or hint)(convert_to_type(item, item_hint) for item in value)
    if isinstance(value, dict) and isinstance(hint, type) and dataclasses.is_dataclass(hint):
        hints = get_type_hints(hint)
        return hint(**{k: convert_to_type(v, hints[k]) for k, v in value.items() if k in hints})
    if isinstance(value, str) and isinstance(hint, type) and issubclass(hint, Path | Enum):
        return hint.__members__.get(value, value) if issubclass(hint, Enum) else hint(value)
    is_integer = hint is int and isinstance(value, float) and value.is_integer()
    return int(value) if is_integer else value  # such as 1e6


def create_args[Args: RunArgs](
    cls: type[Args], settings: dict[str, Any], env_factory: Any = None
) -> Args:
    """Converts plain `settings` to their fields' types, and checks them against the annotations."""
    hints, annotations = get_type_hints(cls), get_type_hints(cls, include_extras=True)
    values = {name: convert_to_type(value, hints[name]) for name, value in settings.items()}
    for name, given in values.items():
        flag, annotation = format_flag(name), annotations[name]
        try:
            check_type(
                given, hints[name], collection_check_strategy=CollectionCheckStrategy.ALL_ITEMS
            )
        except TypeCheckError:
            type_name = re.sub(r"typing\.|<class '|'>", "", str(hints[name]))
            raise UsageError(f"{flag} must be {type_name}, not {given!r}") from None
        for value in given if isinstance(given, list | tuple) else [given]:
            if isinstance(value, int | float):
                require(abs(value) < math.inf, f"{flag} must be finite, not {value}")
                for low, high, description in find_ranges(annotation):
                    require(low <= value <= high, f"{flag} must be {description}, not {value}")
    if "env_kwargs" in values:
        try:
            values["env_kwargs"] = json.dumps({**json.loads(values["env_kwargs"])}, sort_keys=True)
        except (ValueError, TypeError):
            raise UsageError("""--env-kwargs must be a JSON object, like '{"size": 5}'""") from None
    return cls(**values, env_factory=env_factory, is_resolved=True)


def find_ranges(hint: Any) -> list[Range]:
    """Also finds that of Count in `Count | None` and in `tuple[Count, ...]`."""
    return [hint] if isinstance(hint, Range) else sum(map(find_ranges, get_args(hint)), [])


def require_even_minibatches(
    step_count: int, num_minibatches: int, sequence_length: int = 1
) -> None:
    require(
        step_count % (num_minibatches * sequence_length) == 0 and step_count >= 2 * num_minibatches,
        f"--num-minibatches {num_minibatches} must split --num-envs x --num-steps = {step_count} "
        "into equal parts of 2 or more steps"
        + f", and of whole sequences of {sequence_length}"
        * (sequence_length > 1),
    )
