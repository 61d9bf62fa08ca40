"""The console backend: per-game rules, lists of levels, and the stable-retro environment."""

import difflib
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple
from weakref import WeakSet

import gymnasium as gym
import numpy as np

from ..env_config import EnvConfig
from ..errors import UsageError, import_extra, require
from ..runtime import require_memory
from . import refuse_flags
from .adapter import LEARNER_REWARD, LIFE_LOST, EnvAdapter
from .spaces import make_encoder
from .vector import EnvGroup, GymVectorEnv
from .workers import WorkerGroup

EMULATOR_BYTES = 2**25


class Game(NamedTuple):
    """The rules of a game. --env-kwargs can override each field."""

    buttons: tuple[str, ...] = ("", "LEFT", "RIGHT", "UP", "DOWN", "A", "B", "LEFT+B", "RIGHT+B")
    scenario: str = "scenario"  # stable-retro's rules for the score and the end
    reward_scale: float = 0  # the learner sees the score times this; 0 gives it the sign
    furthest_only: bool = False  # reward only a new maximum score, so backtracking costs nothing
    max_steps: int = 4500
    sticky: float = 0.25  # the probability that the previous action is repeated for one frame


SONIC = ("LEFT", "RIGHT", "LEFT+DOWN", "RIGHT+DOWN", "DOWN", "DOWN+B", "B")
MARIO = ("", "RIGHT", "RIGHT+A", "RIGHT+B", "RIGHT+A+B", "A", "LEFT")
GAMES = {
    "Airstriker-Genesis-v0": Game(("", "LEFT", "RIGHT", "B", "LEFT+B", "RIGHT+B")),
    "SuperMarioBros-Nes-v0": Game(MARIO, reward_scale=0.01),
}
# The Retro Contest's test levels, from Nichol et al. (2018). Its other 47 levels are for training.
CONTEST_TEST = {
    "SonicTheHedgehog-Genesis-v0": "SpringYard1 GreenHill2 StarLight3 ScrapBrain1",
    "SonicTheHedgehog2-Genesis-v0": "Metropolis3 HillTop2 CasinoNight2",
    "SonicAndKnuckles3-Genesis-v0": "LavaReef1 FlyingBattery2 Hydrocity1 AngelIsland2",
}
GAMES |= dict.fromkeys(CONTEST_TEST, Game(SONIC, "contest", 0.01, furthest_only=True))


class Level(NamedTuple):
    game: str
    state: str  # a name that stable-retro knows, a path, or empty for the game's default
    rules: Game

    def __str__(self) -> str:
        state = Path(self.state).name.removesuffix(".state")
        return f"{self.game.removesuffix('-v0')} {state}".strip()


def list_contest_levels(is_test: bool) -> list[tuple[str, str]]:
    data = import_extra("stable_retro").data
    return [
        (game, state)
        for game, test_names in CONTEST_TEST.items()
        for state in data.list_states(game)
        if re.fullmatch(r"\w+Zone(\.Act\d)?", state)
        and (state.replace("Zone.Act", "") in test_names.split()) == is_test
    ]


def read_level_list(path: str) -> dict[str, tuple[str, str]]:
    """Returns each row's game and state, keyed by its location for error messages."""
    import_extra("pandas")
    from .tables import read_table  # imports pandas, which only a list needs

    levels = {}
    for line, game, state in read_table(path, ["game", "state"]).itertuples():
        location, file = f"{path}, line {line}: ", Path(path).parent / state
        require(game and state, f"{location}give a game and a state")
        levels[location] = game, str(file) if file.is_file() else state
    return levels


def resolve_level(game: str, state: str, kwargs: dict[str, Any], location: str) -> Level:
    """Validates the names: stable-retro's errors are obscure, and it ignores unknown scenarios."""
    retro = import_extra("stable_retro")
    game = next((g for g in (game, f"{game}-v0") if retro.data.get_file_path(g, "data.json")), game)
    if not retro.data.get_file_path(game, "data.json"):
        matches = " or ".join(difflib.get_close_matches(game, retro.data.list_games(), cutoff=0))
        raise UsageError(f"{location}stable-retro has no game {game}; did you mean {matches}?")
    if state.endswith(".state") and Path(state).is_file():
        state = str(Path(state).absolute())
    elif state:
        states, state = retro.data.list_states(game), state.removesuffix(".state")
        require(
            state in states, f"{location}{state} is no .state file, nor one of: {' '.join(states)}"
        )
    rules = GAMES.get(game, Game())._replace(**kwargs)
    if rules.scenario.endswith(".json") and Path(rules.scenario).is_file():
        rules = rules._replace(scenario=str(Path(rules.scenario).absolute()))
    else:
        known = retro.data.list_scenarios(game)
        fix = f"is no .json file, nor one of: {' '.join(known)}"
        require(rules.scenario in known, f"{location}the scenario {rules.scenario} {fix}")
    return Level(game, state, rules._replace(buttons=tuple(map(str, rules.buttons))))


