"""The library interface: train(args), main(args) and their results."""

import copy
import dataclasses
import gc
import json
import multiprocessing
import os
import random
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from support.faulty_envs import (
    MatchCue,
    format_flags,
    get_env_settings,
    get_space_kwargs,
    get_tiny_settings,
    run_process,
    train_tiny,
)
from support.helpers import ROOT, have_equal_tensors, read_checkpoint, read_evaluation
from support.toy_settings import ALL_SCRIPTS, SINGLE_PROCESS_SCRIPTS, parametrize_scripts
from torch.distributions import Distribution

import a3c_shared
import dqn_rainbow
import ppo_atari
import ppo_control
from common import runtime
from common.args import parse_args, resolve_args
from common.errors import UsageError
from common.evaluation import load_agent
from common.flags import PixelArgs

PRESETS = [(script, preset) for script in ALL_SCRIPTS for preset in script.Args.presets]


def make_factory(script):
    kwargs = get_space_kwargs(script)
    return lambda: MatchCue(**kwargs)


def make_args(script, run_directory, **overrides):
    return script.Args(**get_tiny_settings(script, run_dir=run_directory, **overrides))


def get_local_settings(script):
    """The settings that are not inherited from a saved run."""
    settings = get_tiny_settings(script)
    return {name: settings[name] for name in {"device", "num_threads", "precision"} & {*settings}}


