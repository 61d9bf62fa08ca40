"""The flags that all scripts share, with their ranges and scopes."""

import dataclasses
import enum
import inspect
import json
import math
from dataclasses import InitVar, dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

from tyro.conf import Suppress

from .env_config import EnvConfig
from .errors import require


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
    InternalField = Any
else:
    InternalField = InitVar[Suppress[Any]]


class Scope(enum.Flag):
    """Annotates a flag that is not a training setting. A field that overrides it inherits this."""

    LOCAL = enum.auto()  # describes one invocation or machine: not inherited from a saved run
    ENV = enum.auto()  # describes one environment: not inherited by another --env-id
    IMPORT = enum.auto()  # may name a module or a file: not inherited from an unsigned run
    EVALUATION = enum.auto()  # --evaluate accepts another value than the saved one
    EXECUTION = enum.auto()  # reports average over runs that differ in it


LOCAL, ENV, IMPORT, EVALUATION, EXECUTION = Scope
LocalPath = Annotated[str | None, LOCAL | EXECUTION]


class OptionalFlags:
    """The scopes of flags that only some scripts have."""

    greedy: Annotated[bool, EVALUATION]
    graphs: Annotated[bool, LOCAL | EXECUTION]
    precision: Annotated[Precision, LOCAL | EXECUTION]


@dataclass
class RunArgs:
    """A script overrides the class variables and the last three methods."""

    algorithm: ClassVar[str]  # identifies the checkpoints, so that a renamed script opens them
    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    supports_action_masks: ClassVar[bool] = False
    network_flags: ClassVar[tuple[str, ...]] = ()  # fixed by the saved weights
    # Also fixed by --resume:
    resume_flags: ClassVar[tuple[str, ...]] = ("env_id", "env_wrappers", "action_masks", "exp_name")

    # The values that the caller did not set. It is the first field, because dataclasses.replace
    # passes its own keywords before the fields that it copies.
    implicit: InternalField = field(default=None, kw_only=True)
    env_factory: InternalField = field(default=None, kw_only=True)
    is_resolved: InternalField = field(default=False, kw_only=True)

    env_id: Annotated[str, IMPORT | EVALUATION] = ""  # a Gymnasium id, module:Name or file.py:Name
    env_kwargs: Annotated[str, ENV | EVALUATION] = "{}"  # a JSON object for the env's constructor
    # each as module:Name or file.py:Name; applied in order
    env_wrappers: Annotated[tuple[str, ...], ENV | IMPORT | EVALUATION] = ()
    # processes that step the environments; 0: this process
    env_workers: Annotated[Natural, EVALUATION | EXECUTION] = 0
    env_timeout: Annotated[Positive, EVALUATION | EXECUTION] = 600  # seconds for a worker's step
    action_masks: Annotated[bool, ENV | EVALUATION] = True  # obey the env's action masks, if any
    # numbers in the info to log at the end of each episode
    info_keys: Annotated[tuple[str, ...], ENV | EVALUATION | EXECUTION] = ()
    num_envs: Annotated[Size, EVALUATION] = 1  # parallel environments
    total_timesteps: Count = 1  # agent steps, summed over all environments
    target_return: Annotated[float | None, ENV] = None  # stop at this mean of the last 20 episodes
    seed: Annotated[Seed, EVALUATION | EXECUTION] = 1  # of the network, the sampling and the envs
    device: Annotated[str, LOCAL | EXECUTION] = "auto"  # cpu, cuda, cuda:1, ...; auto prefers CUDA
    # CPU threads; None: by the network, device and cores
    num_threads: Annotated[Size | None, LOCAL | EXECUTION] = None
    run_dir: LocalPath = None  # None: runs/<env>__<exp-name>__<seed>__<time>
    exp_name: str | None = None  # part of the run directory's name; None: the script's name
    resume: LocalPath = None  # continue this run with its saved settings
    resume_if_exists: Annotated[bool, LOCAL | EXECUTION] = False  # resume --run-dir, or start it
    init_from: Annotated[str | None, LOCAL] = None  # start from this run's weights and settings
    evaluate: LocalPath = None  # evaluate this run or checkpoint file, and do not train
    # episodes per evaluation; 0 skips the final evaluation
    eval_episodes: Annotated[EpisodeCount, EVALUATION | EXECUTION] = 10
    eval_every: Annotated[Count | None, EXECUTION] = None  # steps between evaluations in training
    eval_max_steps: Annotated[Count, EVALUATION] = 27_000  # truncates an evaluation episode
    keep_checkpoints: Annotated[bool, EXECUTION] = False  # every --eval-every steps, or ten per run
    render: Annotated[bool, LOCAL | EXECUTION] = False  # show the evaluation in a window
    # write the first evaluation episode to video.webm
    capture_video: Annotated[bool, EVALUATION | EXECUTION] = False
    track: Annotated[bool, EXECUTION] = False  # also log to Weights & Biases
    wandb_project_name: Annotated[str | None, EXECUTION] = None  # None: WANDB_PROJECT, or plainrl
    wandb_entity: Annotated[str | None, EXECUTION] = None  # the user or team; None: your default

    def __new__(cls, *positional: Any, **keywords: Any) -> Self:
        args, names = super().__new__(cls), get_flag_names(cls)
        given = [*names[: len(positional)], *keywords]
        if keywords.get("implicit") is not None:  # dataclasses.replace has copied the rest
            given = given[: given.index("implicit")]
        vars(args)["omitted"] = [name for name in names if name not in given]
        return args

    def __post_init__(self, *init_vars: Any) -> None:
        (implicit, env_factory, is_resolved), state = init_vars, vars(self)
        if implicit is None:
            preset = self.presets.get(state.get("preset", ""), {})
            implicit = {name: preset.get(name, state[name]) for name in state["omitted"]}
            state.update(implicit)
        implicit = {k: v for k, v in implicit.items() if k in state["omitted"] and state[k] == v}
        state.update(implicit=implicit, env_factory=env_factory, is_resolved=is_resolved)

    def __setattr__(self, name: str, value: Any) -> None:
        """An assignment makes a value explicit."""
        implicit = {key: old for key, old in (self.implicit or {}).items() if key != name}
        vars(self).update({"implicit": implicit, name: value})

    def is_explicit(self, name: str) -> bool:
        """False if the value is a default, a preset's or a saved run's."""
        return name not in self.implicit

    @property
    def saved_run(self) -> str | None:
        return self.resume or self.init_from or self.evaluate

    def reject_inactive_flags(self, is_enabled: object, switch: str, *names: str) -> None:
        """Refuses the flags in `names` if they were set although `switch` is off."""
        preset = self.presets.get(getattr(self, "preset", ""), {})
        for name in names:
            default = preset.get(name, getattr(type(self), name))
            is_set = self.is_explicit(name) and getattr(self, name) != default
            require(is_enabled or not is_set, f"{format_flag(name)} does nothing without {switch}")

    def validate_args(self) -> None:
        """Refuses invalid combinations of flags."""

    def get_defaults(self) -> dict[str, Any]:
        """Defaults that depend on other flags. Explicit and saved values override them."""
        return {}

    def get_env_config(self) -> EnvConfig:
        names = [x.name for x in dataclasses.fields(EnvConfig) if hasattr(self, x.name)]
        values = {name: getattr(self, name) for name in names if name != "encoding"}
        values["env_kwargs"] = json.loads(self.env_kwargs)
        return EnvConfig(**values, is_saved_run=bool(self.resume or self.evaluate))


