"""The flags that all scripts share. An explicit value overrides a saved one, and that a preset."""

import dataclasses
import json
import math
import os
import re
import sys
from contextlib import nullcontext
from dataclasses import InitVar, dataclass
from types import NoneType, UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Self,
    Union,
    get_args,
    get_origin,
)

import numpy as np
import torch
import tyro
from tyro.conf import Suppress

from common.checkpoint import load_checkpoint
from common.env_ids import FACTORY_ID, RETRO_ID
from common.errors import UsageError, exit_on_error, require
from common.runtime import count_available_cores, select_device, select_precision
from common.trust import has_own_signature, require_trusted_settings


class Range(NamedTuple):
    low: float
    high: float
    description: str


Count = Annotated[int, Range(1, math.inf, "1 or more")]
Natural = Annotated[int, Range(0, math.inf, "0 or more")]
Size = Annotated[int, Range(1, 16_384, "between 1 and 16384")]
Fraction = Annotated[float, Range(0, 1, "between 0 and 1")]
Positive = Annotated[float, Range(math.ulp(0), math.inf, "above 0")]
NonNegative = Annotated[float, Range(0, math.inf, "0 or more")]
Seed = Annotated[int, Range(0, 2**32 - 1, "between 0 and 4294967295")]
EpisodeCount = Annotated[int, Range(0, 100_000, "between 0 and 100000")]
ScreenSize = Annotated[int, Range(1, 512, "between 1 and 512")]
StackSize = Annotated[int, Range(1, 64, "between 1 and 64")]
Precision = Literal["auto", "bfloat16", "float32"]
# Not a flag. An InitVar survives dataclasses.replace, and stays out of dataclasses.asdict.
if TYPE_CHECKING:
    Hidden = Any
else:
    Hidden = InitVar[Suppress[Any]]

# These describe one invocation or one machine, so they are not inherited from a saved run.
LOCAL_FLAGS = {"resume", "init_from", "evaluate", "run_dir", "render"}
LOCAL_FLAGS |= {"device", "num_threads", "precision", "graphs"}
TRACKING_FLAGS = ("track", "wandb_project_name", "wandb_entity")
RESERVED_INFO_KEYS = {"step", "seconds", "return", "length", "returns", "lengths", "mean", "std"}
RESERVED_INFO_KEYS |= {"clipped_returns", "checkpoint", "env_id", "levels", "success_rate"}