def find_levels(env_id: str, kwargs: dict[str, Any]) -> list[Level]:
    """Returns the levels of a game's name, a CSV file, contest-train or contest-test."""
    examples = Game()._asdict() | {"buttons": ["LEFT", "LEFT+B"], "reward_scale": 0.01}
    if env_id.startswith("contest-") and "." not in env_id:
        rows = [("", row) for row in list_contest_levels(is_test=env_id == "contest-test")]
    elif env_id.lower().endswith((".csv", ".tsv")):
        rows = list(read_level_list(env_id).items())
    else:
        examples["state"] = "Level1"
        rows = [("", (env_id, kwargs.get("state", "")))]
    for name, value in kwargs.items():
        require(name in examples, f"{env_id}'s --env-kwargs are {', '.join(examples)}")
        kind = type(examples[name])
        number = kind is float and type(value) is int
        require(type(value) is kind or number, f"{name} must be like {examples[name]!r}")
    kwargs = {name: value for name, value in kwargs.items() if name != "state"}
    levels = list(dict.fromkeys(resolve_level(*row, kwargs, location) for location, row in rows))

    retro = import_extra("stable_retro")
    for game, rules in {level.game: level.rules for level in levels}.items():
        try:
            console = retro.get_romfile_system(retro.data.get_romfile_path(game))
        except FileNotFoundError:
            raise UsageError(
                f"the ROM of {game} is missing. Put your own copy in a directory, and run: "
                "python -m stable_retro.import DIRECTORY"
            ) from None
        known = list(filter(None, retro.get_system_info(console)["buttons"]))
        pressed = {name for combo in rules.buttons for name in combo.split("+") if name}
        require(pressed and pressed <= {*known}, f"write buttons like LEFT+B, from {known}")
        require(
            rules.buttons == levels[0].rules.buttons,
            """these games have different buttons; choose one set, like: --env-kwargs
            '{"buttons": ["LEFT", "RIGHT", "B", "RIGHT+B"]}'""",
        )
        valid = 0 <= rules.sticky < 1 and rules.max_steps > 0 and rules.reward_scale >= 0
        require(valid, "need 0 <= sticky < 1, max_steps above 0 and reward_scale 0 or more")
    for level in levels:
        states = [other.state for other in levels if str(other) == str(level)]
        require(len(states) == 1, f"{' and '.join(states)} have the same name; rename one")
        has_user_files = Path(level.state).is_absolute() or Path(level.rules.scenario).is_absolute()
        if (
            has_user_files and not RetroEnv.emulator_owners
        ):  # a run in progress checked them at start-up
            check_level_loads(level)
    return levels


def check_level_loads(level: Level) -> None:
    """Invalid user files must fail at start-up, not when a worker first selects their level."""
    try:
        with RetroEnv([level], frame_skip=1) as env:
            env.reset(seed=0)
            env.step(0)
            assert env.game.em.set_state(env.game.initial_state), "a state of another console"
    except Exception as error:
        files = f"{level.state} with the scenario {level.rules.scenario}"
        raise UsageError(f"{level.game} cannot load {files}; check both ({error!r})") from None


