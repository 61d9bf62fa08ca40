import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from common.errors import UsageError
from tools import sweep

ROOT = Path(__file__).parents[2]

# Trains for as long as the file `block` exists in the working directory.
FAKE_SCRIPT = """
import argparse, atexit, json, os, signal, sys, time
from pathlib import Path

parser = argparse.ArgumentParser()
for flag in ("--run-dir", "--resume", "--seed", "--num-threads", "--fault"):
    parser.add_argument(flag)
args = parser.parse_args()
directory = Path(args.resume or args.run_dir)

def save_and_exit(number, frame):
    time.sleep(0.2)
    (directory / "checkpoint.pt").touch()
    print("saved")
    sys.exit(128 + number)

signal.signal(signal.SIGTERM, signal.SIG_IGN if args.fault == "hang" else save_and_exit)
settings = {"env_id": "Fake-v0", "script": "train.py", "finished": False}
(directory / "args.json").write_text(json.dumps(settings))
(directory / "episodes.csv").write_text("step,seconds,return,length\\n1,1,1,1\\n")
(directory / "pid.tmp").write_text(str(os.getpid()))
(directory / "pid.tmp").replace(directory / "pid")
while Path("block").exists():
    time.sleep(0.02)
if args.fault:
    atexit.register(print, "shutdown warning\\n" * 30, file=sys.stderr)
if args.fault == "exception":
    raise ValueError("invalid reward")
if args.fault == "usage":
    sys.exit("error: invalid flag value")
if args.fault == "sigkill":
    os.kill(os.getpid(), signal.SIGKILL)
if args.fault != "early-exit":
    (directory / "args.json").write_text(json.dumps(settings | {"finished": True}))
"""

# The file `state` holds the state of job 7, and exists while the job is in the queue.
MOCK_SLURM_COMMANDS = {
    "sbatch": 'cp "$1" job.sh; echo RUNNING > state; echo >> submissions; echo "Submitted job 7"',
    "srun": 'shift 5; exec "$@"',
    "scontrol": 'echo "$@" >> scontrol_calls',
    "squeue": """
        case "$*" in *%T*) cat state; exit;; esac
        # Blocks instead of listing the job, to skip the sweep's polling interval.
        while [ -e state ]; do sleep 0.02; done
    """,
}


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} seconds"
        time.sleep(0.02)
    return result


def wait_for_runs(count=1):
    wait_until(lambda: len(list(Path().glob("out/*/pid"))) == count)
    return [psutil.Process(int(path.read_text())) for path in Path().glob("out/*/pid")]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def count_checkpoints():
    return len(list(Path().glob("out/*/checkpoint.pt")))


def create_options(**overrides):
    defaults = dict(script=Path("train.py"), seeds=[1], out=Path("out"), cores=2)
    return sweep.Options(**defaults | overrides)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(FAKE_SCRIPT)


@pytest.fixture
def start_process():
    processes = []

    def start(command, **options):
        streams = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        processes.append(subprocess.Popen(command, start_new_session=True, **streams, **options))
        return processes[-1]

    yield start
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.stdout.close()
        process.wait()


@pytest.fixture
def start_sweep(start_process):
    def start(flags="", sighup_handler=signal.SIG_DFL, program=(ROOT / "tools/sweep.py",)):
        """Starts a sweep whose runs train until the file `block` is deleted."""
        Path("block").touch()
        command = [sys.executable, *program, "train.py", "--out", "out"]
        return start_process(
            [*command, *flags.split()],
            preexec_fn=lambda: signal.signal(signal.SIGHUP, sighup_handler),
        )

    return start


@pytest.fixture
def start_slurm_job(tmp_path, monkeypatch, start_process):
    """Puts mock Slurm commands on PATH. Returns a function that starts the submitted job."""
    pytest.importorskip("submitit")
    Path("bin").mkdir()
    for name, source in MOCK_SLURM_COMMANDS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{source}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")

    def start():
        wait_until(lambda: list(Path().glob("out/*/slurm_job.txt")))
        *setup_lines, command = Path("job.sh").read_text().strip().splitlines()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("SLURM_")}
        source = "\n".join([*setup_lines, f"exec {command}"])
        return start_process(["sh", "-c", source], env=environment | {"SLURM_JOB_ID": "7"})

    return start


def test_grid_expands_to_flags():
    grid = ["anneal_lr=true,False", 'env-kwargs={"a": 1, "b": [2, 3]},{}', "hidden-sizes=8 8"]
    options = create_options(env_ids=["../A/b-v0"], seeds=[7], grid=grid)
    jobs = sweep.create_jobs(options, ["--x", "1"])
    assert len({job.run_directory for job in jobs}) == 4
    assert {job.run_directory.parent for job in jobs} == {Path("out")}
    assert jobs[2].flags == [
        *("--x", "1", "--env-id", "../A/b-v0", "--no-anneal-lr"),
        *("--env-kwargs", '{"a": 1, "b": [2, 3]}', "--hidden-sizes", "8", "8", "--seed", "7"),
    ]


