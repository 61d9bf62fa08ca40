"""Runs one script over a grid of environments, seeds and flags, with one process per run.

    python tools/sweep.py ppo_control.py --env-ids CartPole-v1 Acrobot-v1 --seeds 1 2 3 \\
        --grid learning-rate=1e-3,3e-4 memory=true,false -- --total-timesteps 50000

Arguments after the -- separator are passed to every run. Repeating the command skips finished
runs and resumes unfinished ones.
"""

import hashlib
import importlib.util
import itertools
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import tyro
from plainrl.tools.scripts import SCRIPT_NAMES

from common.errors import UsageError, exit_on_error, import_extra, require

RESERVED_FLAGS = {"--seed", "--run-dir", "--exp-name", "--resume", "--evaluate"}
PROCESS_POLL_SECONDS = 0.05
SLURM_POLL_SECONDS = 10
KILL_TIMEOUT_SECONDS = 8  # between the watchdog's SIGTERM and its SIGKILL
LOG_START_PREFIX = "sweep: starting "
LOG_EXIT_PREFIX = "sweep: the process "

# Each line on stdin lists the PIDs of the active runs. EOF means that the sweep has exited, even
# by SIGKILL. Unlike PR_SET_PDEATHSIG, this is portable and can escalate from SIGTERM to SIGKILL.
WATCHDOG_SOURCE = """
import collections, contextlib, sys, psutil

runs, descendants = [], []
for pid in "".join(collections.deque(sys.stdin, maxlen=1)).split():
    with contextlib.suppress(psutil.Error):
        runs.append(psutil.Process(int(pid)))
        descendants += runs[-1].children(recursive=True)
        runs[-1].terminate()
for process in psutil.wait_procs(runs + descendants, timeout=int(sys.argv[1]))[1]:
    with contextlib.suppress(psutil.Error):
        process.kill()
"""


@dataclass
class Options:
    script: tyro.conf.Positional[Path]  # training script, such as ppo_atari.py
    env_ids: list[str] = field(default_factory=list)  # empty: the script's default environment
    seeds: list[int] = field(default_factory=lambda: [1, 2, 3])  # one run per seed and setting
    grid: list[str] = field(default_factory=list)  # flag=value,value; every combination runs
    out: Path = Path("runs/sweep")  # output directory, with one subdirectory per run
    cores_per_run: int = 1  # --num-threads of each run, or --num-workers for A3C
    cores: int | None = None  # total core count for local runs; None: all available cores
    slurm: str | None = None  # submit to Slurm, with these JSON parameters: '{"time": 60}'


class Job(NamedTuple):
    script: Path
    flags: list[str]
    run_directory: Path
    core_count: int
    core_flag: str = "--num-threads"  # the flag that receives `core_count`

    @property
    def log_path(self) -> Path:
        return self.run_directory / "log.txt"

    def read_args(self) -> dict[str, Any]:
        try:
            return {**json.loads((self.run_directory / "args.json").read_bytes())}
        except (OSError, ValueError, TypeError):
            return {}

    def is_finished(self) -> bool:
        """Reads args.json, because exit status 0 does not prove that training completed."""
        return self.read_args().get("finished") is True

    def build_command(self) -> list[str]:
        flags, directory_flag = self.flags, "--run-dir"
        if (self.run_directory / "checkpoint.pt").exists():
            # The flags are repeated: --device is not saved, and an untrusted checkpoint requires
            # an explicit --env-id. Only --init-from conflicts with --resume.
            groups = [g for g in group_by_flag(flags) if get_flag_name(g[0]) != "--init-from"]
            flags, directory_flag = sum(groups, []), "--resume"
        return [
            *(sys.executable, format_path_argument(self.script)),
            *(self.core_flag, str(self.core_count)),
            *flags,
            *(directory_flag, format_path_argument(self.run_directory)),
        ]

    def start_process(self, **popen_options: Any) -> subprocess.Popen:
        command = self.build_command()
        self.run_directory.mkdir(parents=True, exist_ok=True)
        self.append_to_log(LOG_START_PREFIX + shlex.join(command))
        # Buffered stdout would be written at exit, after the error message on stderr.
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        with open(self.log_path, "ab") as log:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                **popen_options,
            )

    def append_to_log(self, line: str) -> None:
        with suppress(OSError), open(self.log_path, "ab") as log:  # the disk may be full
            log.write(os.fsencode("\n" * (log.tell() > 0) + line + "\n"))

    def log_exit_status(self, status: int) -> None:
        if status < 0:
            cause = f"was terminated by signal {-status} ({signal.strsignal(-status)})"
        else:
            cause = f"exited with status {status}"
        self.append_to_log(LOG_EXIT_PREFIX + cause)


