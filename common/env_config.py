"""What a backend is told about the environment, and the forms of --env-id."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

CONSOLES = r"32x|Arcade|Atari2600|Game\w+|Gb\w+|Genesis|N64|Nes|PCEngine|SCD|Saturn|Sms|Snes"
RETRO_ID = re.compile(rf"contest-train|contest-test|.*\.(?i:csv|tsv)|[^:]+-({CONSOLES})(-v0)?")
DOOM_ID = re.compile(r"(vizdoom[\w.]*:)?Vizdoom[\w-]+|.*\.(?i:cfg)")
FACTORY_ID = re.compile(r"factory\(.*\)")  # recorded for train(args, env_factory=...)
PLAIN_ID = re.compile(r"(envpool:)?[\w-]+(/[\w-]+)?")  # names neither a module nor a file
PROCGEN_GAMES = "Bigfish|Bossfight|Caveflyer|Chaser|Climber|Coinrun|Dodgeball|Fruitbot|Heist|Jumper"
PROCGEN_GAMES += "|Leaper|Maze|Miner|Ninja|Plunder|Starpilot"
PROCGEN_ID = re.compile(rf"envpool:({PROCGEN_GAMES})(Easy|Hard|Extreme|Memory|Exploration)-v0")

# These end the refusal of a space. The key is the algorithm or, failing that, the encoding.
HINTS = {
    "vector": "use ppo_control.py for vectors, else ppo_atari.py or ppo_multimodal.py",
    "pixels": "use ppo_control.py for state vectors, and ppo_multimodal.py for anything else",
    "multimodal": "convert it with a wrapper, given in --env-wrappers",
    "ppo_control": "use ppo_atari.py for plain images, and ppo_multimodal.py for anything else",
    "dqn_rainbow": "drop --preset, or use ppo_control.py for vectors, else ppo_multimodal.py",
}


@dataclass(frozen=True)
class EnvConfig:
    """A field that has the name of an attribute of Args takes its value from there."""

    algorithm: str
    env_id: str
    env_kwargs: dict[str, Any]
    env_factory: Callable[..., Any] | None
    env_wrappers: tuple[str, ...]
    env_workers: int
    env_timeout: float
    num_envs: int
    num_threads: int | None
    action_masks: bool
    supports_action_masks: bool
    info_keys: tuple[str, ...]
    is_saved_run: bool  # it keeps a space that a new run would be refused
    encoding: Literal["vector", "pixels", "multimodal"] = "vector"  # of the agent's observation
    drops_mask_entry: bool = False  # a Dict of a mask and one other entry becomes that entry
    from_pixels: bool = False
    screen_size: int = 84
    frame_stack: int = 1
    frame_skip: int | None = None
    grayscale: bool = True
    state_keys: tuple[str, ...] = ()
    categorical_keys: tuple[str, ...] | None = None
    stack_state: bool = False

    @property
    def hint(self) -> str:
        return HINTS.get(self.algorithm, HINTS[self.encoding])

    @property
    def obs_bytes(self) -> int:
        """Of one stack of frames."""
        return self.screen_size**2 * self.frame_stack * (1 if self.grayscale else 3)
