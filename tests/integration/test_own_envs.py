"""A user's own environment: ids, wrappers, pixels, action masks, workers and task metrics."""

import json
import os
import re
import signal
import sys
import time
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from support.helpers import (
    has_exited,
    have_equal_tensors,
    parse_flags,
    read_checkpoint,
    read_episodes,
    read_settings,
    wait_until,
)
from support.toy_envs import Cue
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import actor_critic_cartpole
import dqn_rainbow
import ppo_atari
import ppo_control
import ppo_multimodal
from common.envs import make_envs
from common.envs.masks import flatten_mask
from common.envs.spaces import FrameEncoder
from common.errors import UsageError
from common.policy import load_policy
from common.processes import WorkerError

pytestmark = pytest.mark.filterwarnings("ignore:.*latest versioned")

SHORT_RUN = "--num-envs 4 --num-steps 8 --total-timesteps 96 --eval-episodes 4"
SHORT_PPO_RUN = f"{SHORT_RUN} --num-minibatches 2 --update-epochs 2"
USER_SOURCE = """
from pathlib import Path
import gymnasium as gym

Path(__file__).with_suffix(".imported").touch()

class Taxi(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, reward=1.0):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.reward, True, False, {}

def make_env(**options):
    return gym.make("CartPole-v1", max_episode_steps=3, **options)

def add_one(env):
    return gym.wrappers.TransformReward(env, lambda reward: reward + 1)

def double(env):
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)
"""


class MaskedEnv(gym.Env):
    """Five steps. Each allows `allowed_count` random options per choice, and raises on others."""

    def __init__(self, convention="info", sizes=(5,), pixels=False, allowed_count=2):
        self.convention, self.sizes, self.allowed_count = convention, sizes, allowed_count
        self.action_space = MultiDiscrete(sizes) if len(sizes) > 1 else Discrete(sizes[0])
        self.state_space = Box(0, 255, (24, 24, 3), np.uint8) if pixels else Box(0, 1, (2,))
        self.observation_space = self.state_space
        if convention == "observation":
            mask_space = MultiBinary(sum(sizes))
            self.observation_space = Dict(state=self.state_space, action_mask=mask_space)
        if convention == "method":  # raises IndexError in the terminal state
            self.action_masks = lambda: np.concatenate(self.masks[self.step_count])

    def get_observation_and_info(self):
        obs, mask = self.state_space.low, self.masks[min(self.step_count, 4)]
        if self.convention == "observation":
            obs = {"state": obs, "action_mask": np.concatenate(mask).astype(np.int8)}
        return obs, {"action_mask": tuple(mask)} if self.convention == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count, permute = 0, self.np_random.permutation
        self.masks = [[permute(n) < self.allowed_count for n in self.sizes] for _ in range(5)]
        return self.get_observation_and_info()

    def step(self, action):
        for mask, option in zip(self.masks[self.step_count], np.ravel(action), strict=True):
            assert mask[option], f"action {action} is masked"
        self.step_count += 1
        obs, info = self.get_observation_and_info()
        return obs, float(self.np_random.random()), self.step_count == 5, False, info


class FaultyEnv(Cue):
    """Calls `inject_fault` on its 20th step, which is in the third rollout of SHORT_RUN."""

    def __init__(self, inject_fault):
        super().__init__()
        self.inject_fault, self.step_count = inject_fault, 0

    def step(self, action):
        self.step_count += 1
        if self.step_count == 20:
            self.inject_fault()
        return super().step(action)


class MetricsEnv(Cue):
    """Reports is_success only on a success, and reuses its info dict."""

    def __init__(self, energy=0.5):
        super().__init__()
        self.energy, self.info = energy, {}

    def reset(self, **kwargs):
        self.info.clear()
        return super().reset(**kwargs)[0], self.info

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        self.info.update({"energy": self.energy} | ({"is_success": True} if reward else {}))
        return obs, reward, terminated, truncated, self.info


@pytest.fixture(autouse=True)
def user_directory(tmp_path, monkeypatch):
    """The working directory, with USER_SOURCE as user_env.py."""
    (tmp_path / "user_env.py").write_text(USER_SOURCE)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("user_env", None)


def train(flags="", env_factory=None, script=ppo_control):
    is_saved_run = "--evaluate" in flags or "--resume" in flags
    defaults = SHORT_PPO_RUN if hasattr(script.Args, "update_epochs") else SHORT_RUN
    flags = flags if is_saved_run else f"{defaults} {flags}"
    return script.train(parse_flags(script, flags), env_factory=env_factory)


