"""The ViZDoom backend."""

import contextlib
import importlib
import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ..env_config import EnvConfig
from ..errors import UsageError, import_extra, require
from ..processes import block_stop_signals
from ..runtime import require_memory
from . import refuse_flags
from .adapter import LEARNER_REWARD, EnvAdapter
from .noisy_tv import NoisyTV
from .spaces import make_encoder
from .vector import EnvGroup, GymVectorEnv

ENGINE_BYTES = 2**25
# Returns in these scenarios are in the hundreds, so the learner's reward is scaled by 0.01.
LARGE_REWARD_SCENARIOS = re.compile("basic|deadly_corridor|health_gathering|take_cover")
FIXED_CONFIG: dict[str, Any] = {"screen_format": "RGB24", "window_visible": False, "mode": "PLAYER"}
FIXED_CONFIG["available_game_variables"] = ["POSITION_X", "POSITION_Y", "ANGLE"]
# The smallest screen, and none of the buffers that the agent does not observe.
DEFAULT_CONFIG: dict[str, Any] = {"screen_resolution": "RES_160X120"}
DEFAULT_CONFIG |= {"automap_buffer_enabled": False, "audio_buffer_enabled": False}
# MyWayHome as in Pathak et al. (2017): three buttons, and named spawns as x, y and heading.
MAZE_BUTTONS = ["TURN_LEFT", "TURN_RIGHT", "MOVE_FORWARD"]
MAZE_SPAWNS = {"dense": None, "sparse": [240, -176, 0], "very-sparse": [544, -672, 180]}


def find_scenario(env_id: str) -> tuple[Path, dict[str, Any]]:
    """Returns the .cfg file, and the settings that the id adds to it."""
    vizdoom = import_extra("vizdoom")
    if env_id.lower().endswith(".cfg"):
        require(Path(env_id).is_file(), f"there is no file {env_id}; check --env-id")
        return Path(env_id).absolute(), {}
    importlib.import_module("vizdoom.gymnasium_wrapper")  # registers the ids
    specs = {spec.name: spec for spec in gym.registry.values() if spec.name.startswith("Vizdoom")}
    if not (spec := specs.get(re.sub(r"^.*:|-v\d+$", "", env_id))):
        known = " ".join(spec.id for name, spec in specs.items() if "-" not in name)
        raise UsageError(
            f"{env_id} is no .cfg file, no level such as VizdoomFreedoom1E1M1-S1-v0, "
            f"and none of: {known}"
        )
    config = dict(spec.kwargs)
    # 0 stands for every combination of buttons, which is too many for a Discrete space.
    config["max_buttons_pressed"] = config.get("max_buttons_pressed") or 1
    return Path(vizdoom.scenarios_path, config.pop("scenario_config_file")), config


class DoomEnv(gym.Env):
    """Action 0 presses no button. The reward is the engine's; the learner's is in the info.

    The engine's last frame is black, so the time limit is applied here, where a real frame follows
    it. After a termination, where no value is estimated, the previous frame is repeated.
    """

    observation_space = gym.spaces.Space()  # the frame size is a setting of the engine

    def __init__(self, scenario: Path, frame_skip: int, kwargs: dict[str, Any]) -> None:
        vizdoom = import_extra("vizdoom")
        config = DEFAULT_CONFIG | kwargs
        is_built_in = scenario.is_relative_to(vizdoom.scenarios_path)
        scale = 0.01 if is_built_in and LARGE_REWARD_SCENARIOS.search(scenario.stem) else 1
        self.reward_scale = config.pop("reward_scale", scale)
        max_pressed = config.pop("max_buttons_pressed", 1)
        self.spawn = config.pop("spawn", None)  # x, y and heading
        is_valid = isinstance(self.reward_scale, int | float) and max_pressed in range(1, 9)
        require(is_valid, "reward_scale must be a number, and max_buttons_pressed 1 to 8")
        pose = np.asarray(self.spawn or [0, 0, 0])
        require(pose.shape == (3,) and pose.dtype.kind in "if", "spawn must be [x, y, heading]")
        for name in config.keys() & FIXED_CONFIG.keys():
            raise UsageError(f"{name} cannot be changed; drop it from --env-kwargs")
        game = self.game = vizdoom.DoomGame()
        require(game.load_config(str(scenario)), f"ViZDoom cannot use {scenario}; see above")
        for name, value in config.items():
            is_accepted = False
            with contextlib.suppress(RuntimeError, TypeError, ValueError):
                is_accepted = game.set_config({name: value})
            require(is_accepted, f"ViZDoom has no setting {name} = {value!r}; check --env-kwargs")
        game.set_config(FIXED_CONFIG)
        self.frame_skip, self.time_limit = frame_skip, game.get_episode_timeout() or 2**31
        game.set_episode_timeout(0)

        buttons = game.get_available_buttons()
        binary = [button for button in buttons if vizdoom.is_binary_button(button)]
        require(binary, f"{scenario} has no binary button in available_buttons; add one")
        subsets = (c for n in range(max_pressed + 1) for c in itertools.combinations(binary, n))
        self.actions = [[button in subset for button in buttons] for subset in subsets]
        self.action_space = gym.spaces.Discrete(len(self.actions))
        if self.spawn:
            game.add_game_args("+sv_cheats 1")
            game.add_available_button(vizdoom.TURN_LEFT_RIGHT_DELTA)
        self.resolve_wad_paths(bundled=Path(vizdoom.root_path))

    def resolve_wad_paths(self, bundled: Path) -> None:
        game, wads = self.game, []
        game_wad = game.get_doom_game_path() or "freedoom2.wad"
        for kind, path in {"scenario": game.get_doom_scenario_path(), "game": game_wad}.items():
            if path:
                candidates = Path(path), Path(Path(path).name), bundled / Path(path).name
                wad = next((file.absolute() for file in candidates if file.is_file()), None)
                if wad is None:
                    raise UsageError(
                        f"there is no {Path(path).name}; put it in the working directory, or set "
                        f"doom_{kind}_path in --env-kwargs"
                    )
                game.set_config({f"doom_{kind}_path": str(wad)})
                wads.append(wad)
        # The engine hangs on a missing map. A WAD's index pads names to 8 bytes.
        name = game.get_doom_map().upper().encode().ljust(8, b"\0")
        has_map = any(wad.suffix.lower() != ".wad" or name in wad.read_bytes() for wad in wads)
        require(has_map, f"there is no {game.get_doom_map()}; check doom_map")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self.game.set_seed(int(self.np_random.integers(2**31)))
        self.game.new_episode()
        if self.spawn:
            x, y, heading = self.spawn
            self.game.send_game_command(f"warp {x:.0f} {y:.0f}")
            turn = self.game.get_state().game_variables[2] - heading
            self.game.make_action([*self.actions[0], turn], 1)
            self.game.make_action(self.actions[0], 1)
        self.frame_count, self.state = 0, self.game.get_state()
        return self.render(), self.get_info(0.0)

    def get_info(self, score: float) -> dict[str, Any]:
        x, y, _ = self.state.game_variables
        return {LEARNER_REWARD: score * self.reward_scale, "x": x, "y": y}

    def read_walls(self) -> list[list[tuple[float, float]]]:
        """Returns the two end points of each wall. Call before the first reset."""
        self.game.set_sectors_info_enabled(True)
        with run_engines([self.game]):
            lines = [line for sector in self.game.get_state().sectors for line in sector.lines]
        self.game.set_sectors_info_enabled(False)
        return [[(line.x1, line.y1), (line.x2, line.y2)] for line in lines if line.is_blocking]

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        frames = min(self.frame_skip, self.time_limit - self.frame_count)
        score = self.game.make_action(self.actions[action], frames)
        self.frame_count += frames
        terminated = self.game.is_episode_finished()
        self.state = self.game.get_state() or self.state
        truncated = self.frame_count >= self.time_limit and not terminated
        return self.render(), score, terminated, truncated, self.get_info(score)

    def render(self) -> Any:
        return self.state.screen_buffer