@dataclass
class RunArgs:
    algorithm: ClassVar[str]  # identifies the checkpoints, so that a renamed script opens them
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    supports_action_masks: ClassVar[bool] = False
    env_hint: ClassVar[str] = "use another script"  # ends the refusal of an unsupported space
    # A script extends these sets with its own flags.
    network_flags: ClassVar[tuple[str, ...]] = ()  # fixed by the saved weights
    # Also fixed by --resume:
    resume_flags: ClassVar[tuple[str, ...]] = ("env_id", "env_wrappers", "action_masks", "exp_name")
    env_id_flags: ClassVar[tuple[str, ...]] = (
        "env_id",
        "env_wrappers",
    )  # may name a module or a file
    env_flags: ClassVar[tuple[str, ...]] = (  # not inherited by another --env-id
        *("env_kwargs", "env_wrappers", "info_keys", "action_masks", "target_return"),
    )
    evaluation_flags: ClassVar[tuple[str, ...]] = (  # accepted by --evaluate
        *("env_id", "env_kwargs", "env_wrappers", "env_workers", "env_timeout", "num_envs"),
        *("action_masks", "info_keys", "seed", "greedy"),
        *("eval_episodes", "eval_max_steps", "capture_video"),
    )

    env_id: str = ""  # a Gymnasium id, module:Name or file.py:Name
    env_kwargs: str = "{}"  # a JSON object passed to the environment's constructor
    env_wrappers: tuple[str, ...] = ()  # each as module:Name or file.py:Name; applied in order
    env_workers: Natural = 0  # processes that step the environments; 0: this process
    env_timeout: Positive = 600  # seconds that a worker process may take for a step
    action_masks: bool = True  # obey the environment's action masks, if it has any
    info_keys: tuple[str, ...] = ()  # numbers in the info to log at the end of each episode
    num_envs: Size = 1  # parallel environments
    total_timesteps: Count = 1  # agent steps, summed over all environments
    target_return: float | None = None  # stop once the mean of the last 20 episodes reaches this
    seed: Seed = 1  # seeds the network, the sampling and the environments
    device: str = "auto"  # cpu, cuda, cuda:1, ...; auto selects CUDA unless the network is tiny
    num_threads: Size | None = None  # CPU threads; None: by the network, device and cores
    run_dir: str | None = None  # None: runs/<env>__<exp-name>__<seed>__<time>
    exp_name: str | None = None  # part of the run directory's name; None: the script's name
    resume: str | None = None  # continue this run with its saved settings
    init_from: str | None = None  # start a new run from this run's weights and settings
    evaluate: str | None = None  # evaluate this run or checkpoint file, and do not train
    eval_episodes: EpisodeCount = 10  # episodes per evaluation; 0 skips the final evaluation
    eval_every: Count | None = None  # steps between evaluations during training
    eval_max_steps: Count = 27_000  # truncate an evaluation episode after this many steps
    keep_checkpoints: bool = False  # keep a snapshot every --eval-every steps, or ten per run
    render: bool = False  # show the evaluation in a window
    capture_video: bool = False  # write the first evaluation episode to video.webm
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str | None = None  # with --track; None: WANDB_PROJECT, or else plainrl
    wandb_entity: str | None = None  # with --track, the user or team; None: your default

    implicit: Hidden = None  # the values that the caller did not set
    env_factory: Hidden = None
    is_resolved: Hidden = False

    def __new__(cls, *positional: Any, **keywords: Any) -> Self:
        args = super().__new__(cls)
        names = [field.name for field in dataclasses.fields(cls)][len(positional) :]
        vars(args)["omitted"] = [name for name in names if name not in keywords]
        return args

    def __post_init__(self, *hidden: Any) -> None:
        (implicit, env_factory, is_resolved), state = hidden, vars(self)
        if implicit is None:
            preset = self.presets.get(state.get("preset", ""), {})
            implicit = {name: preset.get(name, state[name]) for name in state["omitted"]}
            state.update(implicit)
        implicit = {name: value for name, value in implicit.items() if state[name] == value}
        state.update(implicit=implicit, env_factory=env_factory, is_resolved=is_resolved)

    def __setattr__(self, name: str, value: Any) -> None:
        """An assignment makes a value explicit."""
        implicit = {key: old for key, old in (self.implicit or {}).items() if key != name}
        vars(self).update({"implicit": implicit, name: value})

    def get_env_kwargs(self) -> dict[str, Any]:
        return json.loads(self.env_kwargs)

    def get_default_threads(self) -> int:
        return 1  # for small networks, synchronising a second thread costs more than it saves

    def is_faster_on_cpu(self) -> bool:
        """Overridden by a script whose networks are too small for --device auto to select CUDA."""
        return False

    def make_encoder(self, space: Any) -> Any:
        """Overridden by a script that takes other observations. None selects the default."""

    def make_decoder(self, space: Any) -> Any:
        """Overridden by a script that takes other actions. None selects the default."""

    def select_preset(self) -> str | None:
        """Overridden by a script whose default preset depends on the environment."""

    def validate_args(self) -> None:
        """Overridden by a script whose flags constrain each other."""

    def require_switch(self, is_enabled: object, switch: str, *names: str) -> None:
        """Refuses the flags in `names` if they were set although `switch` is off."""
        for name in names:
            is_default = name in self.implicit or getattr(self, name) == getattr(type(self), name)
            require(is_enabled or is_default, f"{format_flag(name)} does nothing without {switch}")

    @staticmethod
    def migrate_format_1(checkpoint: dict[str, Any]) -> None:
        """Overridden by a script whose checkpoint keys have changed since format 1."""

    @staticmethod
    def migrate_format_2(checkpoint: dict[str, Any]) -> None:
        """The same for format 2. It must not change checkpoint["args"], which are signed."""


