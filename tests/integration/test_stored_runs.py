"""Run directories in every checkpoint format can be evaluated and resumed."""

import importlib
import json
import shlex
import shutil

import numpy as np
import pytest
import torch
from support.helpers import (
    ROOT,
    parse_flags,
    read_checkpoint,
    read_episodes,
    read_settings,
    run_script,
)
from support.toy_settings import ALL_SCRIPTS

from common.checkpoint import FORMAT
from common.errors import UsageError
from common.evaluation import load_agent
from common.flags import Scope, get_flag_names
from common.rewards import RewardScaler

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


@pytest.mark.slow
@parametrize_runs()
def test_every_checkpoint_file_can_be_evaluated(script, run_directory):
    for path in sorted(run_directory.glob("*.pt")):
        content = path.read_bytes()
        result = run_script(script, get_flags(script, f"--evaluate {path} --eval-episodes 1"))
        assert len(result.evaluation["returns"]) == 1
        assert path.read_bytes() == content


@pytest.mark.slow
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
    assert after["format"] == FORMAT and after["step"] >= total_timesteps
    assert not torch.equal(load_parameters(), parameters)
    assert read_episodes(run_directory)[: len(episodes)] == episodes
    assert read_settings(run_directory)["finished"]
    parse_flags(script, f"--evaluate {run_directory}")  # it is signed now


@pytest.mark.slow
@parametrize_runs()
def test_resume_restores_the_optimizer_state(script, run_directory):
    parts = read_checkpoint(run_directory)["parts"]
    expected = {name: part["state"] for name, part in parts.items() if "param_groups" in part}
    assert expected and all(expected.values())
    restored_parts = reload_checkpoint(script, run_directory)["parts"]
    actual = {name: restored_parts[name]["state"] for name in expected}
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@parametrize_runs()
def test_resume_keeps_every_saved_setting(script, run_directory):
    args = parse_flags(script, get_flags(script, f"--resume {run_directory}"))
    saved = read_checkpoint(run_directory)["args"]
    names = set(get_flag_names(script.Args)) - set(get_flag_names(script.Args, Scope.LOCAL))
    names = names & saved.keys() - {"env_kwargs"}  # a migration may rewrite it
    assert {name: getattr(args, name) for name in names} == {name: saved[name] for name in names}


@pytest.mark.parametrize(
    ("run_name", "expected"),
    [
        ("format1/ppo_atari", dict(distributional=False, weight_decay=0)),
        ("format1/dqn_rainbow", dict(weight_decay=0)),
        ("format1/ppo_control", dict(optimizer="adam", target_kl=None, initial_std=1)),
        ("format3/ppo_control", dict(optimizer="adam", target_kl=None, initial_std=1)),
        ("format3/sac_continuous", dict(n_atoms=51, anneal_lr=False, anneal_entropy=False)),
    ],
)
def test_resume_keeps_the_recipe_of_flags_that_the_run_lacks(script, run_directory, expected):
    args = parse_flags(script, get_flags(script, f"--resume {run_directory}"))
    assert {name: getattr(args, name) for name in expected} == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run_name", "added_flags"),
    [
        ("format3/ppo_control", ["optimizer", "initial_std"]),
        ("format3/sac_continuous", ["n_atoms", "anneal_lr", "anneal_entropy"]),
    ],
)
def test_format_4_lacks_only_the_added_flags(script, run_directory, added_flags):
    expected = reload_checkpoint(script, run_directory)
    settings = {name: x for name, x in expected["args"].items() if name not in added_flags}
    torch.save(expected | {"format": 4, "args": settings}, run_directory / "checkpoint.pt")
    restored = reload_checkpoint(script, run_directory)
    assert all(restored["args"][name] == expected["args"][name] for name in added_flags)
    assert restored["parts"]["reward_scaler"] == expected["parts"]["reward_scaler"]
    torch.testing.assert_close(restored["agent"], expected["agent"], rtol=0, atol=0)


def load_reward_scaler(checkpoint):
    scaler = RewardScaler(num_envs=1, gamma=0.99)
    scaler.load_state_dict(checkpoint["parts"]["reward_scaler"])
    return scaler