def test_run_directory_depends_on_flag_values_but_not_their_order():
    first, reordered, changed = (
        sweep.create_jobs(create_options(), flags.split())[0].run_directory
        for flags in ("--a 1 --b", "--b --a 1", "--a 2 --b")
    )
    assert first == reordered != changed


@pytest.mark.parametrize("env_id", ["a" * 276, "é" * 276], ids=["ascii", "multibyte"])
def test_long_env_id_gives_a_valid_directory_name(env_id):
    (job,) = sweep.create_jobs(create_options(env_ids=[env_id]), [])
    job.run_directory.mkdir(parents=True)


@pytest.mark.parametrize(("grid", "flags"), [(["seed=1,2"], []), ([], ["--run_dir=a"])])
def test_reserved_flag_is_rejected(grid, flags):
    with pytest.raises(UsageError, match="reserved"):
        sweep.create_jobs(create_options(grid=grid), flags)


@pytest.mark.parametrize("init_flags", [["--init-from", "a"], ["--init_from=a"]])
def test_resume_repeats_all_flags_except_init_from(init_flags):
    flags = ["--env-id", "module:Env", "--env-kwargs", '{"a": 1}', "--device", "cpu"]
    job = sweep.Job(Path("train.py"), [*init_flags, *flags], Path(), 1)
    assert job.build_command()[4:] == [*init_flags, *flags, "--run-dir", "."]
    Path("checkpoint.pt").touch()
    assert job.build_command()[2:] == ["--num-threads", "1", *flags, "--resume", "."]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["-a b'$c", "None"])
def test_printed_command_works_for_any_output_directory(name, capsys):
    pytest.importorskip("matplotlib")
    script = Path("train.py").rename("-train.py")
    sweep.main(create_options(script=script, out=Path(name)), [])
    command = capsys.readouterr().out.partition("compare: ")[2]
    assert shlex.split(command)[0] == sys.executable  # `python` on PATH may be another version
    subprocess.run(command, shell=True, check=True)
    assert "Fake-v0" in Path("report/scores.md").read_text()


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        ("exception", "ValueError: invalid reward"),
        ("usage", "error: invalid flag value"),
        ("sigkill", "terminated by signal 9"),
        ("early-exit", "exited with status 0"),
    ],
)
def test_summary_shows_the_cause_of_a_failure(fault, expected_message, capsys):
    with pytest.raises(UsageError, match="1 of 1 runs failed"):
        sweep.main(create_options(), ["--fault", fault])
    output = capsys.readouterr().out
    assert expected_message in output and "finished: " not in output


@pytest.mark.parametrize(
    "log_text",
    [
        "cause\nnanobind: leaked 20 types!\n" + ' - leaked type "A"\n' * 20,
        "error: cause\nException ignored in: f\nTraceback (most recent call last):\n  f\nOSError\n",
        f"error: previous attempt\n{sweep.LOG_START_PREFIX}python train.py\ncause\n",
    ],
    ids=["leak_report", "shutdown_exception", "previous_attempt"],
)
def test_summary_omits_unrelated_output(log_text):
    (line,) = sweep.extract_error_lines(log_text)
    assert line.endswith("cause")


@pytest.mark.slow
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_stop_signal_saves_every_run_with_stdout_closed(start_sweep, signal_name):
    process = start_sweep("--cores 2")
    runs = wait_for_runs(2)
    process.stdout.close()
    process.send_signal(signal.Signals[signal_name])
    assert process.wait(30) == 128 + signal.Signals[signal_name]
    assert count_checkpoints() == 2 and not any(map(is_alive, runs))
    assert len(list(Path("out").iterdir())) == 2  # the third seed has not started


@pytest.mark.slow
def test_sweep_under_nohup_completes_after_sighup(start_sweep):
    process = start_sweep("--seeds 1 2 --cores 1", sighup_handler=signal.SIG_IGN)
    wait_for_runs()
    process.stdout.close()
    os.killpg(process.pid, signal.SIGHUP)
    Path("block").unlink()
    assert process.wait(30) == 0


@pytest.mark.slow
def test_sigkill_of_the_sweep_leaves_no_run(start_sweep):
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from tools import sweep; "
    code += "sweep.KILL_TIMEOUT_SECONDS = 2; sweep.run_cli()"
    process = start_sweep("--seeds 1 --cores 2 --grid fault=none,hang", program=("-c", code))
    wait_for_runs(2)
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    wait_until(lambda: not any(map(is_alive, descendants)), timeout=10)
    assert count_checkpoints() == 1  # the other run ignores SIGTERM


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signal_name", "send_signal"),
    [("SIGTERM", os.killpg), ("SIGTERM", os.kill), ("SIGUSR2", os.killpg)],
)
def test_preempted_slurm_job_is_requeued(start_sweep, start_slurm_job, signal_name, send_signal):
    process = start_sweep("--seeds 1 --slurm {}")
    task = start_slurm_job()
    wait_for_runs()
    send_signal(task.pid, signal.Signals[signal_name])
    assert task.wait(30) != 0
    assert count_checkpoints() == 1 and Path("scontrol_calls").read_text() == "requeue 7\n"

    Path("block").unlink()
    assert start_slurm_job().wait(30) == 0
    Path("state").unlink()
    assert process.wait(30) == 0
    assert "--resume" in next(Path().glob("out/*/log.txt")).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["cancellation", "exception"])