def list_episodes(result):
    return [
        (row["step"], row["return"], row["length"]) for row in read_episodes(result.run_directory)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["user_env", "user_env.py"])
def test_unregistered_class_and_factory_train_and_evaluate(source):
    """The class has the name of a registered environment, which must not replace it."""
    result = train(f"""--env-id {source}:Taxi --env-kwargs '{{"reward": 7.0}}'""")
    assert result.evaluation["mean"] == 7
    assert train(f"--evaluate {result.run_directory}").evaluation["mean"] == 7
    assert train(f"--env-id {source}:make_env").evaluation["mean"] == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--env-id user_env.py:Taxi",
        "--env-id user_env:Taxi --env-workers 1",
        "--env-id user_env:make_env",
        "--env-id CartPole-v1 --env-wrappers user_env.py:double",
    ],
)
def test_env_digest_changes_with_the_source_file(flags, tmp_path):
    def train_and_read_digest(flags):
        return read_settings(train(flags).run_directory)["env_digest"]

    first = train_and_read_digest(f"{flags} --run-dir first")
    assert first and train_and_read_digest(f"{flags} --seed 2 --run-dir second") == first
    (tmp_path / "user_env.py").write_text(USER_SOURCE.replace("reward=1.0", "reward=2.0"))
    edited = train_and_read_digest(f"{flags} --run-dir edited")
    mixed = train_and_read_digest("--resume first --total-timesteps 128")  # it has trained on both
    assert len({first, edited, mixed}) == 3
    assert train_and_read_digest("--resume first --total-timesteps 160") == mixed


@pytest.mark.slow
def test_env_digest_covers_a_factorys_class_but_not_gymnasiums():
    assert read_settings(train("--run-dir own", Cue).run_directory)["env_digest"]
    assert read_settings(train("--env-id CartPole-v1").run_directory)["env_digest"] is None


def test_class_that_its_package_registers_keeps_its_time_limit():
    with make_envs(parse_flags(ppo_control, "--env-id examples.corridor:Corridor"), 1) as envs:
        assert envs.group.adapters[0].env.spec.max_episode_steps == 100


@pytest.mark.parametrize(
    ("first", "second", "expected"), [("add_one", "double", 4), ("double", "add_one", 3)]
)
def test_wrappers_apply_in_order_in_training_and_evaluation(first, second, expected):
    result = train(f"--env-id user_env:Taxi --env-wrappers user_env:{first} user_env.py:{second}")
    assert {float(row["return"]) for row in read_episodes(result.run_directory)} == {expected}
    assert train(f"--evaluate {result.run_directory}").evaluation["mean"] == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-id missing.py:Env", "no file missing.py"),
        ("--env-id user_env.py", "as user_env.py:Name"),
        ("--env-id user_env.py:Missing", "check --env-id"),
        ("--env-id user_env.py:Path", "not a gymnasium.Env"),
        ("--env-wrappers user_env:missing", "--env-wrappers takes"),
        ("--env-wrappers gymnasium.wrappers:TimeLimit", "max_episode_steps"),
        ("--env-wrappers gymnasium.wrappers:NormalizeObservation", "running statistics"),
        ("--env-wrappers gymnasium.wrappers:NormalizeReward", "running statistics"),
        ("--env-timeout 5", "does nothing without --env-workers"),
        ("--info-keys length", "cannot log"),
    ],
)
def test_invalid_settings_are_refused_before_a_run_exists(flags, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        train(flags)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    "flags", ["--env-id user_env.py:Taxi", "--env-id CartPole-v1 --env-wrappers user_env.py:double"]
)
def test_foreign_run_imports_only_what_the_user_types(flags, tmp_path, monkeypatch):
    directory = train(flags).run_directory
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another_user"))
    del sys.modules["user_env"]
    (tmp_path / "user_env.imported").unlink()
    for command in ("--evaluate", "--init-from", "--total-timesteps 192 --resume"):
        with pytest.raises(UsageError, match=f"add: {re.escape(flags)}$"):
            train(f"{command} {directory}")
    assert not (tmp_path / "user_env.imported").exists()
    assert train(f"--evaluate {directory} {flags}").evaluation