@dataclass
class PixelArgs(RunArgs):
    network_flags: ClassVar[tuple[str, ...]] = ("screen_size", "frame_stack", "grayscale")
    keeps_state: ClassVar[bool] = False  # --from-pixels adds to the observation, not replaces it
    resume_flags: ClassVar[tuple[str, ...]] = (*RunArgs.resume_flags, "frame_skip", "from_pixels")
    evaluation_flags: ClassVar[tuple[str, ...]] = (
        *RunArgs.evaluation_flags,
        "frame_skip",
        "from_pixels",
    )
    env_flags: ClassVar[tuple[str, ...]] = (*RunArgs.env_flags, "from_pixels")

    from_pixels: bool = False  # observe render() instead of the state
    screen_size: ScreenSize = 84  # frames are resized to a square of this side
    frame_stack: StackSize = 4  # frames per observation
    frame_skip: Count | None = None  # frames per action; None: 4 for emulators, else 1
    grayscale: bool = True  # convert frames to one channel
    precision: Precision = "auto"  # of the hidden layers; auto selects bfloat16 where it is faster

    @property
    def obs_bytes(self) -> int:
        return self.screen_size**2 * self.frame_stack * (1 if self.grayscale else 3)

    def get_default_threads(self) -> int:
        """Beside a GPU only the emulators use them, and those scale to all cores."""
        core_count = count_available_cores()
        return core_count if self.device.startswith("cuda") else min(core_count, 8)


def parse_args[Args: RunArgs](
    cls: type[Args], presets: dict[str, dict[str, Any]] | None = None, argv: list[str] | None = None
) -> Args:
    """Parses and resolves `argv`. Without it, parses the command line and exits on an error."""
    cls.presets = presets or cls.presets
    description = (sys.modules[cls.__module__].__doc__ or "").partition("\n")[0]
    parsed = dataclasses.asdict(tyro.cli(cls, args=argv, description=description))
    words = sys.argv[1:] if argv is None else argv
    flags = {word.partition("=")[0].replace("_", "-") for word in words}
    typed = [name for name in parsed if flags & {format_flag(name), format_flag(f"no_{name}")}]
    with exit_on_error() if argv is None else nullcontext():
        return resolve_args(cls(**{name: parsed[name] for name in typed}))


def resolve_args[Args: RunArgs](given: Args, env_factory: Any = None) -> Args:
    """Returns a validated copy with the preset and saved settings applied, and no `auto` left."""
    cls, env_factory = type(given), env_factory or given.env_factory
    names = [field.name for field in dataclasses.fields(cls) if field.name not in given.implicit]
    explicit = {name: convert_to_plain(getattr(given, name)) for name in names}
    if env_factory and not FACTORY_ID.fullmatch(explicit.get("env_id", "")):
        label = explicit.get("env_id", getattr(env_factory, "__name__", "callable"))
        explicit["env_id"] = f"factory({label})"
    args = cls(**explicit, env_factory=env_factory, is_resolved=True)
    validate_values(args)
    sources = [run for run in (args.resume, args.init_from, args.evaluate) if run is not None]
    require(len(sources) <= 1, "give only one of --resume, --init-from and --evaluate")
    if sources:
        inherit_settings(args, load_checkpoint(sources[0], cls))
        validate_values(args)
    elif "preset" in args.implicit and (preset := args.select_preset()):
        explicit["preset"] = preset
        args = cls(**explicit, env_factory=env_factory, is_resolved=True)

    require(
        env_factory or not FACTORY_ID.fullmatch(args.env_id),
        "this run was trained on an env_factory; call train(args, env_factory=...) with it again",
    )
    require(not (args.resume and args.run_dir), "--resume writes to its own run; drop --run-dir")
    require(
        not (args.run_dir and explicit.get("exp_name")), "give --run-dir or --exp-name, not both"
    )
    require(
        args.eval_episodes or not (args.evaluate or args.render or args.capture_video),
        "--evaluate, --render and --capture-video need --eval-episodes 1 or more",
    )
    has_workers = args.env_workers or RETRO_ID.fullmatch(args.env_id)
    args.require_switch(has_workers, "--env-workers", "env_timeout")
    require(not (args.track and args.evaluate), "--track logs training; drop it with --evaluate")
    args.require_switch(args.track, "--track", "wandb_project_name", "wandb_entity")
    reserved = RESERVED_INFO_KEYS.intersection(args.info_keys)
    require(not reserved, f"--info-keys cannot log {reserved}: the run's files use that name")
    args.validate_args()
    state = vars(args)
    state["device"] = select_device(args.device, args.is_faster_on_cpu())
    state["num_threads"] = args.num_threads or args.get_default_threads()
    if state.get("precision") == "auto":
        state["precision"] = select_precision(args.device)
    state["implicit"] = {name: state[name] for name in args.implicit}
    return args


