"""A user's VectorEnv is stepped as one batch, and gives what the same single environments give."""

import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from support.helpers import ROOT, have_equal_tensors, parse_flags, read_episodes, run_script

import actor_critic_cartpole
import ddpg_continuous
import dqn_rainbow
import ppo_atari
import ppo_control
import ppo_multimodal
import sac_continuous
from common import UsageError, load_policy, make_envs
from common.args import resolve_args
from common.envs.spaces import require_same_spaces
from examples.batched_navigation import BatchedNavigation

EXAMPLE_ID = f"{ROOT}/examples/batched_navigation.py:BatchedNavigation"
PPO_FLAGS = "--num-envs 4 --num-steps 8 --num-minibatches 1 --update-epochs 1 --total-timesteps 64"


class Counter(VectorEnv):
    """Counts 0, 1, 2, ... in arrays that it reuses. Environment i is truncated at lengths[i]."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space, single_action_space = Box(0, 99, (1,), np.float64), Discrete(3)

    def __init__(self, num_envs, lengths=(3,), has_masks=False, render_mode=None):
        self.num_envs, self.lengths = num_envs, np.resize(lengths, num_envs)
        self.obs, self.final_obs = np.zeros((2, num_envs, 1))
        self.rewards, self.truncated = np.ones(num_envs), np.zeros(num_envs, bool)
        self.masks, self.has_masks = np.ones((num_envs, 3), bool), has_masks

    def get_info(self):
        self.masks[:] = np.arange(3) == self.obs % 3
        return {"action_mask": self.masks} if self.has_masks else {}

    def reset(self, *, seed=None, options=None):
        self.obs[:] = 0
        return self.obs, self.get_info()

    def step(self, actions):
        assert not self.has_masks or self.masks[np.arange(self.num_envs), actions].all()
        self.obs += 1
        self.truncated[:] = self.obs[:, 0] == self.lengths
        self.final_obs[:] = np.where(self.truncated[:, None], self.obs, np.nan)
        count = self.obs[:, 0].copy()
        self.obs[self.truncated] = 0
        info = self.get_info() | {"final_obs": self.final_obs, "count": count}
        return self.obs, self.rewards, np.zeros(self.num_envs, bool), self.truncated, info

    def render(self):
        return np.full((self.num_envs, 16, 16, 3), 40 * self.obs[0, 0], np.uint8)


class RandomEnv(gym.Env):
    """Random observations, rewards, episode ends, masks and metrics."""

    def __init__(self, mask_source="info"):
        self.mask_source, self.level = mask_source, 0
        parts = dict(a=Box(0, 1, (2, 2)), b=Discrete(3, start=-1), c=MultiDiscrete([2, 3]))
        self.observation_space = Dict(parts | {"d": Tuple([MultiBinary(2), Discrete(2)])})
        self.action_space = MultiDiscrete([2, 3])
        if mask_source == "obs":
            self.observation_space["action_mask"] = MultiBinary(5)
        if mask_source == "method":
            self.action_masks = lambda: self.mask

    def observe_state(self):
        self.mask = self.np_random.random(5) < 0.5
        self.mask[[0, 4]] = True
        obs, info = self.observation_space.sample(), {"energy": self.np_random.random()}
        if self.mask_source == "obs":
            obs["action_mask"] = self.mask.astype(np.int8)
        elif self.mask_source != "method":
            is_nested = self.mask_source == "nested"
            info["action_mask"] = (self.mask[:2], self.mask[2:]) if is_nested else self.mask
        return obs, info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observe_state()

    def step(self, action):
        (obs, info), (reward, *draws) = self.observe_state(), self.np_random.random(4)
        if draws[2] < 0.5:
            info["is_success"] = True
        return obs, reward + action.sum(), bool(draws[0] < 0.2), bool(draws[1] < 0.2), info


def make_sync_envs(num_envs, mode="SameStep", **kwargs):
    return SyncVectorEnv([partial(RandomEnv, **kwargs)] * num_envs, autoreset_mode=mode)


def open_envs(factory, flags="", script=ppo_control, num_envs=2):
    return make_envs(resolve_args(parse_flags(script, flags), factory), num_envs)


def train_ppo(factory, flags):
    return ppo_control.train(parse_flags(ppo_control, f"{PPO_FLAGS} {flags}"), factory)


def edit_step(edit):
    """A Counter whose step returns edit(obs, reward, terminated, truncated, info)."""
    return type("Edited", (Counter,), {"step": lambda *inputs: edit(*Counter.step(*inputs))})


def test_no_transition_spans_a_reset_and_reused_arrays_are_copied():
    with open_envs(partial(Counter, lengths=(3, 2), has_masks=True)) as envs:
        obs, info = envs.reset(seed=0)
        steps = []
        for _ in range(4):
            mask = info["action_mask"]
            next_obs, _, _, truncated, info = envs.step(mask.argmax(1))
            steps.append((obs[:, 0], info["final_obs"][:, 0], truncated, mask))
            obs = next_obs
    obs, final_obs, truncated, masks = map(np.array, zip(*steps, strict=True))
    assert obs.T.tolist() == [[0, 1, 2, 0], [0, 1, 0, 1]]
    assert (final_obs == obs + 1).all() and (masks.argmax(2) == obs).all()
    assert (truncated == (final_obs == [3, 2])).all()


@pytest.mark.parametrize("mask_source", ["info", "nested", "obs", "method"])
def test_gymnasiums_vector_env_gives_the_same_steps_as_single_envs(mask_source):
    factories = (partial(x, mask_source=mask_source) for x in (RandomEnv, make_sync_envs))
    single, batched = (open_envs(x, "--info-keys energy", num_envs=3) for x in factories)
    np.testing.assert_array_equal(single.reset(seed=5)[0], batched.reset(seed=5)[0])
    episode_count = 0
    for _ in range(20):
        (*expected, expected_info), (*actual, info) = (
            envs.step(np.array([[0, 2]] * 3)) for envs in (single, batched)
        )
        np.testing.assert_equal(actual, expected)
        for key in ("final_obs", "was_reset", "score", "action_mask", "episodes"):
            np.testing.assert_equal(info[key], expected_info[key], err_msg=key)
        # After a truncation, action_masks() already describes the new episode.
        expected_info["final_action_mask"][info["was_reset"]] |= mask_source == "method"
        np.testing.assert_equal(info["final_action_mask"], expected_info["final_action_mask"])
        episode_count += len(info["episodes"])
    assert episode_count > 10


def test_final_obs_may_be_a_dict_of_batches_with_invalid_rows():
    def convert_step(obs, reward, terminated, truncated, info):
        final_obs = {"count": np.where(truncated, info["count"], -7).astype(int)}
        final_info = {"action_mask": np.where(truncated[:, None], [0, 1, 1], -7)}
        info |= dict(final_obs=final_obs, final_info=final_info)
        return {"count": obs[:, 0]}, reward, terminated, truncated, info

    class DictCounter(edit_step(convert_step)):
        single_observation_space = Dict(count=Discrete(3))

        def reset(self, **kwargs):
            return {"count": np.zeros(2, int)}, super().reset()[1]

    with open_envs(partial(DictCounter, lengths=(1, 2), has_masks=True)) as envs:
        envs.reset()
        obs, *_, info = envs.step(np.zeros(2, int))
    assert obs.tolist() == [[1, 0, 0], [0, 1, 0]]
    assert info["final_obs"].tolist() == [[0, 1, 0], [0, 1, 0]]
    assert info["final_action_mask"].tolist() == [[0, 1, 1], [0, 1, 0]]


def test_a_new_dict_of_the_observations_own_arrays_is_refused_as_final_obs():
    def convert_step(obs, *rest):
        return {"count": obs}, *rest[:3], {"final_obs": {"count": obs}}

    class DictCounter(edit_step(convert_step)):
        single_observation_space = Dict(count=Counter.single_observation_space)

    with pytest.raises(UsageError, match="reset overwrote"):
        open_envs(partial(DictCounter, lengths=(1,))).step(np.zeros(2, int))


def test_one_instance_in_every_row_of_a_sync_vector_env_is_refused():
    env = RandomEnv()
    factories = [lambda: env] * 2
    with pytest.raises(UsageError, match="already open"):
        open_envs(lambda num_envs: SyncVectorEnv(factories, autoreset_mode="SameStep"))


@pytest.mark.parametrize("shape", [(2, 3), (20, 30)])
def test_a_transposed_uint8_array_does_not_fit_the_saved_space(shape):
    saved, current = (
        open_envs(type("Grid", (Counter,), {"single_observation_space": Box(0, 9, x, np.uint8)}))
        for x in (shape, shape[::-1])
    )
    with pytest.raises(UsageError, match=rf"Box\(shape=\({shape[0]}, {shape[1]}\)\)"):
        require_same_spaces({"interface": saved.serialize_interface()}, current)


def test_call_and_set_attr_reach_a_simulator_that_has_them():
    with open_envs(make_sync_envs, "--env-wrappers gymnasium.vector:VectorWrapper") as envs:
        envs.set_attr("level", [1, 2])
        assert envs.call("level") == (1, 2)
    with open_envs(Counter) as envs, pytest.raises(UsageError, match="no method set_attr"):
        envs.set_attr("level", 1)


@pytest.mark.filterwarnings("ignore:.*latest versioned")
@pytest.mark.parametrize("name", ["BatchedCounter-v0", "BatchedCounter"])
def test_an_id_with_only_a_vector_entry_point(name, monkeypatch):
    spec = gym.envs.registration.EnvSpec("BatchedCounter-v0", vector_entry_point=Counter)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with open_envs(None, f"""--env-id {name} --env-kwargs '{{"lengths": [1]}}'""") as envs:
        envs.reset()
        assert len(envs.step(np.zeros(2, int))[4]["episodes"]) == 2
    assert envs.env.closed


@pytest.mark.parametrize(
    ("factory", "flags", "script", "message"),
    [
        (partial(make_sync_envs, mode="NextStep"), "", ppo_control, "NextStep.*span.*SAME_STEP"),
        (partial(make_sync_envs, mode="Disabled"), "", ppo_control, "Disabled.*SAME_STEP"),
        (type("Plain", (Counter,), {"metadata": {}}), "", ppo_control, "mode None.*SAME_STEP"),
        (lambda num_envs: Counter(7), "", ppo_control, "num_envs is 7"),
        (lambda num_envs: RandomEnv(), "", ppo_control, "not a gymnasium.vector.VectorEnv"),
        (lambda: Counter(2), "", ppo_control, "a num_envs parameter"),
        (Counter, """--env-kwargs '{"num_envs": 2}'""", ppo_control, "use --num-envs"),
        (Counter, "--env-wrappers gymnasium:Wrapper", ppo_control, "must be vector wrappers"),
        (Counter, "--env-wrappers gymnasium.wrappers.vector:NormalizeReward", ppo_control, "runn"),
        (Counter, "--preset vector --frame-skip 2", dqn_rainbow, "--frame-skip does not apply"),
        (Counter, "", ppo_atari, "use ppo_control.py"),
        (Counter, "", ppo_multimodal, "use ppo_control.py"),
        (partial(Counter, has_masks=True), "", actor_critic_cartpole, "--no-action-masks"),
    ],
)
def test_unsupported_simulators_and_flags_are_refused(factory, flags, script, message):
    with pytest.raises(UsageError, match=message), open_envs(factory, flags, script) as envs:
        envs.reset()


@pytest.mark.slow
def test_env_workers_are_refused():
    with pytest.raises(UsageError, match="^--env-workers does not apply"):
        open_envs(None, f"--env-id {EXAMPLE_ID} --env-workers 1")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda *step: (*step[:4], {"action_mask": step[4]["action_mask"]}), "is missing"),
        (lambda *step: (*step[:4], step[4] | {"final_obs": step[0][:]}), "reset overwrote"),
        (lambda *step: (*step[:4], step[4] | {"final_obs": np.ones((1, 1))}), "one row for each"),
        (lambda *step: (*step[:4], step[4] | {"action_mask": None}), "every step"),
        (lambda *step: (*step[:4], step[4] | {"action_mask": np.ones(3)}), r"need \(2, 3\)"),
        (lambda *step: (*step[:4], step[4] | {"action_mask": np.zeros((2, 3))}), "no action"),
        (lambda *step: (*step[:4], step[4] | {"action_mask": -np.eye(2, 3)}), "offsets"),
        (lambda *step: (*step[:4], step[4] | {"action_mask": 1e9 * np.eye(2, 3)}), "offsets"),
        (lambda *step: (*step[:4], step[4] | {"action_mask": [[0, np.nan, 0]] * 2}), "offsets"),
        (lambda *step: (*step[:4], step[4] | {"action_mask": [[0, -(10**20), 0]] * 2}), "offsets"),
        (lambda *step: (*step[:4], step[4] | {"is_success": True}), "one value for each"),
        (lambda obs, *rest: (np.ones((2, 5)), *rest), "declares"),
        (lambda obs, *rest: (obs * np.nan, *rest), "NaN"),
        (lambda obs, _, *rest: (obs, 1.0, *rest), "rewards"),
        (lambda *step: step[:4], "Gymnasium API"),
    ],
)
def test_invalid_steps_are_refused(edit, message):
    with open_envs(partial(edit_step(edit), lengths=(1,), has_masks=True)) as envs:
        envs.reset()
        with pytest.raises(UsageError, match=message):
            envs.step(np.zeros(2, int))


@pytest.mark.slow
def test_masks_metrics_video_and_an_evaluation_that_does_not_favour_short_episodes(tmp_path):
    factory = partial(Counter, lengths=(1, 10), has_masks=True)
    flags = f"--num-envs 2 --eval-episodes 4 --info-keys count --capture-video --run-dir {tmp_path}"
    evaluation = train_ppo(factory, flags).evaluation
    assert evaluation["mean"] == evaluation["count"] == 5.5
    assert {(x["length"], x["count"]) for x in read_episodes(tmp_path)} == {
        ("1", "1.0"),
        ("10", "10.0"),
    }
    assert (tmp_path / "video.webm").stat().st_size


@pytest.mark.slow
def test_training_equals_that_on_single_envs(tmp_path):
    single, batched = (
        train_ppo(factory, f"--run-dir {tmp_path / factory.__name__}")
        for factory in (RandomEnv, make_sync_envs)
    )
    assert have_equal_tensors(single.agent.state_dict(), batched.agent.state_dict())
    assert single.evaluation["returns"] == batched.evaluation["returns"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (ppo_control, f"--env-id {EXAMPLE_ID} {PPO_FLAGS}"),
        (sac_continuous, f"--env-id {EXAMPLE_ID} --learning-starts 48"),
        (ddpg_continuous, f"--env-id {EXAMPLE_ID} --learning-starts 48"),
        (dqn_rainbow, f"--env-id {__file__}:Counter --learning-starts 48 --num-envs 2"),
        (actor_critic_cartpole, f"--env-id {__file__}:Counter"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_vector_scripts_train_resume_evaluate_and_predict(script, flags, tmp_path):
    run_script(script, f"{flags} --total-timesteps 64 --eval-episodes 2 --run-dir {tmp_path}")
    resumed = run_script(script, f"--resume {tmp_path} --total-timesteps 96").evaluation
    assert resumed["step"] >= 96
    evaluation = run_script(script, f"--evaluate {tmp_path} --eval-episodes 2").evaluation
    assert evaluation["returns"] == resumed["returns"]
    env = (BatchedNavigation if EXAMPLE_ID in flags else Counter)(3)
    actions, _ = load_policy(tmp_path, script.Agent).predict_batch(env.reset(seed=0)[0])
    assert len(actions) == 3 and all(action in env.single_action_space for action in actions)


@pytest.mark.slow
def test_the_example_is_learned(tmp_path):
    flags = "--num-envs 64 --num-steps 32 --update-epochs 4 --total-timesteps 20000 --greedy"
    result = run_script(ppo_control, f"--env-id {EXAMPLE_ID} {flags} --run-dir {tmp_path}")
    assert result.evaluation["success_rate"] >= 0.8


@pytest.mark.slow
def test_a_single_env_does_not_import_the_backend():
    code = "import sys, common, ppo_control; common.make_envs(ppo_control.Args(), 1).close()"
    code += "; assert 'common.envs.batched' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