def format_path_argument(path: Path) -> str:
    """Adds the ./ that pathlib strips, where a parser would read `path` as a flag or as None."""
    text = str(path)
    return os.path.join(os.curdir, text) if text.startswith("-") or text == "None" else text


def get_flag_name(argument: str) -> str:
    """Returns --init-from for --init-from, --init_from and --init-from=PATH."""
    return argument.partition("=")[0].replace("_", "-")


def group_by_flag(arguments: list[str]) -> list[list[str]]:
    """Splits `arguments` into lists of one flag and its values."""
    starts = [index for index, text in enumerate(arguments) if not index or text.startswith("--")]
    return [arguments[start:end] for start, end in itertools.pairwise([*starts, len(arguments)])]


def parse_grid_entry(entry: str) -> list[list[str]]:
    """Converts `name=a,b` to one argument list per value. Commas inside brackets do not split."""
    name, _, text = entry.lstrip("-").partition("=")
    require(name and text.strip(", "), f"--grid expects entries like gamma=0.9,0.99, got {entry!r}")
    name, values = name.replace("_", "-"), [""]
    for part in text.split(","):
        in_brackets = sum(map(values[-1].count, "[{")) > sum(map(values[-1].count, "]}"))
        values += [values.pop() + "," + part] if in_brackets else [part.strip()]
    booleans = {"true": [f"--{name}"], "false": [f"--no-{name}"]}
    return [
        booleans.get(value.lower(), [f"--{name}", *([value] if "{" in value else value.split())])
        for value in values
        if value
    ]


def create_jobs(options: Options, shared_flags: list[str]) -> list[Job]:
    grid_names = [get_flag_name("--" + entry.lstrip("-")) for entry in options.grid]
    require(
        len(set(grid_names)) == len(grid_names),
        "--grid contains a flag twice; list its values in one entry, separated by commas",
    )
    reserved = sorted(RESERVED_FLAGS & {*grid_names, *map(get_flag_name, shared_flags)})
    require(not reserved, f"{' '.join(reserved)} is reserved by the sweep; use --seeds and --out")
    axes = [
        [["--env-id", env_id] for env_id in options.env_ids] or [[]],
        *map(parse_grid_entry, options.grid),
        [["--seed", str(seed)] for seed in options.seeds],
    ]
    jobs = {}
    for combination in itertools.product(*axes):
        run_flags = sum(combination, [])
        flags = [*shared_flags, *run_flags]
        # The digest prevents a run with different flags from reusing the directory.
        sorted_groups = sorted(group_by_flag(flags), key=lambda group: group[0])
        digest = hashlib.sha256(json.dumps(sorted_groups).encode()).hexdigest()[:8]
        name = "_".join([options.script.stem, *(text.removeprefix("--") for text in run_flags)])
        name = re.sub(r"[^\w.-]", "-", name)[:180]
        name = name.encode()[:245].decode(errors="ignore")  # NAME_MAX is 255 bytes
        run_directory = options.out / f"{name}__{digest}"
        jobs[run_directory] = Job(options.script, flags, run_directory, options.cores_per_run)
    return list(jobs.values())


