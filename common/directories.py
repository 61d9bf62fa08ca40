"""Creates output directories without ever overwriting results."""

import time
from contextlib import suppress
from pathlib import Path

from .errors import UsageError, require

RESULT_PATTERNS = ("*.pt", "*.webm", "episodes.csv", "args.json", "eval.json", "ablation.json")


def create_output_directory(run_dir: str | None, stem: Path) -> Path:
    """Creates `run_dir` or, if that is None, `stem` with the time appended."""
    try:
        if run_dir:
            Path(run_dir).mkdir(parents=True, exist_ok=True)
            require(
                not any(any(Path(run_dir).glob(pattern)) for pattern in RESULT_PATTERNS),
                f"{run_dir} holds results, which are never overwritten; choose another --run-dir, "
                "or continue that run with --resume or --resume-if-exists",
            )
            return Path(run_dir)
        stem.parent.mkdir(parents=True, exist_ok=True)
        while True:
            directory = Path(f"{stem}__{time.strftime('%Y%m%d-%H%M%S')}")
            with suppress(FileExistsError):
                directory.mkdir()
                return directory
            time.sleep(0.2)  # a concurrent run has this second's name
    except OSError as error:
        raise UsageError(f"cannot create the directory; try another --run-dir ({error})") from None


def format_path_argument(path: Path) -> str:
    """Spells `path` so that a command line reads it neither as a flag nor as None."""
    return f"./{path}" if str(path).startswith("-") or str(path) == "None" else str(path)