class RetroEnv(gym.Env):
    """Each episode runs the level with the fewest steps so far.

    The reward is the scenario's. The learner's reward is in the info.
    """

    metadata = {"render_modes": ["rgb_array"]}
    render_mode = "rgb_array"
    # A process can hold only one emulator. This set holds the env, if any, that owns it.
    emulator_owners: ClassVar[WeakSet[Any]] = WeakSet()

    def __init__(
        self, levels: list[Level], frame_skip: int, index: int = 0, num_envs: int = 1
    ) -> None:
        self.levels, self.frame_skip, self.index = levels, frame_skip, index
        self.level_offset = index * len(levels) // num_envs  # spreads the envs over the levels
        self.step_counts = np.zeros(len(levels), int)
        self.action_space = gym.spaces.Discrete(len(levels[0].rules.buttons))
        self.observation_space = gym.spaces.Space()  # the frame size depends on the game
        self.game: Any = None

    def load_level(self, level: Level) -> None:
        retro = import_extra("stable_retro")
        if self.game is None or self.game.gamename != level.game:
            for env in {self, *self.emulator_owners}:  # a fork inherits its parent's
                env.close_emulator()
            self.game = retro.make(level.game, scenario=level.rules.scenario, render_mode=None)
            buttons = [combo.split("+") for combo in level.rules.buttons]
            self.masks = np.array([np.isin(self.game.buttons, b) for b in buttons], np.uint8)
        if level.state:
            self.game.load_state(level.state)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        if seed is not None:  # seed - index is the same for all envs, and changes on resuming
            first = seed - self.index + self.level_offset
            self.order = np.roll(np.arange(len(self.levels)), -first)
        self.level = self.order[self.step_counts[self.order].argmin()]
        self.load_level(self.levels[self.level])
        self.game.reset()
        self.previous_mask = 0 * self.masks[0]
        self.step_count, self.score, self.max_score, self.lives = 0, 0.0, 0.0, 0
        return self.render(), {"level": self.level}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        game, rules = self.game, self.levels[self.level].rules
        # The emulator is deterministic. Without this, an agent could memorise one action sequence.
        is_sticky = self.np_random.random() < rules.sticky
        score = 0.0
        for frame in range(self.frame_skip):  # game.step would also copy out each frame
            game.em.set_button_mask(
                self.previous_mask if is_sticky and frame == 0 else self.masks[action], 0
            )
            game.em.step()
            game.data.update_ram()
            gain, terminated, variables = game.compute_step()
            score += gain
            if terminated:
                break
        self.previous_mask = self.masks[action]
        self.step_count += 1
        self.step_counts[self.level] += 1

        self.score += score
        reward = max(self.score - self.max_score, 0) if rules.furthest_only else score
        self.max_score = max(self.max_score, self.score)
        reward = reward * rules.reward_scale if rules.reward_scale else np.sign(reward)
        lost_life, self.lives = variables.get("lives", 0) < self.lives, variables.get("lives", 0)
        info = {LEARNER_REWARD: float(reward), LIFE_LOST: lost_life, "level": self.level}
        return self.render(), score, bool(terminated), self.step_count >= rules.max_steps, info

    def render(self) -> Any:
        return self.game.get_screen(apply_rotation=True)

    def close_emulator(self) -> None:
        with suppress(AttributeError):
            self.game.close()
        self.game = None

    def close(self) -> None:
        self.close_emulator()
        self.emulator_owners.discard(self)


def make_adapter(config: EnvConfig, levels: list[Level], index: int, num_envs: int) -> EnvAdapter:
    env = RetroEnv(levels, config.frame_skip or 4, index, num_envs)
    return EnvAdapter(env, make_encoder(config, None), config, info_keys=("level",))


def make_backend_envs(config: EnvConfig, num_envs: int, render: bool) -> GymVectorEnv:
    levels = find_levels(config.env_id, dict(config.env_kwargs))
    refuse_flags(config, "env_wrappers", "from_pixels")
    require(
        config.env_workers in (0, config.num_envs),
        "each console needs its own process; drop --env-workers",
    )
    require_memory(num_envs, EMULATOR_BYTES + 8 * config.obs_bytes, "--num-envs")
    factories = [
        partial(make_adapter, config, levels, index, num_envs) for index in range(num_envs)
    ]
    if num_envs == 1 and not (config.env_workers or RetroEnv.emulator_owners):  # saves the pipe
        envs = GymVectorEnv(group := EnvGroup(factories), num_envs, config)
        RetroEnv.emulator_owners.add(group.adapters[0].env)
    else:
        envs = GymVectorEnv(WorkerGroup(factories, num_envs, config.env_timeout), num_envs, config)
    rules, frame_skip = levels[0].rules, config.frame_skip or 4
    envs.metadata.update(frame_skip=frame_skip, render_fps=60 / frame_skip)
    envs.description = f"sticky actions {rules.sticky:g}"
    envs.description += f", {len(levels)} levels" if len(levels) > 1 else ""
    if rules.reward_scale:  # Sonic at full speed gains up to 40 points per step
        envs.metadata["max_mean_reward"] = 40 * rules.reward_scale
    return envs