@pytest.mark.parametrize("grayscale", [True, False])
def test_transposed_frame_encodes_like_its_copy(grayscale):
    frame = np.random.default_rng(0).integers(256, size=(64, 32, 3), dtype=np.uint8).swapaxes(0, 1)
    encode = FrameEncoder(None, 16, 2, grayscale).encode_observation
    np.testing.assert_array_equal(encode(frame), encode(frame.copy()))


@pytest.mark.slow
def test_from_pixels_observes_the_rendered_frame():
    flags = "--env-id support.toy_envs:Cue --from-pixels --screen-size 48 --frame-stack 1"
    with make_envs(parse_flags(ppo_atari, f"{flags} --no-grayscale"), 2) as envs:
        obs = envs.reset(seed=1)[0]
        np.testing.assert_array_equal(obs[0], envs.render_frame())
    directory = train("--env-id user_env:make_env --from-pixels", script=ppo_atari).run_directory
    assert train(f"--evaluate {directory}", script=ppo_atari).evaluation["mean"] == 3
    with pytest.raises(UsageError, match="--from-pixels needs"):
        train("--env-id user_env:Taxi --from-pixels", script=ppo_atari)


class ConstantFrame(Cue):
    def __init__(self, frame):
        super().__init__(render_mode="rgb_array")
        self.render = lambda: frame


@pytest.mark.parametrize(
    "frame",
    [
        np.full((48, 48, 3), 0.2),
        np.full((48, 48, 3), 51.0),
        np.full((48, 48), 51),
        np.full((48, 48, 4), (51, 51, 51, 255), np.uint8),
    ],
    ids=["unit_floats", "floats", "grey", "rgba"],
)
@pytest.mark.parametrize("from_pixels", [False, True])
def test_rendered_frames_become_uint8_rgb(frame, from_pixels):
    script, settings = (ppo_atari, dict(from_pixels=True)) if from_pixels else (ppo_control, {})
    with make_envs(script.Args(env_factory=lambda: ConstantFrame(frame), **settings), 1) as envs:
        obs = envs.reset(seed=1)[0]
        assert not from_pixels or (obs[..., -1] == 51).all()
        expected = np.full((48, 48, 3), 51, np.uint8)
        np.testing.assert_array_equal(envs.render_frame(), expected, strict=True)


def test_frame_of_another_shape_is_refused_before_training(tmp_path):
    with pytest.raises(UsageError, match=r"render\(\) returned \(3, 48, 48\)"):
        train("--capture-video", lambda: ConstantFrame(np.zeros((3, 48, 48), np.uint8)))
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("name", "space", "message"),
    [
        ("observation_space", Dict(a=Discrete(2), mission=Text(5)), "Text .*ppo_multimodal.py"),
        ("action_space", Box(0, 3, (2,), np.int64), "; convert them in a wrapper$"),
    ],
)
def test_refusal_names_a_script_only_if_it_takes_the_space(name, space, message):
    env = Cue()
    setattr(env, name, space)
    with pytest.raises(UsageError, match=message):
        train("", lambda: env)


@pytest.mark.parametrize(
    ("script", "convention", "sizes", "flags"),
    [
        (ppo_control, "observation", (5,), ""),
        (ppo_control, "method", (5,), ""),
        (ppo_control, "info", (3, 6, 4), "--memory --bptt-steps 4 --greedy"),
        (ppo_atari, "observation", (5,), ""),
        (ppo_multimodal, "method", (3, 6, 4), "--memory --bptt-steps 4"),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_masks_apply_to_sampling_entropy_update_and_evaluation(convention, script, sizes, flags):
    result = train(
        f"--learning-rate 1e-9 {flags}",
        lambda: MaskedEnv(convention, sizes, pixels=script is ppo_atari),
        script,
    )
    events = EventAccumulator(str(result.run_directory)).Reload()
    entropy, approx_kl = (events.Scalars(f"losses/{x}")[0].value for x in ("entropy", "approx_kl"))
    assert entropy == pytest.approx(len(sizes) * np.log(2), abs=1e-2)
    assert approx_kl == pytest.approx(0, abs=1e-4)  # the update sees the rollout's distribution


def test_masked_logits_receive_no_gradient():
    logits = torch.zeros(1, 6, requires_grad=True)  # two choices, the first padded from 2 to 3
    mask = torch.tensor([[True, True, True, False, True]])
    policy = ppo_control.CategoricalHead(np.array([2, 3]))(logits, mask)
    (policy.log_prob(torch.tensor([[0, 0]])) + policy.entropy()).sum().backward()
    assert logits.grad[0].tolist() == pytest.approx([0.5, -0.5, 0, 0.5, 0, -0.5], abs=1e-6)


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (MultiDiscrete([2, 3]), [1, 0, 1, 1, 1]),
        (MultiDiscrete([[2, 3]]), (([1, 0], [1, 1, 1]),)),
        (Tuple([Discrete(2), Box(0, 1), Discrete(3)]), ([1, 0], None, None)),
        (Dict(a=Discrete(2), b=Discrete(3)), {"a": [True, False]}),
    ],
)
def test_nested_masks_are_flattened(space, mask):
    assert flatten_mask(space, mask).tolist() == [True, False, True, True, True]


