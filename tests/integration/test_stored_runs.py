"""Run directories in every checkpoint format can be evaluated and resumed."""

import importlib
import json
import shlex
import shutil

import numpy as np
import pytest
import torch
from support.helpers import ROOT, parse_flags, read_checkpoint, read_episodes, run_script
from support.toy_settings import ALL_SCRIPTS

from common.errors import UsageError
from common.evaluation import load_agent

FIXTURES = ROOT / "tests/fixtures"
# Each is "format<version>/<script>" or "format<version>/<script>-<preset>".
RUN_NAMES = sorted(
    path.parent.relative_to(FIXTURES).as_posix() for path in FIXTURES.glob("*/*/checkpoint.pt")
)
REPLAY_SCRIPT_NAMES = ("ddpg_continuous", "dqn_rainbow", "sac_continuous")
EXTRA_MODULES = {"curious_gan": "vizdoom", "ppo_retro": "stable_retro"}


def get_script_name(run_name):
    return run_name.partition("/")[2].partition("-")[0]


def parametrize_runs(*script_names):
    """Selects the stored runs of `script_names`, or all of them by default."""
    names = [n for n in RUN_NAMES if not script_names or get_script_name(n) in script_names]
    return pytest.mark.parametrize("run_name", names)


@pytest.fixture
def script(run_name):
    return importlib.import_module(get_script_name(run_name))


@pytest.fixture
def run_directory(run_name, script, tmp_path):
    if script.__name__ in EXTRA_MODULES:
        pytest.importorskip(EXTRA_MODULES[script.__name__])
    return shutil.copytree(FIXTURES / run_name, tmp_path / "run")


def get_flags(script, flags):
    """Adds the flags that the refusal of an unsigned run asks for, if there is one."""
    flags += " --device cpu" + " --precision float32" * hasattr(script.Args, "precision")
    try:
        parse_flags(script, flags)
    except UsageError as error:
        # Only these were trained with --env-kwargs, or with an --env-id that names a module.
        assert script.__name__ in ("ppo_control", "ppo_multimodal"), error
        flags += str(error).partition("add:")[2]
    return flags


def resume_run(script, run_directory, total_timesteps):
    flags = f"--resume {run_directory} --total-timesteps {total_timesteps}"
    run_script(script, get_flags(script, flags))


def read_settings(run_directory):
    return json.loads((run_directory / "args.json").read_text())


def reload_checkpoint(script, run_directory):
    """Returns checkpoint.pt after a resume of 0 steps, which loads the state and saves it again."""
    settings = read_settings(run_directory) | {"finished": False}  # a finished run is refused
    (run_directory / "args.json").write_text(json.dumps(settings))
    path = run_directory / "checkpoint.pt"
    content = path.read_bytes()
    resume_run(script, run_directory, read_checkpoint(run_directory)["step"])
    assert path.read_bytes() != content
    return read_checkpoint(run_directory)


def get_observation_batches(recorded):
    """A Dict observation is stored as one array per key, named `obs.<key>`."""
    if "obs" in recorded:
        return list(torch.as_tensor(recorded["obs"]))
    arrays = {key.removeprefix("obs."): recorded[key] for key in recorded if key != "action"}
    return [
        {key: torch.as_tensor(array[index]) for key, array in arrays.items()}
        for index in range(len(recorded["action"]))
    ]


def test_every_script_has_a_stored_run():
    assert {get_script_name(name) for name in RUN_NAMES} == {s.__name__ for s in ALL_SCRIPTS}


@parametrize_runs()
def test_agent_selects_the_recorded_actions(run_name, script, run_directory):
    flags = f"--evaluate {run_directory}" + " --greedy" * hasattr(script.Args, "greedy")
    agent, step = load_agent(parse_flags(script, get_flags(script, flags)), script.Agent)
    with np.load(FIXTURES / f"{run_name}.npz") as recorded, torch.no_grad():
        actions = [agent.act(batch).numpy() for batch in get_observation_batches(recorded)]
        np.testing.assert_allclose(actions, recorded["action"], atol=1e-5)
    assert step == read_checkpoint(run_directory)["step"]