def read_script_help(script: Path) -> str:
    """Only the script's parser knows its flags, since it may import or subclass its `Args`."""
    command = [sys.executable, format_path_argument(script), "--help"]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    return re.sub(r"\x1b\[[\d;]*m", "", result.stdout.decode(errors="replace"))  # ANSI colours


def select_core_flag(script_help: str, flags: list[str]) -> str:
    """Returns --num-workers if the run starts A3C workers, and otherwise --num-threads."""
    if not re.search(r"(?m)^\W*--num-workers (\{|[A-Z])", script_help):
        return "--num-threads"
    pattern = r"(?ms)^\W*--(preset|synchronous)(?:, --| \{).*?\(default:\W*(\w+)"
    defaults, text = dict(re.findall(pattern, script_help)), " ".join(flags)
    preset = [defaults.get("preset"), *re.findall(r"--preset[= ](\S+)", text)][-1]
    is_synchronous = preset == "a2c" or defaults.get("synchronous") == "True"
    if switches := re.findall(r"--(no[-_])?synchronous", text):
        is_synchronous = not switches[-1]
    return "--num-threads" if is_synchronous else "--num-workers"


def list_edited_envs(jobs: list[Job]) -> list[str]:
    """Returns the ids of the environments whose source file differs between runs."""
    versions = {(args.get("env_id"), args.get("env_digest")) for args in map(Job.read_args, jobs)}
    counts = Counter(str(env_id) for env_id, digest in versions if digest)
    return sorted(env_id for env_id, count in counts.items() if count > 1)


def print_message(message: str) -> None:
    """Prints `message`. A closed terminal or pipe must not stop the sweep."""
    try:
        print(message, flush=True)
    except OSError:
        with open(os.devnull, "w") as null_device:  # otherwise the flush at exit fails too
            os.dup2(null_device.fileno(), sys.stdout.fileno())


@contextmanager
def record_signals(signal_numbers: Iterable[int]) -> Iterator[list[int]]:
    """Yields a list to which each received signal is appended; restores the handlers on exit."""
    received: list[int] = []
    with ExitStack() as stack:
        for number in signal_numbers:
            previous_handler = signal.signal(number, lambda number, _: received.append(number))
            stack.callback(signal.signal, number, previous_handler)
        yield received