def test_invalid_masks_are_refused():
    with pytest.raises(UsageError, match="allows no action"):
        train("", lambda: MaskedEnv(allowed_count=0))
    with pytest.raises(UsageError, match="--frame-skip would repeat"):
        train("--frame-skip 2", lambda: MaskedEnv(pixels=True), ppo_atari)
    env = MaskedEnv()
    env.action_space = Discrete(4)
    with pytest.raises(UsageError, match=r"\[5\] entries"):
        train("", lambda: env)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (None, "stopped returning"),
        ([0, -np.inf, -np.inf, 0, 0], "must be booleans"),
        ([0, -(10**9), -(10**9), 0, 0], "must be booleans"),
        (np.int8([0, -1, -1, 0, 0]), "must be booleans"),
        ((torch.tensor([0, -100, -100, 0, 0]),), "must be booleans"),
    ],
)
def test_mask_that_would_be_misread_is_refused(mask, message):
    class ReplaceMask(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"action_mask": mask}

    with pytest.raises(UsageError, match=message):
        train("", lambda: ReplaceMask(MaskedEnv()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (ppo_control, ""),
        (ppo_control, "--env-workers 2"),
        (ppo_atari, ""),
        (ppo_multimodal, ""),
        (dqn_rainbow, "--learning-starts 32"),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_every_file_of_a_masked_run_needs_the_mask_in_predict(script, flags, tmp_path):
    make_env = partial(MaskedEnv, pixels=script is ppo_atari)
    flags += " --num-envs 4 --total-timesteps 64 --eval-episodes 0"
    flags += " --num-steps 8" * hasattr(script.Args, "num_steps")
    for source in ("--run-dir first", "--init-from first --keep-checkpoints --run-dir second"):
        script.train(parse_flags(script, f"{flags} {source}"), make_env)
    obs, info = make_env().reset(seed=0)
    for path in tmp_path.glob("*/*.pt"):
        policy = load_policy(path, script.Agent)
        assert info["action_mask"][0][policy.predict(obs, None, info["action_mask"])[0]]
        with pytest.raises(UsageError, match="trained with action masks"):
            policy.predict(obs)
        with pytest.raises(UsageError, match="trained with action masks"):
            policy.predict_batch([obs, obs], None, [info["action_mask"], None])


@pytest.mark.slow
def test_run_that_ignored_the_masks_needs_none_in_predict():
    train("--env-id Taxi-v4 --eval-episodes 0 --run-dir masked")
    directory = train("--init-from masked --no-action-masks").run_directory
    assert load_policy(directory, ppo_control.Agent).predict(0)[0] in range(6)


def test_script_without_masks_needs_no_action_masks():
    with pytest.raises(UsageError, match="--no-action-masks.*ppo_control.py"):
        train("--env-id Taxi-v4", script=actor_critic_cartpole)
    for script in (actor_critic_cartpole, ppo_control):
        with pytest.raises(AssertionError, match="is masked"):
            train("--no-action-masks", MaskedEnv, script)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "worker_counts"),
    [(ppo_control, (1, 3, 9)), (ppo_atari, (2,))],
    ids=["state", "pixels"],
)
def test_results_do_not_depend_on_the_worker_count(script, worker_counts):
    def make_env():
        return MaskedEnv("method", pixels=script is ppo_atari)

    expected = train("", make_env, script)
    for count in worker_counts:
        result = train(f"--env-workers {count}", make_env, script)
        assert have_equal_tensors(result.agent.state_dict(), expected.agent.state_dict())
        assert result.evaluation["returns"] == expected.evaluation["returns"]
        assert list_episodes(result) == list_episodes(expected)