def get_process_state():
    wakeup_fd = signal.set_wakeup_fd(-1)
    signal.set_wakeup_fd(wakeup_fd)
    return {
        "random": random.getstate(),
        "numpy": (np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        "torch": torch.get_rng_state().tolist(),
        "threads": (torch.get_num_threads(), cv2.getNumThreads()),
        "torch_modes": (torch.is_grad_enabled(), torch.get_default_dtype()),
        "validate_args": Distribution._validate_args,
        "signals": [signal.getsignal(number) for number in signal.Signals],
        "signal_mask": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "wakeup_fd": wakeup_fd,
        "sys.path": list(sys.path),
        "cwd": os.getcwd(),
        "frozen_objects": gc.get_freeze_count(),
        "children": multiprocessing.active_children(),
    }


@pytest.fixture
def use_two_threads():
    """Differs from the runs' --num-threads, so that a missing restore is visible."""
    with runtime.use_threads(2):
        yield


@pytest.mark.slow
@parametrize_scripts()
def test_train_returns_a_result_and_has_no_side_effects(script, tmp_path, use_two_threads):
    args, factory = make_args(script, tmp_path), make_factory(script)
    args_state, process_state = copy.deepcopy(vars(args)), get_process_state()

    result = script.train(args, env_factory=factory)

    assert vars(args) == args_state and get_process_state() == process_state
    assert isinstance(result.agent, script.Agent) and not result.agent.training
    assert have_equal_tensors(result.agent.state_dict(), read_checkpoint(tmp_path)["agent"])
    assert result.run_directory == tmp_path
    assert result.evaluation == read_evaluation(tmp_path)

    args = script.Args(evaluate=tmp_path, eval_episodes=2, **get_local_settings(script))
    evaluated = script.train(args, env_factory=factory)

    assert get_process_state() == process_state
    assert evaluated.evaluation == read_evaluation(evaluated.run_directory)
    assert evaluated.evaluation["returns"] == result.evaluation["returns"]


def test_process_state_is_restored_after_an_exception_and_after_loading(tmp_path, use_two_threads):
    process_state = get_process_state()
    with pytest.raises(RuntimeError, match="simulator failure"):
        train_tiny(ppo_control, tmp_path, "Faulty", dict(fault="raise"))
    assert get_process_state() == process_state
    load_agent(ppo_control.Args(evaluate=tmp_path), ppo_control.Agent)
    assert get_process_state() == process_state


@pytest.mark.slow
@parametrize_scripts(SINGLE_PROCESS_SCRIPTS)
def test_second_run_in_a_thread_equals_the_first(script, tmp_path):
    first = script.train(make_args(script, tmp_path / "first"), make_factory(script))
    with ThreadPoolExecutor() as pool:
        args = make_args(script, tmp_path / "second")
        second = pool.submit(script.train, args, make_factory(script)).result()
    assert have_equal_tensors(first.agent.state_dict(), second.agent.state_dict())
    assert first.evaluation["returns"] == second.evaluation["returns"]


@pytest.mark.slow
def test_a3c_trains_in_a_thread_on_a_class_that_cannot_be_imported(tmp_path):
    class NotebookEnv(MatchCue):
        def __init__(self):
            super().__init__(pixels=True, horizon=7)

    with ThreadPoolExecutor() as pool:
        result = pool.submit(
            a3c_shared.train, make_args(a3c_shared, tmp_path), NotebookEnv
        ).result()
    assert result.evaluation["lengths"] == [7, 7]
    assert read_checkpoint(tmp_path)["step"] >= 128


@pytest.mark.slow
@parametrize_scripts(SINGLE_PROCESS_SCRIPTS)
def test_factory_run_needs_the_factory_again(script, tmp_path):
    script.train(make_args(script, tmp_path, eval_episodes=0), make_factory(script))
    for mode in ("resume", "evaluate", "init_from"):
        with pytest.raises(UsageError, match="env_factory="):
            argv = [f"--{mode}", str(tmp_path), "--eval-episodes", "1"]
            script.train(parse_args(script.Args, argv=argv))
    args = script.Args(resume=tmp_path, total_timesteps=256, **get_local_settings(script))
    result = script.train(args, env_factory=make_factory(script))
    assert result.evaluation is None and read_checkpoint(tmp_path)["step"] >= 256


@pytest.mark.parametrize("mode", ["resume", "evaluate"])
def test_renamed_factory_receives_the_saved_env_kwargs(mode, tmp_path):
    ppo_control.train(make_args(ppo_control, tmp_path, env_kwargs='{"horizon": 4}'), MatchCue)
    args = ppo_control.Args(**{mode: tmp_path})
    if mode == "resume":
        args.total_timesteps = 256
    result = ppo_control.train(args, env_factory=lambda **kwargs: MatchCue(**kwargs))
    assert set(result.evaluation["lengths"]) == {4}


def test_factory_that_returns_no_env_is_refused(tmp_path):
    with pytest.raises(UsageError, match="not a gymnasium.Env"):
        ppo_control.train(make_args(ppo_control, tmp_path), lambda: MatchCue)


@pytest.mark.parametrize(
    ("script", "preset"), PRESETS, ids=lambda value: getattr(value, "__name__", value)
)
def test_preset_in_args_means_the_same_as_the_flag(script, preset):
    expected = parse_args(script.Args, argv=["--preset", preset, "--num-envs", "2"])
    assigned = script.Args(num_envs=2)
    assigned.preset = preset
    replaced = dataclasses.replace(script.Args(num_envs=2), preset=preset)
    for args in (script.Args(preset=preset, num_envs=2), assigned, replaced):
        assert resolve_args(args) == expected
    for name, value in (script.PRESETS[preset] | dict(num_envs=2)).items():
        assert getattr(expected, name) == value


def test_explicit_value_that_equals_the_default_overrides_the_preset():
    default = ppo_control.Args().num_envs
    assigned = ppo_control.Args(preset="paper")
    assigned.num_envs = default
    replaced = dataclasses.replace(ppo_control.Args(preset="paper"), num_envs=default)
    for args in (ppo_control.Args(preset="paper", num_envs=default), assigned, replaced):
        assert resolve_args(args).num_envs == default != ppo_control.PRESETS["paper"]["num_envs"]


@pytest.mark.slow
def test_main_with_a_preset_trains_like_the_command_line(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "tune_allocator", lambda: None)
    settings = dict(preset="paper", device="cpu", num_steps=64, total_timesteps=64, eval_episodes=0)
    result = ppo_control.main(ppo_control.Args(**settings, run_dir=tmp_path / "library"))
    flags = [*format_flags(settings).split(), "--run-dir", str(tmp_path / "cli")]
    monkeypatch.setattr(sys, "argv", ["ppo_control.py", *flags])
    ppo_control.main(parse_args(ppo_control.Args))
    assert have_equal_tensors(result.agent.state_dict(), read_checkpoint(tmp_path / "cli")["agent"])


def test_replace_on_parsed_args_keeps_the_saved_settings(tmp_path):
    train_tiny(ppo_control, tmp_path, hidden_size=8, learning_rate=0.123)
    args = parse_args(ppo_control.Args, argv=["--resume", str(tmp_path)])
    ppo_control.train(dataclasses.replace(args, total_timesteps=256, gamma=0.5))
    saved = json.loads((tmp_path / "args.json").read_text())
    assert (saved["hidden_size"], saved["learning_rate"], saved["gamma"]) == (8, 0.123, 0.5)


def test_args_accept_numpy_scalars(tmp_path):
    train_tiny(ppo_control, tmp_path, seed=np.int64(3), gamma=np.float32(0.5))
    assert read_checkpoint(tmp_path)["args"]["seed"] == 3


@parametrize_scripts()
def test_train_raises_and_main_exits_and_only_main_tunes_the_allocator(script, monkeypatch):
    calls = []
    monkeypatch.setattr(runtime, "tune_allocator", lambda: calls.append("tune"))
    with pytest.raises(UsageError, match="--num-envs must be"):
        script.train(script.Args(num_envs=0))
    assert not calls
    with pytest.raises(SystemExit, match="^error: --num-envs must be[^\n]*$"):
        script.main(script.Args(num_envs=0))
    assert calls


@pytest.mark.slow
@parametrize_scripts()
def test_ctrl_c_raises_after_saving(script, tmp_path):
    kwargs, pid, process_state = get_space_kwargs(script), os.getpid(), get_process_state()

    class InterruptingEnv(MatchCue):
        total_step_count = 0

        def step(self, action):
            self.total_step_count += 1
            if self.total_step_count == 40:
                os.kill(pid, signal.SIGINT)
            return super().step(action)

    args = make_args(script, tmp_path, num_envs=1, total_timesteps=1_000_000)
    with pytest.raises(KeyboardInterrupt):
        script.train(args, env_factory=lambda: InterruptingEnv(**kwargs))
    assert 0 < read_checkpoint(tmp_path)["step"] < 1_000_000
    assert not json.loads((tmp_path / "args.json").read_text())["finished"]
    assert get_process_state()["signals"] == process_state["signals"]


@pytest.mark.slow
@parametrize_scripts()
def test_on_evaluation_receives_each_evaluation_and_can_stop_the_run(script, tmp_path):
    evaluations = []

    def stop_at_the_third(evaluation):
        evaluations.append(evaluation)
        return len(evaluations) == 3

    args = make_args(script, tmp_path, eval_every=64, total_timesteps=1_000_000)
    result = script.train(args, make_factory(script), on_evaluation=stop_at_the_third)

    assert [len(evaluation["returns"]) for evaluation in evaluations] == [2, 2, 2]
    assert all(evaluation["mean"] == np.mean(evaluation["returns"]) for evaluation in evaluations)
    assert result.evaluation["step"] < 1_000_000
    if script is not a3c_shared:  # its workers do not pause
        assert [evaluation["step"] // 64 for evaluation in evaluations] == [1, 2, 3]
        assert result.evaluation["step"] == evaluations[-1]["step"]


@pytest.mark.slow
def test_on_evaluation_does_not_change_the_weights(tmp_path):
    args = make_args(dqn_rainbow, tmp_path / "observed", eval_every=32)
    observed = dqn_rainbow.train(args, make_factory(dqn_rainbow), lambda evaluation: None)
    expected = dqn_rainbow.train(make_args(dqn_rainbow, tmp_path / "x"), make_factory(dqn_rainbow))
    assert have_equal_tensors(observed.agent.state_dict(), expected.agent.state_dict())


def test_exception_in_on_evaluation_propagates_after_saving(tmp_path):
    args = make_args(ppo_control, tmp_path, eval_every=64)
    with pytest.raises(ZeroDivisionError):
        ppo_control.train(args, MatchCue, on_evaluation=lambda evaluation: 1 / 0)
    assert read_checkpoint(tmp_path)["step"] == 64


def test_on_evaluation_without_eval_every_is_refused(tmp_path):
    with pytest.raises(UsageError, match="eval_every"):
        ppo_control.train(make_args(ppo_control, tmp_path), MatchCue, on_evaluation=print)


@pytest.mark.slow
def test_train_imports_only_the_selected_backend_and_leaves_no_thread(tmp_path):
    names = [script.__name__ for script in ALL_SCRIPTS]
    control_settings = get_tiny_settings(ppo_control, run_dir="control")
    image_settings = get_tiny_settings(ppo_atari, run_dir="image", **get_env_settings(ppo_atari))
    (tmp_path / "program.py").write_text(
        f"""
import multiprocessing, threading
import sys
import {", ".join(names)}

def get_backends():
    return {{"ale_py", "vizdoom", "stable_retro", "mujoco", "pandas"}} & sys.modules.keys()

ppo_control.train(ppo_control.Args(**{control_settings}))
ppo_atari.train(ppo_atari.Args(**{image_settings}))
assert not get_backends(), get_backends()
assert multiprocessing.get_start_method(allow_none=True) is None
assert threading.active_count() == 1
ppo_atari.train(ppo_atari.Args(**{get_tiny_settings(ppo_atari, run_dir="atari")}))
assert get_backends() == {{"ale_py"}}, get_backends()
""".replace("import sys\n", f"import sys\nsys.path.append({str(ROOT)!r})\n")
    )
    status, output = run_process("program.py", "", tmp_path)
    assert status == 0, output


def test_common_names_no_script_and_no_flag_of_a_single_script():
    fields = [field.name for script in ALL_SCRIPTS for field in dataclasses.fields(script.Args)]
    own_fields = {name for name in fields if fields.count(name) == 1}
    own_fields -= {field.name for field in dataclasses.fields(PixelArgs)}
    own_fields -= {"num_workers"}  # prepare_run checks the memory for those processes
    flags = "|".join(name.replace("_", "-") for name in own_fields)
    pattern = re.compile(rf"--(no-)?({flags})(?![\w-])|\bargs\.({'|'.join(own_fields)})\b")
    script_names = {script.__name__ for script in ALL_SCRIPTS}
    # Backends name the flags that they implement, and a refusal names the script to use instead.
    may_name_flags = {"migrations", "levels", "multimodal", "procgen"}
    may_name_scripts = {"migrations", "env_config", "batched", "levels", "spaces"}
    for path in (ROOT / "common").rglob("*.py"):
        source = path.read_text()
        if path.stem not in may_name_flags:
            assert not (match := pattern.search(source)), f"{path.name} names {match[0]}"
        if path.stem not in may_name_scripts:
            assert not [name for name in script_names if name in source], path.name