@contextlib.contextmanager
def run_engines(games: list[Any]) -> Iterator[None]:
    """Runs the games' engine processes in a temporary directory, which they write files to."""
    with contextlib.ExitStack() as stack:
        directory = Path(tempfile.mkdtemp()).resolve()
        (directory / "_vizdoom").mkdir()  # or two engines race to create it, and one exits
        command: list[Any] = [
            sys.executable,
            "-P",
            Path(__file__).with_name("doom_cleanup.py"),
            directory,
        ]
        with block_stop_signals():  # the engines must not exit before the run has saved
            cleanup = subprocess.Popen(command, 0, stdin=subprocess.PIPE, start_new_session=True)
            stack.enter_context(cleanup)
            for game in games:
                stack.callback(game.close)
            with contextlib.chdir(directory), ThreadPoolExecutor() as pool:
                list(pool.map(lambda game: game.init(), games))  # each takes 0.1 s
        assert cleanup.stdin
        cleanup.stdin.write(" ".join(game.get_instance_id() for game in games).encode())
        yield


class DoomVectorEnv(GymVectorEnv):
    """The engines start at the first reset, so reading only the spaces is fast."""

    def reset_envs(self, seed: int | None) -> tuple[np.ndarray, dict[str, Any]]:
        games = [adapter.env.unwrapped.game for adapter in self.group.adapters]
        if not games[0].is_running():
            self.group.enter_context(run_engines(games))
        return super().reset_envs(seed)


def make_backend_envs(config: EnvConfig, num_envs: int, render: bool) -> DoomVectorEnv:
    (scenario, settings), frame_skip = find_scenario(config.env_id), config.frame_skip or 4
    refuse_flags(config, "env_wrappers", "env_workers", "from_pixels")
    require_memory(num_envs, ENGINE_BYTES + 8 * config.obs_bytes, "--num-envs")

    def make_adapter() -> EnvAdapter:
        kwargs = settings | dict(config.env_kwargs)
        if "MyWayHome" in config.env_id and (spawn := str(kwargs.get("spawn"))) in MAZE_SPAWNS:
            kwargs = {"available_buttons": MAZE_BUTTONS} | kwargs | {"spawn": MAZE_SPAWNS[spawn]}
        has_tv = kwargs.pop("noisy_tv", False)
        env: gym.Env = DoomEnv(scenario, frame_skip, kwargs)
        env = NoisyTV(env) if has_tv else env
        return EnvAdapter(env, make_encoder(config, None), config, info_keys=("x", "y"))

    envs = DoomVectorEnv(EnvGroup([make_adapter] * num_envs), num_envs, config)
    envs.metadata.update(frame_skip=frame_skip, render_fps=35 / frame_skip)
    if scenario.stem == "deadly_corridor":  # a short episode with a scaled return above 20
        envs.metadata["max_mean_reward"] = 0.8
    return envs