def run_locally(jobs: list[Job], max_parallel_runs: int) -> None:
    """Runs `jobs`. On a stop signal, waits until each active run has saved, and then exits."""
    stop_signals = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        stop_signals.append(signal.SIGHUP)
    pending = jobs[::-1]
    active: dict[subprocess.Popen, Job] = {}
    with (
        record_signals(stop_signals) as received_signals,
        subprocess.Popen(
            [sys.executable, "-P", "-c", WATCHDOG_SOURCE, str(KILL_TIMEOUT_SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # does not receive the terminal's SIGINT and SIGHUP
        ) as watchdog,
    ):

        def update_watchdog() -> None:
            assert watchdog.stdin is not None
            with suppress(OSError):
                watchdog.stdin.write(f"{' '.join(str(run.pid) for run in active)}\n".encode())

        def reap_process(process: subprocess.Popen) -> None:
            active[process].log_exit_status(process.wait())
            del active[process]
            update_watchdog()

        try:
            while (pending or active) and not received_signals:
                if pending and len(active) < max_parallel_runs:
                    job = pending.pop()
                    active[job.start_process()] = job
                    update_watchdog()
                    continue
                time.sleep(PROCESS_POLL_SECONDS)
                for process, job in list(active.items()):
                    if process.poll() is not None and not received_signals:
                        reap_process(process)
                        status = "finished" if job.is_finished() else "failed"
                        print_message(f"{status}: {format_path_argument(job.run_directory)}")
        except OSError as error:
            raise UsageError(f"cannot start a run: {error}") from None
        finally:
            for process in active:
                process.terminate()
            for process in list(active):
                reap_process(process)
    if received_signals:
        print_message("interrupted; repeat the command to resume")
        sys.exit(128 + received_signals[0])


class SlurmTask:
    """Runs one job on a compute node, and succeeds only if the run finishes.

    It is pickled by value, so it must not reference `common`, which the node may fail to import.
    """

    def __call__(self, job: Job) -> None:
        import submitit

        if job.is_finished():
            return
        # Slurm sends this signal before the time limit. submitit's handler requeues the job.
        requeue_signal = signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]
        with record_signals([signal.SIGTERM, requeue_signal]) as received_signals:
            # The run may receive `requeue_signal` too, and its default action is to terminate.
            process = job.start_process(
                preexec_fn=lambda: signal.signal(requeue_signal, signal.SIG_IGN)
            )
            while process.poll() is None and not received_signals:
                time.sleep(PROCESS_POLL_SECONDS)
            process.terminate()
            job.log_exit_status(process.wait())
        if job.is_finished():
            return
        # Pre-emption and scancel both send SIGTERM. A job is still RUNNING during a pre-emption's
        # grace time, but not after scancel, which a requeue would undo.
        if requeue_signal in received_signals or (
            received_signals and get_slurm_state(submitit.JobEnvironment().job_id) == "RUNNING"
        ):
            signal.raise_signal(requeue_signal)
        raise RuntimeError(f"the run is unfinished; see {job.log_path}")

    def checkpoint(self, job: Job) -> Any:
        """Returns the task that submitit requeues. The run has already saved its checkpoint."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(SlurmTask(), job)


def get_slurm_state(job_id: str) -> str | None:
    command = ["squeue", "--noheader", "--jobs", job_id, "--format", "%T"]
    try:
        return subprocess.check_output(command, text=True, timeout=20).strip()
    except (OSError, subprocess.SubprocessError):
        return None


def get_queued_job_ids() -> set[str]:
    command = ["squeue", "--me", "--noheader", "--array", "--format", "%i"]
    return set(subprocess.check_output(command, text=True).split())


def run_on_slurm(jobs: list[Job], options: Options) -> None:
    """Submits the jobs that are not queued yet, and waits until all have left the queue."""
    submitit = import_extra("submitit")
    id_paths = [job.run_directory / "slurm_job.txt" for job in jobs]
    try:
        executor = submitit.SlurmExecutor(options.out.absolute() / "slurm", max_num_timeout=1000)
        defaults = {"time": 60, "cpus_per_task": options.cores_per_run, "job_name": "plainrl"}
        executor.update_parameters(**defaults | json.loads(str(options.slurm)))
        queued_ids = get_queued_job_ids()
        queued = {p.parent for p in id_paths if p.exists() and p.read_text() in queued_ids}
        new_jobs = [job for job in jobs if job.run_directory not in queued]
        submissions = executor.map_array(SlurmTask(), new_jobs) if new_jobs else []
        for job, submission in zip(new_jobs, submissions, strict=True):
            job.run_directory.mkdir(parents=True, exist_ok=True)
            (job.run_directory / "slurm_job.txt").write_text(submission.job_id)
        print_message(f"submitted {len(new_jobs)} jobs; Ctrl-C does not cancel them")
        while get_queued_job_ids() & {path.read_text() for path in id_paths}:
            time.sleep(SLURM_POLL_SECONDS)
    except (OSError, RuntimeError, TypeError, ValueError, subprocess.SubprocessError) as error:
        raise UsageError(f"check Slurm and the JSON in --slurm {options.slurm}: {error}") from None
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def extract_error_lines(log_text: str) -> list[str]:
    """Returns the last attempt's error and exit status, without the output that followed it."""
    _, separator, attempt = log_text.rpartition(LOG_START_PREFIX)
    lines = [line for line in attempt.splitlines()[bool(separator) :] if line.strip()]
    exit_lines = [line for line in lines if line.startswith(LOG_EXIT_PREFIX)]
    # nanobind's leak report is 26 lines long, and is printed after any error.
    excluded = re.compile(rf"{LOG_EXIT_PREFIX}|nanobind: | - (leaked|\.\.\.) |See \S+nanobind")
    lines = [line for line in lines if not excluded.match(line)]
    error_lines = lines[-12:]
    for index, line in enumerate(lines):
        if line.startswith("error: "):
            error_lines = [line]
        elif line.startswith("Traceback (most recent call last)"):
            if index and lines[index - 1].startswith("Exception ignored"):  # raised at shutdown
                continue
            frames = list(itertools.takewhile(lambda text: text[0] == " ", lines[index + 1 :]))
            message_index = index + 1 + len(frames)
            error_lines = frames[-3:] + lines[message_index : message_index + 3]
    return error_lines + exit_lines


def format_failure(job: Job, options: Options) -> str:
    try:
        lines = extract_error_lines(job.log_path.read_text("utf-8", errors="replace"))
    except OSError:
        lines = ["the run wrote no log"]
    if options.slurm is not None:
        lines.append(f"Slurm's logs are in {format_path_argument(options.out / 'slurm')}")
    return "\n  ".join([f"\nFAILED {format_path_argument(job.log_path)}", *lines])


def get_default_core_count() -> int:
    from common.runtime import count_available_cores  # deferred, because it imports torch

    return count_available_cores()


def resolve_script_path(script: Path) -> Path:
    """A script's bare file name selects PlainRL's own copy, unless that file exists here."""
    if not script.exists() and str(script) in [f"{name}.py" for name in SCRIPT_NAMES]:
        spec = importlib.util.find_spec(script.stem)
        if spec and spec.origin:
            return Path(spec.origin)
    return script


def main(options: Options, shared_flags: list[str]) -> None:
    options = replace(options, script=resolve_script_path(options.script))
    require(options.script.is_file(), f"the script {options.script} does not exist")
    require(options.seeds, "--seeds requires at least one value")
    for flag, value in (("--cores", options.cores), ("--cores-per-run", options.cores_per_run)):
        require(value is None or value > 0, f"{flag} must be at least 1, got {value}")
    jobs = create_jobs(options, shared_flags)
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot create --out {options.out}: {error.strerror}") from None
    pending = [job for job in jobs if not job.is_finished()]
    print_message(f"{len(jobs)} runs, of which {len(jobs) - len(pending)} have finished")
    script_help = read_script_help(options.script) if pending else ""
    pending = [job._replace(core_flag=select_core_flag(script_help, job.flags)) for job in pending]
    if options.slurm is not None:
        run_on_slurm(pending, options)
    else:
        core_count = options.cores or get_default_core_count()
        run_locally(pending, max(1, core_count // options.cores_per_run))
    for env_id in list_edited_envs(jobs):
        print_message(
            f"warning: {env_id} was edited between runs, so the report separates them; "
            "to train every run on the current version, use another --out"
        )
    failed = [job for job in pending if not job.is_finished()]
    for job in failed:
        print_message(format_failure(job, options))
    require(
        not failed,
        f"{len(failed)} of {len(jobs)} runs failed or are unfinished; "
        "repeat the command to resume them",
    )
    paths = [Path(__file__).with_name("report.py"), options.out]
    print_message(f"compare: {shlex.join([sys.executable, *map(format_path_argument, paths)])}")


def run_cli() -> None:
    with exit_on_error():
        separator_index = [*sys.argv, "--"].index("--")
        sweep_flags = sys.argv[1:separator_index]
        require(sweep_flags.count("--grid") < 2, "pass --grid once, followed by all its entries")
        main(
            tyro.cli(Options, args=sweep_flags, description=__doc__),
            sys.argv[separator_index + 1 :],
        )


if __name__ == "__main__":
    run_cli()