def inherit_settings(args: RunArgs, checkpoint: dict[str, Any]) -> None:
    """Replaces the implicit values in `args` with the saved ones, and refuses invalid changes."""
    state, typed_kwargs = vars(args), args.env_kwargs
    names = {field.name for field in dataclasses.fields(args)} - LOCAL_FLAGS
    saved = type(args)(**{k: v for k, v in checkpoint["args"].items() if k in names})
    if not args.init_from and args.env_factory and FACTORY_ID.fullmatch(saved.env_id):
        args.env_id = saved.env_id  # the callable may have another name
    inherited = names & args.implicit.keys()
    if args.evaluate:
        inherited -= {"eval_episodes", "greedy"}
    if not (args.resume and has_own_signature(checkpoint)):  # uploads need this user's consent
        inherited -= set(TRACKING_FLAGS)
    if "env_id" not in inherited and args.env_id != saved.env_id:
        inherited -= set(args.env_flags)
    state.update({name: getattr(saved, name) for name in inherited})
    if RETRO_ID.fullmatch(saved.env_id) and RETRO_ID.fullmatch(args.env_id):
        # The buttons and rules of a console game carry over to another level.
        rules = {k: v for k, v in json.loads(saved.env_kwargs).items() if k != "state"}
        state["env_kwargs"] = json.dumps(rules | json.loads(args.env_kwargs), sort_keys=True)
    require_trusted_settings(args, typed_kwargs, checkpoint)

    fixed = {"preset", *args.network_flags}
    if args.resume:
        fixed |= set(args.resume_flags)
    elif args.evaluate:
        fixed |= names - {*args.evaluation_flags, *TRACKING_FLAGS}
    for name in sorted(fixed & names - args.implicit.keys()):
        value = getattr(saved, name)
        require(state[name] == value, f"{format_flag(name)} is {value} in that run; drop the flag")
    is_allowed = not args.resume or args.get_env_kwargs() == saved.get_env_kwargs()
    require(is_allowed, f"--env-kwargs is {saved.env_kwargs} in that run and cannot change")


def convert_to_plain(value: Any) -> Any:
    """Checkpoints and args.json hold no Path, no torch.device and no NumPy value."""
    if isinstance(value, list | tuple):
        return tuple(map(convert_to_plain, value))
    if isinstance(value, os.PathLike | torch.device):
        return str(value)
    return convert_to_plain(value.tolist()) if isinstance(value, np.ndarray | np.generic) else value


def has_type(value: Any, hint: Any) -> bool:
    """True also for a kind of annotation that no script here uses."""
    origin, parameters = get_origin(hint), get_args(hint)
    if origin is Literal:
        return value in parameters
    if origin is Annotated:
        return has_type(value, parameters[0])
    if origin in (Union, UnionType):
        return any(has_type(value, parameter) for parameter in parameters)
    if origin is tuple:
        if not isinstance(value, tuple):
            return False
        hints = parameters[:1] * len(value) if ... in parameters else parameters
        return len(hints) == len(value) and all(map(has_type, value, hints))
    is_checked = hint in (bool, int, float, str, NoneType)
    return not is_checked or isinstance(value, int | float if hint is float else hint)


def validate_values(args: RunArgs) -> None:
    """Checks each field against its annotation, and normalises env_kwargs."""
    for field in dataclasses.fields(args):
        flag, given = format_flag(field.name), getattr(args, field.name)
        if isinstance(given, float) and given.is_integer() and not has_type(given, field.type):
            given = vars(args)[field.name] = int(given)  # such as 1e6
        type_name = re.sub(
            r"typing\.|<class '|'>|Annotated\[|, Range\(.*?\)\]", "", str(field.type)
        )
        require(has_type(given, field.type), f"{flag} must be {type_name}, not {given!r}")
        for value in given if isinstance(given, tuple) else [given]:
            if not isinstance(value, int | float):
                continue
            require(abs(value) < math.inf, f"{flag} must be finite, not {value}")
            for hint in (field.type, *get_args(field.type)):  # also the Count in Count | None
                for low, high, description in getattr(hint, "__metadata__", ()):
                    require(low <= value <= high, f"{flag} must be {description}, not {value}")
    try:
        vars(args)["env_kwargs"] = json.dumps({**json.loads(args.env_kwargs)}, sort_keys=True)
    except (ValueError, TypeError):
        raise UsageError("""--env-kwargs must be a JSON object, like '{"size": 5}'""") from None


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


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