@dataclass
class PixelArgs(RunArgs):
    network_flags: ClassVar[tuple[str, ...]] = ("screen_size", "frame_stack", "grayscale")
    resume_flags: ClassVar[tuple[str, ...]] = (*RunArgs.resume_flags, "frame_skip", "from_pixels")

    from_pixels: Annotated[bool, ENV | EVALUATION] = False  # observe render() instead of the state
    screen_size: ScreenSize = 84  # frames are resized to a square of this side
    frame_stack: StackSize = 4  # frames per observation
    # frames per action; None: 4 for emulators, else 1
    frame_skip: Annotated[Count | None, EVALUATION] = None
    grayscale: bool = True  # convert frames to one channel
    precision: Precision = "auto"  # of the hidden layers; auto selects bfloat16 where it is faster

    def get_env_config(self) -> EnvConfig:
        return replace(super().get_env_config(), encoding="pixels", drops_mask_entry=True)


def get_flag_names(cls: Any, scope: Scope | None = None) -> list[str]:
    """The flags of an Args class, or only those in `scope`."""
    names = [field.name for field in dataclasses.fields(cls) if field.init]
    if scope is None:
        return names
    scoped_names = {
        name
        for base in (*cls.__mro__, OptionalFlags)
        for name, hint in inspect.get_annotations(base, eval_str=True).items()
        for marker in getattr(hint, "__metadata__", ())
        # By name, since a tool may load a script that uses a renamed copy of this package.
        if type(marker).__name__ == "Scope" and scope.value & marker.value
    }
    return [name for name in names if name in scoped_names]


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