@parametrize_runs()
def test_every_checkpoint_file_can_be_evaluated(script, run_directory):
    for path in sorted(run_directory.glob("*.pt")):
        content = path.read_bytes()
        result = run_script(script, get_flags(script, f"--evaluate {path} --eval-episodes 1"))
        assert len(result.evaluation["returns"]) == 1
        assert path.read_bytes() == content


@parametrize_runs()
def test_run_can_be_resumed(script, run_directory):
    def load_parameters():
        args = parse_flags(script, get_flags(script, f"--evaluate {run_directory}"))
        agent, _ = load_agent(args, script.Agent)
        return torch.cat([parameter.flatten() for parameter in agent.parameters()])

    parameters, episodes = load_parameters(), read_episodes(run_directory)
    total_timesteps = read_checkpoint(run_directory)["step"] + 128
    resume_run(script, run_directory, total_timesteps)

    after = read_checkpoint(run_directory)
    assert after["format"] >= 3 and after["step"] >= total_timesteps
    assert not torch.equal(load_parameters(), parameters)
    assert read_episodes(run_directory)[: len(episodes)] == episodes
    assert read_settings(run_directory)["finished"]
    parse_flags(script, f"--evaluate {run_directory}")  # it is signed now


@parametrize_runs()
def test_resume_restores_the_optimizer_state(script, run_directory):
    parts = read_checkpoint(run_directory)["parts"]
    expected = {name: part["state"] for name, part in parts.items() if "param_groups" in part}
    assert expected and all(expected.values())
    restored_parts = reload_checkpoint(script, run_directory)["parts"]
    actual = {name: restored_parts[name]["state"] for name in expected}
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("run_name", ["format3/dqn_rainbow", "format3/dqn_rainbow-vector"])
def test_resume_restores_the_reward_scaler(script, run_directory):
    expected_peak = read_checkpoint(run_directory)["parts"]["reward_scaler"]["peak"]
    peak = reload_checkpoint(script, run_directory)["parts"]["reward_scaler"]["peak"]
    assert peak == expected_peak > 0


@parametrize_runs(*REPLAY_SCRIPT_NAMES)
def test_resume_restores_the_replay_buffer(script, run_directory, monkeypatch, capsys):
    buffers, original_init = [], script.ReplayBuffer.__init__

    def record_buffer(self, *args, **kwargs):
        original_init(self, *args, **kwargs)
        buffers.append(self)

    monkeypatch.setattr(script.ReplayBuffer, "__init__", record_buffer)
    step = read_checkpoint(run_directory)["step"]
    buffer_size = read_settings(run_directory)["buffer_size"]
    resume_run(script, run_directory, step + 8)

    assert "continues with the replay buffer" in capsys.readouterr().out
    (replay,) = buffers
    if script.__name__ == "dqn_rainbow":
        assert len(replay) >= min(step, buffer_size)
        frames = replay.frames[:step]
        assert frames.reshape(len(frames), -1).any(axis=1).all()
    else:  # Pendulum observes the cosine and sine of its angle
        assert len(replay) == min(step + 8, buffer_size)
        for obs in (replay.columns[0], replay.columns[3]):
            np.testing.assert_allclose(np.hypot(*obs[: len(replay), :2].T), 1, atol=1e-5)


@parametrize_runs("ppo_control")
def test_refusal_quotes_the_flags_to_retype(script, run_directory):
    with pytest.raises(UsageError) as raised:
        parse_flags(script, f"--resume {run_directory}")
    words = shlex.split(str(raised.value).partition("add:")[2])
    assert words == ["--env-id", "Pendulum-v1", "--env-kwargs", '{"g": 9.0}']