def test_unfinished_slurm_job_reports_failure(start_sweep, start_slurm_job, cause):
    process = start_sweep("--seeds 1 --slurm {} -- --fault exception")
    task = start_slurm_job()
    wait_for_runs()
    if cause == "cancellation":
        Path("state").write_text("COMPLETING\n")
        os.killpg(task.pid, signal.SIGTERM)
    else:
        Path("block").unlink()
    assert task.wait(30) != 0
    assert not Path("scontrol_calls").exists()
    assert count_checkpoints() == (cause == "cancellation")
    Path("state").unlink()
    assert "1 of 1 runs failed or are unfinished" in process.communicate(timeout=30)[0]
    assert process.returncode == 1


@pytest.mark.usefixtures("start_slurm_job")
def test_queued_slurm_job_is_not_submitted_again(monkeypatch):
    queue_snapshots = iter([set(), set(), {"7"}, set()])  # before and after each submission
    monkeypatch.setattr(sweep, "get_queued_job_ids", lambda: next(queue_snapshots))
    for _ in range(2):
        with pytest.raises(UsageError, match="unfinished"):
            sweep.main(create_options(slurm="{}"), [])
    assert Path("submissions").read_text() == "\n"


@pytest.mark.slow
def test_real_script_is_resumed_and_then_skipped(start_process, capsys):
    script = ROOT / "actor_critic_cartpole.py"
    flags = ["--total-timesteps", "20000", "--eval-episodes", "0", "--device", "cpu"]
    command = [sys.executable, ROOT / "tools/sweep.py", script, "--out", "./-out", "--seeds", "1"]
    process = start_process([*command, "--env-ids", "CartPole-v1", "--", *flags])
    wait_until(lambda: any(path.stat().st_size > 50 for path in Path().glob("-out/*/episodes.csv")))
    process.terminate()
    assert "interrupted" in process.communicate(timeout=30)[0]
    (args_path,) = Path().glob("-out/*/args.json")
    assert not json.loads(args_path.read_text())["finished"]

    options = create_options(script=script, env_ids=["CartPole-v1"], out=Path("-out"))
    sweep.main(options, flags)
    assert json.loads(args_path.read_text())["resume"]
    sweep.main(options, flags)
    assert "1 runs, of which 1 have finished" in capsys.readouterr().out
    assert args_path.with_name("log.txt").read_text().count(sweep.LOG_START_PREFIX) == 2


@pytest.mark.slow
def test_a2c_gets_threads_and_a3c_workers():
    script_help = sweep.read_script_help(ROOT / "a3c_shared.py")
    for flags, expected in [
        ("", "--num-workers"),
        ("--preset a2c", "--num-threads"),
        ("--synchronous", "--num-threads"),
        ("--preset=a2c --no-synchronous", "--num-workers"),
        ("--preset a2c --preset paper", "--num-workers"),
    ]:
        assert sweep.select_core_flag(script_help, flags.split()) == expected


A3C_SUBCLASS = """
import dataclasses, tyro, a3c_shared

@dataclasses.dataclass
class Args(a3c_shared.Args):
    synchronous: bool = {}

tyro.cli(Args)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (A3C_SUBCLASS.format(False), "--num-workers"),
        (A3C_SUBCLASS.format(True), "--num-threads"),
        (f"{FAKE_SCRIPT}# num_workers: 4", "--num-threads"),
    ],
    ids=["a3c_subclass", "a2c_subclass", "comment"],
)
def test_core_budget_follows_the_flags_of_the_script(source, expected, monkeypatch):
    Path("train.py").write_text(source)
    jobs = []
    monkeypatch.setattr(sweep, "run_locally", lambda pending, _: jobs.extend(pending))
    with pytest.raises(UsageError, match="unfinished"):
        sweep.main(create_options(cores_per_run=3), [])
    command = jobs[0].build_command()
    assert command[2:4] == [expected, "3"]


@pytest.mark.slow
@pytest.mark.parametrize(("digest", "has_warning"), [("aa", False), ("bb", True)])
def test_sweep_warns_of_runs_on_an_edited_environment(digest, has_warning, capsys):
    for seeds, env_digest in [([1], "aa"), ([1, 2], digest)]:
        source = FAKE_SCRIPT.replace('{"env_id"', f'{{"env_digest": "{env_digest}", "env_id"')
        Path("train.py").write_text(source)
        sweep.main(create_options(seeds=seeds), [])
    assert ("Fake-v0 was edited" in capsys.readouterr().out) == has_warning
