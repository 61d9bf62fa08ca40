"""load_policy and predict, compared with --evaluate, the ALE and EnvPool."""

import copy
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import concatenate, create_empty_array
from support.helpers import ROOT, TIMEOUT_SECONDS, parse_flags, read_checkpoint
from support.saved_policies import (
    CASES,
    PPO,
    RandomObservations,
    collect_actions,
    get_case_run,
    load_case_policy,
    train_briefly,
)

import ppo_atari
import ppo_control
from common.envs import make_envs
from common.envs.spaces import serialize_space
from common.errors import UsageError
from common.policy import deserialize_space, load_policy
from common.runtime import derive_seed

FORMAT_1 = ROOT / "tests/fixtures/format1"
VECTOR = np.float32([105, 0, 5])
SCREEN = np.zeros((50, 60, 3), np.uint8)


def test_every_script_has_a_case():
    scripts = {case.script.__name__ for case in CASES.values()}
    assert scripts == {path.stem for path in ROOT.glob("*.py")}


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Collects the graphs that torch.compile captures, and skips the slow code generation."""
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    def compile_function(function, _):
        return torch.compile(function, backend=record_graph)

    monkeypatch.setattr("common.policy.compile_function", compile_function)
    # Not through CXX, which torch reads once at import and keeps for later tests.
    monkeypatch.setattr("common.policy.require_compiler", lambda _: None)
    yield graphs
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_predict_takes_the_actions_of_greedy_evaluation(name, tmp_path, tmp_path_factory):
    case, run_directory = CASES[name], get_case_run(name, tmp_path_factory)
    settings = dict(evaluate=run_directory, run_dir=tmp_path, eval_episodes=1, greedy=True)
    settings |= dict(device="cpu", num_threads=1, precision="float32")
    args = case.script.Args(**{k: v for k, v in settings.items() if hasattr(case.script.Args, k)})
    RandomObservations.actions.clear()
    case.script.train(args, env_factory=case.make_env)
    expected = np.array(RandomObservations.actions)
    assert len(np.unique(expected, axis=0)) > 1
    policy = load_case_policy(name, tmp_path_factory)
    actual = collect_actions(policy.predict, case.make_env(), derive_seed(args.seed))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_trace_compiles_and_takes_the_same_actions(name, tmp_path_factory, compiled_graphs):
    policy = load_case_policy(name, tmp_path_factory)
    expected = collect_actions(policy.predict, CASES[name].make_env(), 0)
    assert not compiled_graphs
    policy = load_case_policy(name, tmp_path_factory, trace=True)
    actual = collect_actions(policy.predict, CASES[name].make_env(), 0)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert compiled_graphs


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_generated_code_takes_the_same_actions(tmp_path_factory):
    expected, actual = (
        collect_actions(policy.predict, CASES["ppo_nested"].make_env(), 0)
        for policy in (
            load_case_policy("ppo_nested", tmp_path_factory, trace=x) for x in (False, True)
        )
    )
    np.testing.assert_array_equal(actual, expected)


def test_only_trace_needs_a_compiler(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("CXX", "missing-compiler")
    load_case_policy("ppo_vector", tmp_path_factory).predict(VECTOR)
    with pytest.raises(UsageError, match=r"trace=True needs the C\+\+ compiler missing-compiler"):
        load_case_policy("ppo_vector", tmp_path_factory, trace=True)


@pytest.mark.parametrize(
    "name", ["ppo_gaussian", "ppo_nested", "rainbow_vector", "a3c", "multimodal_stacked"]
)
def test_predict_batch_equals_predict_on_each_row(name, tmp_path_factory):
    policy, env = load_case_policy(name, tmp_path_factory), CASES[name].make_env()
    rows, infos = zip(*(env.reset(seed=seed) for seed in range(3)), strict=True)
    masks = [info.get("action_mask") for info in infos]
    if name == "ppo_nested":  # a row without one uses the mask in its observation
        masks[1] = None
    states = [*(policy.predict(rows[i], None, masks[i])[1] for i in (1, 2)), None]
    space = env.observation_space
    for batch in (list(rows), rows, concatenate(space, rows, create_empty_array(space, 3))):
        actions, next_states = policy.predict_batch(batch, states, tuple(masks))
        for index in range(3):
            action, state = policy.predict(rows[index], states[index], masks[index])
            np.testing.assert_allclose(actions[index], action, atol=1e-5)
            for key in state or ():
                np.testing.assert_allclose(next_states[index][key], state[key], atol=1e-5)
    with pytest.raises(UsageError, match="3 observations, 2 states"):
        policy.predict_batch(list(rows), states[:2])


@pytest.mark.slow
@pytest.mark.parametrize("trace", [True, False])
def test_threads_share_a_policy_and_inputs_are_unchanged(trace, tmp_path_factory, compiled_graphs):
    policy = load_case_policy("a3c", tmp_path_factory, trace=trace)
    frames = [CASES["a3c"].make_env().reset(seed=seed)[0] for seed in range(8)]

    def compute_final_memory(frame):
        state = None
        for _ in range(20):
            inputs, originals = (frame, state), copy.deepcopy((frame, state))
            _, state = policy.predict(*inputs)
            np.testing.assert_equal(inputs, originals)
        return state["memory"]

    expected, interval = list(map(compute_final_memory, frames)), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            np.testing.assert_array_equal(list(pool.map(compute_final_memory, frames)), expected)
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.slow
def test_only_sampling_uses_the_callers_rng(tmp_path_factory):
    def get_process_state():
        rng_states = torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()
        return *rng_states, torch.get_num_threads(), list(sys.path)

    get_case_run("ppo_vector", tmp_path_factory)
    torch.set_num_threads(2)
    try:
        expected = get_process_state()
        policy = load_case_policy("ppo_vector", tmp_path_factory)
        assert len({policy.predict(VECTOR)[0] for _ in range(20)}) == 1
        np.testing.assert_equal(get_process_state(), expected)
    finally:
        torch.set_num_threads(1)
    mask = [1, 0, 1, 0, 0]
    assert {policy.predict(VECTOR, None, mask, deterministic=False)[0] for _ in range(99)} == {
        -1,
        1,
    }


@pytest.mark.slow
def test_atari_frames_equal_the_ales(tmp_path):
    policy = load_policy(ROOT / "examples/pong", ppo_atari.Agent)
    kwargs = dict(noop_max=0, use_fire_reset=False, img_height=56, img_width=56, num_threads=1)
    reference = ale_py.vector_env.AtariVectorEnv("pong", 1, **kwargs)
    env = gym.make("PongNoFrameskip-v4", obs_type="grayscale")
    stacks, (screen, _), state = reference.reset(seed=0)[0], env.reset(seed=0), None
    assert policy.frame_skip == 4
    for _ in range(60):
        action, state = policy.predict(screen, state)
        np.testing.assert_array_equal(state["frames"], stacks[0].transpose(1, 2, 0))
        stacks = reference.step(np.array([action]))[0]
        screen = np.maximum(*[env.step(action)[0] for _ in range(4)][-2:])


@pytest.mark.slow
def test_loading_imports_no_simulator_and_no_module_that_the_checkpoint_names(tmp_path):
    train_briefly(ppo_atari, PPO, tmp_path / "run")
    checkpoint = read_checkpoint(tmp_path / "run")
    checkpoint["args"] |= {"env_id": "planted:Env", "env_wrappers": ("planted:Wrapper",)}
    torch.save(checkpoint, tmp_path / "run/checkpoint.pt")
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    code = f"""if True:
        import sys
        sys.path.append({str(ROOT)!r})
        sys.modules.update(dict.fromkeys("ale_py vizdoom stable_retro envpool mujoco".split()))
        import numpy, {", ".join(path.stem for path in ROOT.glob("*.py"))}
        from common.policy import load_policy
        print(load_policy("run", ppo_atari.Agent).predict(numpy.zeros((210, 160), "u1"))[0])
    """
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, timeout=TIMEOUT_SECONDS
    )
    assert int(output) in range(6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "task"), [(ppo_atari, "CoinrunEasy-v0"), (ppo_control, "MiniGrid-DoorKey-5x5-v0")]
)
def test_predict_takes_envpools_own_observations(script, task, tmp_path):
    envpool = pytest.importorskip("envpool")
    flags = f"--env-id envpool:{task} {PPO}"
    policy = load_policy(train_briefly(script, flags, tmp_path), script.Agent)
    with make_envs(parse_flags(script, flags), 1) as envs:
        expected = envs.reset(seed=3)[0]
    obs, _ = envpool.make_gymnasium(task, num_envs=1, seed=[3]).reset()
    assert policy.predict_batch(obs)[0].shape == (1,)
    row = {key: obs[key][0] for key in obs} if isinstance(obs, dict) else obs[0]
    np.testing.assert_array_equal(policy.encode_row(row, None, None)[0], expected[0])


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--env-id Pendulum-v1 --distribution beta"])
def test_migrated_run_loads_with_an_implied_flag_that_is_inactive(flags, tmp_path):
    train_briefly(ppo_control, f"{PPO} {flags}", tmp_path)
    policy, checkpoint = load_policy(tmp_path, ppo_control.Agent), read_checkpoint(tmp_path)
    del checkpoint["args"]["initial_std"]
    torch.save(checkpoint | {"format": 4}, tmp_path / "old.pt")
    migrated = load_policy(tmp_path / "old.pt", ppo_control.Agent)
    obs = policy.observation_space.sample()
    assert migrated.predict(obs)[0] == policy.predict(obs)[0]


@pytest.mark.parametrize("path", sorted(FORMAT_1.glob("*.npz")), ids=lambda path: path.stem)
def test_format_1_runs_load_when_their_environment_can_be_made(path):
    script, run_directory, settings = import_module(path.stem), path.with_suffix(""), {}
    if module := {"curious_gan": "vizdoom", "ppo_retro": "stable_retro"}.get(path.stem):
        pytest.importorskip(module)
    if script is ppo_control:
        with pytest.raises(UsageError, match="not signed with your key.*--env-kwargs"):
            load_policy(run_directory, script.Agent)
        settings = dict(env_id="Pendulum-v1", env_kwargs='{"g": 9.0}')
    policy, recorded = load_policy(run_directory, script.Agent, **settings), np.load(path)
    memory = policy.initial_memory
    for obs, action in zip(recorded["obs"][:, 0], recorded["action"][:, :1], strict=True):
        obs = obs.astype(policy.encoder.agent_space.dtype)
        actual, (state,) = policy.predict_rows([(obs, memory, None)], deterministic=True)
        np.testing.assert_allclose(actual, policy.decoder.decode_actions(action), atol=1e-5)
        memory = (state or {}).get("memory")


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("ppo_vector", [np.zeros(4)], r"obs has shape \(4,\); expected \(3,\)"),
        ("ppo_vector", [VECTOR[None]], "use predict_batch"),
        ("ppo_vector", [[1, [2, 3], 4]], "rows of different lengths"),
        ("ppo_vector", [["a", "b", "c"]], "contains text; expected numbers"),
        ("ppo_vector", [[0, np.nan, 0]], "NaN"),
        ("ppo_vector", [[0, 1e300, 0]], "infinite"),
        ("ppo_vector", [VECTOR, {"memory": [0]}], "state must be None"),
        ("ppo_vector", [VECTOR, None, [1, 0]], "2 entries, not 5"),
        ("ppo_vector", [VECTOR, None, [0] * 5], "allows no action"),
        ("ppo_vector", [VECTOR, None, [np.nan] * 5], "must be booleans"),
        ("ppo_vector", [VECTOR, None, [0, -(10**9), 0, 0, -(10**9)]], "not offsets"),
        ("ppo_vector", [VECTOR, None, np.int8([0, -1, 0, 0, 0])], "not offsets"),
        ("rainbow_vector", [VECTOR], "trained with action masks"),
        ("ppo_gaussian", [VECTOR, {"memory": np.zeros(3)}], r"state\['memory'\] has shape"),
        ("ppo_gaussian", [VECTOR, None, [1, 1]], "cannot apply action_mask"),
        ("ppo_nested", [{"room": 1}], "must be a dict with the keys"),
        ("a3c", [SCREEN / 255], "dtype float64; expected uint8"),
        ("a3c", [SCREEN + np.int64(256)], "int64 values that do not fit uint8"),
        ("a3c", [SCREEN.T], r"shape \(3, 60, 50\); expected \(50, 60, 3\)"),
    ],
)
def test_invalid_input_gets_one_message(name, inputs, message, tmp_path_factory):
    with pytest.raises(UsageError, match=message):
        load_case_policy(name, tmp_path_factory).predict(*inputs)


def test_an_unusable_checkpoint_gets_one_message(tmp_path, tmp_path_factory):
    class OtherAgent(ppo_control.Agent):
        def __init__(self, envs, args):
            super().__init__(envs, args)
            self.actor = torch.nn.Linear(1, 1)

    run_directory, path = get_case_run("ppo_vector", tmp_path_factory), tmp_path / "a.pt"
    for agent_class, message in [
        (ppo_atari.Agent, "needs the script ppo_control.py"),
        (OtherAgent, "weights do not fit"),
        (ppo_control.Args, "expected a script's Agent class"),
        (torch.nn.Sequential(torch.nn.Tanh()), "class, not an instance of Sequential$"),
    ]:
        with pytest.raises(UsageError, match=message):
            load_policy(run_directory, agent_class)
    for change, message in [
        ({"format": 99}, "format 99; upgrade"),
        ({"args": None}, "damaged"),
        ({"interface": {}}, "damaged"),
        ({"agent": None}, "damaged"),
    ]:
        torch.save(read_checkpoint(run_directory) | change, path)
        with pytest.raises(UsageError, match=message):
            load_policy(path, ppo_control.Agent)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(UsageError, match="damaged"):
        load_policy(path, ppo_control.Agent)


def test_spaces_survive_a_checkpoint(tmp_path):
    boxes = Box(-np.inf, np.inf, ()), Box(np.float32([0, -np.inf]), 3), Box(0, 1, (2, 1), bool)
    choices = Discrete(3, start=-1, dtype=np.int32), MultiBinary(3), MultiBinary([2, 2])
    grid = MultiDiscrete([[2, 3], [4, 5]], np.int8, start=[[1, 1], [1, 1]])
    space = Dict([("z", Tuple(boxes)), ("a", Tuple(choices)), ("m", grid)])
    torch.save(serialize_space(space), tmp_path / "space.pt")
    restored = deserialize_space(torch.load(tmp_path / "space.pt", weights_only=True))
    assert restored == space and list(restored) == ["z", "a", "m"]


def test_an_agent_with_python_state_is_not_traced(tmp_path_factory):
    class SmoothingAgent(ppo_control.Agent):
        history = []

        def act(self, obs, action_mask=None):
            self.history.append(super().act(obs, action_mask))
            return sum(self.history[-3:]) / 3

    run_directory = get_case_run("ppo_gaussian", tmp_path_factory)
    policy, reference = (load_policy(run_directory, c) for c in (SmoothingAgent, ppo_control.Agent))
    actions = [policy.predict(VECTOR)[0] for _ in range(3)]
    np.testing.assert_allclose(actions[-1], reference.predict(VECTOR)[0], atol=1e-5)