def raise_error():
    raise RuntimeError("simulator failure")


def crash_in_native_code():
    psutil.Process().rlimit(psutil.RLIMIT_CORE, (0, 0))
    signal.raise_signal(signal.SIGSEGV)


def exit_after_fork():
    """The child inherits the worker's pipe, so the parent sees no end of file."""
    if os.fork() == 0:
        time.sleep(1000)
    os._exit(3)


def hang_with_gil():
    re.match(r"(a+)+$", "a" * 100 + "b")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="uses fork and rlimits")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("inject_fault", "timeout", "message", "has_traceback"),
    [
        (raise_error, 1e12, "simulator failure", True),
        (crash_in_native_code, 60, "died of SIGSEGV", True),
        (exit_after_fork, 60, "died of exit status 3", False),
        (hang_with_gil, 2, "--env-timeout 2 seconds", True),
    ],
)
def test_worker_failure_saves_the_last_update_and_leaves_no_process(
    inject_fault, timeout, message, has_traceback, tmp_path, capfd, monkeypatch
):
    monkeypatch.setattr("common.processes.SHUTDOWN_TIMEOUT_SECONDS", 0.5)

    def record_and_inject_fault():
        (tmp_path / f"{os.getpid()}.pid").touch()
        inject_fault()

    flags = f"--env-workers 2 --env-timeout {timeout} --run-dir run"
    with pytest.raises((UsageError, WorkerError), match=message) as caught:
        train(flags, lambda: FaultyEnv(record_and_inject_fault))
    assert (inject_fault.__name__ in f"{caught.value}{capfd.readouterr().err}") == has_traceback
    assert read_checkpoint(tmp_path / "run")["step"] == 64
    group_ids = {int(path.stem) for path in tmp_path.glob("*.pid")}
    wait_until(lambda: not any(is_live_member(p, group_ids) for p in psutil.process_iter()), 10)


def is_live_member(process, group_ids):
    try:
        return os.getpgid(process.pid) in group_ids and not has_exited(process)
    except ProcessLookupError:
        return False


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--env-workers 2"])
def test_metrics_reach_the_csv_tensorboard_and_eval_json(flags):
    result = train(f"--info-keys energy --eval-every 64 --eval-episodes 16 {flags}", MetricsEnv)
    rows = read_episodes(result.run_directory)
    assert {row["return"] for row in rows} == {"0.0", "1.0"}
    assert all(row["success_rate"] == row["return"] and row["energy"] == "0.5" for row in rows)
    evaluation = json.loads((result.run_directory / "eval.json").read_text())
    assert evaluation["energy"] == 0.5 and evaluation["success_rate"] == evaluation["mean"]
    tags = EventAccumulator(str(result.run_directory)).Reload().Tags()["scalars"]
    assert {f"{x}/{y}" for x in ("charts", "eval") for y in ("energy", "success_rate")} <= {*tags}


@pytest.mark.slow
def test_resume_with_new_info_keys_adds_a_column():
    directory = train("", MetricsEnv).run_directory
    for total, keys in [(192, ("energy",)), (288, ())]:
        args = ppo_control.Args(resume=str(directory), total_timesteps=total, info_keys=keys)
        ppo_control.train(args, env_factory=MetricsEnv)
    for row in read_episodes(directory):
        assert row["energy"] == ("0.5" if 96 < int(row["step"]) <= 192 else "")
        assert row["success_rate"] == row["return"]


def test_misspelt_info_key_is_reported_and_a_non_number_is_refused(capsys):
    train("--info-keys enrgy", MetricsEnv)
    assert capsys.readouterr().out.count("without 'enrgy'") == 1
    with pytest.raises(UsageError, match="must be one number"):
        train("--info-keys energy", lambda: MetricsEnv([1, 2]))


@pytest.mark.parametrize(("flags", "expected_count"), [("", 4), ("--eval-every 32", 5)])
def test_instance_count_is_bounded_by_num_envs(flags, expected_count):
    counts = [0]

    class CountedEnv(Cue):
        def __init__(self):
            super().__init__()
            counts.append(counts[-1] + 1)

        def close(self):
            counts.append(counts[-1] - 1)

    train(f"--eval-episodes 10 {flags}", CountedEnv)
    assert (max(counts), counts[-1]) == (expected_count, 0)