def measure_reward_divisor(checkpoint):
    """What normalize_reward divides by, before any new reward has changed the statistics."""
    scaler = load_reward_scaler(checkpoint)
    scaler.update_statistics = lambda *_: None
    return 1e-9 / scaler.normalize_reward(np.array([1e-9]), np.array([False])).item()


@pytest.mark.slow
@parametrize_runs("ppo_control", "ppo_multimodal", "ppo_retro")
def test_ppo_critic_keeps_its_reward_scale(script, run_directory):
    saved = read_checkpoint(run_directory)
    moments = saved["parts"].get("scaler") or saved["parts"]["reward_scaler"]
    moments = {key.rpartition(".")[2]: value.item() for key, value in moments.items()}
    variance = moments["variance"] + 1e-8 * (saved["format"] == 1)
    # Up to format 3, ppo_retro.py divided by the standard deviation alone.
    mean = 0 if script.__name__ == "ppo_retro" else moments["mean"]
    restored = reload_checkpoint(script, run_directory)
    assert load_reward_scaler(restored).statistics.count == moments["count"] > 0
    expected = np.hypot(variance**0.5, mean / 10) or 1
    assert measure_reward_divisor(restored) == pytest.approx(expected)


@parametrize_runs("actor_critic_cartpole")
def test_actor_critic_keeps_its_values(script, run_directory):
    """Up to format 3, the value was mean + std * output."""
    saved = read_checkpoint(run_directory)["agent"]
    prefix = "return_stats" if "return_stats.mean" in saved else "return_normalizer"
    mean, std = saved[f"{prefix}.mean"].item(), saved[f"{prefix}.variance"].sqrt().item()
    restored = reload_checkpoint(script, run_directory)
    scale = measure_reward_divisor(restored)
    weight, bias = (restored["agent"][f"critic.5.{name}"] for name in ("weight", "bias"))
    torch.testing.assert_close(scale * weight, std * saved["critic.5.weight"])
    torch.testing.assert_close(scale * bias, mean + std * saved["critic.5.bias"])


@parametrize_runs("sac_continuous")
def test_sac_critic_keeps_its_reward_scale(script, run_directory):
    expected = read_checkpoint(run_directory)["agent"]["max_return"].item()
    assert (
        load_reward_scaler(reload_checkpoint(script, run_directory)).max_abs_return == expected > 1
    )


@pytest.mark.slow
@parametrize_runs("dqn_rainbow")
def test_rainbow_critic_keeps_its_reward_scale(script, run_directory):
    """Format 1 was trained at scale 1. Later ones saved the peak as a fraction of the support."""
    peak = float(read_checkpoint(run_directory)["parts"].get("reward_scaler", {"peak": 1})["peak"])
    exponent = np.ceil(np.log2(peak))
    restored = reload_checkpoint(script, run_directory)
    support_range = restored["args"]["v_min"], restored["args"]["v_max"]
    scale = script.get_reward_scale(load_reward_scaler(restored), *support_range)
    assert scale == 2 ** (exponent if exponent > 0 else min(exponent + 2, 0))


@pytest.mark.slow
@parametrize_runs("ddpg_continuous")
def test_ddpg_critic_keeps_unscaled_rewards(script, run_directory, monkeypatch):
    rewards, compute_td_target = [], script.compute_td_target

    def record_rewards(target, batch, args):
        angle = torch.atan2(batch.obs[:, 1], batch.obs[:, 0])
        cost = angle**2 + 0.1 * batch.obs[:, 2] ** 2 + 0.001 * (2 * batch.action[:, 0]) ** 2
        rewards.append((batch.reward, -cost.float()))  # Pendulum's reward
        return compute_td_target(target, batch, args)

    monkeypatch.setattr(script, "compute_td_target", record_rewards)
    step = read_checkpoint(run_directory)["step"]
    for extra_steps in (8, 128):  # the second resume reads the migrated checkpoint
        rewards.clear()
        resume_run(script, run_directory, step + extra_steps)
        torch.testing.assert_close(*rewards[-1], rtol=0, atol=1e-3)


@pytest.mark.slow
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
