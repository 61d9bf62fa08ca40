"""Runs the scripts, in this process or in a subprocess, and reads their run directories."""

import csv
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch

from common.args import parse_args
from common.envs import make_envs
from common.runtime import configure_runtime

ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 180  # for a subprocess or a condition; long enough for a loaded machine


def get_toy_flags(name, **kwargs):
    """The flags that select a class of support.toy_envs, with its constructor's arguments."""
    return f"--env-id support.toy_envs:{name}-v0 --env-kwargs {shlex.quote(json.dumps(kwargs))}"


def parse_flags(script, flags=""):
    """Tests run on one CPU thread, or on the device that PLAINRL_TEST_DEVICE names."""
    device = os.environ.get("PLAINRL_TEST_DEVICE", "cpu")
    argv = ["--device", device, "--num-threads", "1", *shlex.split(flags)]
    return parse_args(script.Args, getattr(script, "PRESETS", None), argv)


def build_agent(script, flags="", num_envs=1):
    """Returns the args, the envs and a newly initialised agent, on the CPU."""
    args = parse_flags(script, f"{flags} --device cpu")
    with configure_runtime(args):
        envs = make_envs(args, num_envs)
        return args, envs, script.Agent(envs, args)


def run_script(script, flags):
    """Calls script.train in this process, and returns its Result."""
    return script.train(parse_flags(script, flags))


def train_and_score(script, flags, run_directory):
    """Returns the mean return of the final evaluation."""
    run_script(script, f"--eval-episodes 32 {flags} --run-dir {run_directory}")
    return read_evaluation(run_directory)["mean"]


def launch_script(script, flags, cwd=ROOT):
    """Starts a module or a file in its own process group, with stderr merged into stdout."""
    paths = [str(ROOT / "tests"), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return subprocess.Popen(
        [sys.executable, getattr(script, "__file__", script), *shlex.split(flags)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def wait_until(condition, timeout_seconds=TIMEOUT_SECONDS):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition is false after {timeout_seconds} s"
        time.sleep(0.02)


def has_exited(process):
    """`process` is a psutil.Process."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def read_checkpoint(run_directory, name="checkpoint.pt"):
    return torch.load(run_directory / name, map_location="cpu", weights_only=True)


def read_evaluation(run_directory):
    return json.loads((run_directory / "eval.json").read_text())


def read_episodes(run_directory):
    if not (run_directory / "episodes.csv").exists():
        return []
    with open(run_directory / "episodes.csv") as file:
        return list(csv.DictReader(file))


def read_settings(run_directory):
    return json.loads((run_directory / "args.json").read_text())


def read_files(directory):
    """The content of each file, to check that a refused command has changed nothing."""
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def have_equal_tensors(first, second):
    return first.keys() == second.keys() and all(
        torch.equal(first[key].cpu(), second[key].cpu()) for key in first
    )
