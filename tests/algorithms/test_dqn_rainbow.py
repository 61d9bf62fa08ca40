from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import build_agent, parse_flags, read_checkpoint, run_script, train_and_score
from support.toy_settings import get_script_toy_flags

import dqn_rainbow as script
from common.errors import UsageError
from common.replay_files import load_replay, save_replay

SWITCHES = [
    "--no-double",
    "--no-dueling",
    "--no-prioritized",
    "--n-step 1",
    "--no-distributional",
    "--no-noisy",
]


def make_replay(envs=1, stack=1, n=3, gamma=0.5, length=100, channels=1):
    args = script.Args(
        num_envs=envs, frame_stack=stack, n_step=n, gamma=gamma, buffer_size=length * envs
    )
    return script.ReplayBuffer((1, 1, stack * channels), args)


def get_sampleable_slots(replay):
    return np.flatnonzero(replay.priorities.leaves)


def add_episode(replay, rewards, terminated=False):
    """Adds one episode for buffer env, from rewards (T, N)."""
    all_envs = np.ones(replay.num_envs, bool)
    obs = np.ones((replay.num_envs, 1, 1, replay.stack), np.uint8)
    replay.add_first_obs(obs, all_envs)
    for t, reward in enumerate(rewards, 1):
        replay.add_transitions(
            0 * all_envs, reward, all_envs & (terminated and t == len(rewards)), obs
        )


@pytest.mark.parametrize(
    ("terminated", "discounts"), [(True, [0.125, 0, 0, 0]), (False, [0.125, 0.125, 0.25, 0.5])]
)
def test_n_step_windows_stop_at_the_episode_end_and_keep_its_last_steps(terminated, discounts):
    replay = make_replay()
    add_episode(replay, [1, 2, 4, 8], terminated)
    add_episode(replay, [100, 100])
    _, _, returns, discount, _ = replay.get_transitions(get_sampleable_slots(replay))
    assert returns.tolist() == [3, 6, 8, 8]
    assert discount.tolist() == discounts


def test_windows_do_not_mix_envs():
    replay = make_replay(envs=2, gamma=1, length=20)
    add_episode(replay, [[1, 100]] * 50)
    assert set(replay.get_transitions(get_sampleable_slots(replay))[2]) == {3, 300}


@pytest.mark.slow
@given(
    envs=st.integers(1, 3),
    stack=st.integers(1, 4),
    n=st.integers(1, 5),
    channels=st.sampled_from([1, 3]),
    extra_slots=st.integers(0, 10),
    steps=st.integers(1, 80),
    seed=st.integers(0, 1000),
)
def test_replay_equals_a_naive_buffer_of_whole_stacks(
    envs, stack, n, channels, extra_slots, steps, seed
):
    rng = np.random.default_rng(seed)
    length = 2 * (stack + n + 1) + extra_slots
    replay = make_replay(envs, stack, n, 0.9, length, channels)

    def append_frame(obs):
        frame = rng.integers(1, 256, (envs, 1, 1, channels), np.uint8)
        return np.concatenate([obs[..., channels:], frame], -1)

    zeros = np.zeros((envs, 1, 1, stack * channels), np.uint8)
    obs, naive = append_frame(zeros), []
    replay.add_first_obs(obs, np.ones(envs, bool))
    for t in range(steps):
        event = rng.choice(["none", "life", "over", "limit"], envs, p=[0.7, 0.1, 0.1, 0.1])
        terminated, was_reset = np.isin(event, ["life", "over"]), np.isin(event, ["over", "limit"])
        reward, next_obs = rng.normal(size=envs), append_frame(obs)
        naive.append((obs, reward, terminated, event != "none", next_obs))
        replay.add_transitions(
            t * envs + np.arange(envs), reward, terminated, next_obs
        )  # the action is an id
        obs = np.where(was_reset[:, None, None, None], append_frame(zeros), next_obs)
        replay.add_first_obs(obs, was_reset)

    rows = replay.get_transitions(get_sampleable_slots(replay))
    for actual_obs, action, returns, discount, actual_next_obs in zip(*rows, strict=True):
        start, env = divmod(action, envs)
        total = 0
        for k in range(n):
            _, reward, terminated, ended, next_obs = (x[env] for x in naive[start + k])
            total += 0.9**k * reward
            if ended:
                break
        assert np.array_equal(actual_obs, naive[start][0][env])
        assert np.array_equal(actual_next_obs, next_obs)
        assert returns == pytest.approx(total, abs=1e-5)
        assert discount == pytest.approx(0 if terminated else 0.9 ** (k + 1))
    expected_ids = range(max(0, steps - (length - stack) // 2) * envs, (steps - n) * envs)
    assert set(expected_ids) <= set(rows[1])


def test_frequencies_and_weights_follow_the_priorities():
    replay = make_replay(n=1, length=1000)
    add_episode(replay, [0] * 600)
    replay.update_priorities(get_sampleable_slots(replay), np.zeros(600))
    chosen = np.array([0, 1, 300, 599])
    replay.update_priorities(chosen, np.array([1, 2, 3, 4]))
    slots, batch = replay.sample_batch(20_000, 1.0, np.random.default_rng(0))
    assert set(slots) == set(chosen)
    assert [np.mean(slots == slot) for slot in chosen] == pytest.approx(
        [0.1, 0.2, 0.3, 0.4], abs=0.01
    )
    assert [batch.weight[slots == slot][0] for slot in chosen] == pytest.approx(
        [1, 1 / 2, 1 / 3, 1 / 4]
    )


def test_sampling_returns_when_the_newest_step_has_nearly_all_priority():
    replay = make_replay()
    add_episode(replay, [0] * 10)
    newest = get_sampleable_slots(replay)[-1:]
    replay.update_priorities(newest, np.array([1e12]))
    assert set(replay.sample_batch(32, 1.0, np.random.default_rng(0))[0]) == set(newest)


@pytest.mark.parametrize("random_number", [0.0, 1 - 2**-53])
def test_extreme_random_numbers_select_no_empty_slot(random_number):
    priorities = script.SumTree(1000)
    priorities.set_priorities(np.array([200, 700]), np.array([0.1, 0.7]))
    rng = SimpleNamespace(random=lambda size: np.full(size, random_number))
    assert set(priorities.sample_indices(7, rng)[0]) <= {200, 700}


@pytest.mark.parametrize("steps", [10, 250])
def test_saved_replay_is_restored_with_its_priorities(steps, tmp_path):
    replay, restored = make_replay(envs=2, stack=2), make_replay(envs=2, stack=2)
    add_episode(replay, np.arange(2 * steps).reshape(-1, 2))
    replay.update_priorities(get_sampleable_slots(replay), 1.0 + get_sampleable_slots(replay))
    save_replay(replay, steps, tmp_path / "replay.bin")
    assert load_replay(restored, tmp_path / "replay.bin", script.Args.algorithm)
    for buffer in (replay, restored):
        add_episode(buffer, [[5, 5]] * 5)
    expected, actual = (
        buffer.sample_batch(64, 0.5, np.random.default_rng(0))[1] for buffer in (replay, restored)
    )
    assert all(map(np.array_equal, expected, actual))


def test_each_frame_is_stored_once():
    replay = script.ReplayBuffer(
        (84, 84, 4), parse_flags(script, "--preset paper --buffer-size 10000 --learning-starts 100")
    )
    replay.written[:] = replay.length
    assert 7056 < sum(array.nbytes for array in replay.get_arrays()) / 10_000 < 7100


@pytest.mark.slow
def test_a_replay_that_cannot_fit_is_refused(tmp_path):
    with pytest.raises(UsageError, match="--buffer-size"):
        run_script(script, f"--buffer-size 10000000000 --run-dir {tmp_path}/run")
    assert not list(tmp_path.iterdir())


def test_projection_preserves_probability_mass():
    torch.manual_seed(0)
    support, probs = torch.linspace(-10, 10, 51), torch.randn(4, 51).softmax(1)
    ends = script.project_distribution(
        probs, torch.tensor([0.0, 1, 99, -99]), torch.zeros(4), support
    )
    expected = torch.zeros(4, 51)
    expected[[0, 1, 1, 2, 3], [25, 27, 28, 50, 0]] = torch.tensor([1, 0.5, 0.5, 1, 1])
    assert torch.allclose(ends, expected, atol=1e-5)
    moved = script.project_distribution(probs, torch.ones(4), torch.full((4,), 0.5), support)
    assert torch.allclose(moved.sum(1), torch.ones(4))
    assert torch.allclose(moved @ support, 1 + 0.5 * probs @ support, atol=1e-5)


def test_noise_is_factorised_resampled_and_off_in_evaluation():
    layer, x = script.NoisyLinear(3, 2, std=0.5), torch.randn(4, 3)
    torch.manual_seed(0)
    noise = torch.randn(5)
    noise_in, noise_out = (noise.sign() * noise.abs().sqrt()).split([3, 2])
    weight = layer.weight + layer.weight_std * torch.outer(noise_out, noise_in)
    torch.manual_seed(0)
    assert torch.allclose(
        layer(x), x @ weight.T + layer.bias + layer.bias_std * noise_out, atol=1e-6
    )
    assert not torch.allclose(layer(x), layer(x))
    assert torch.allclose(layer.eval()(x), x @ layer.weight.T + layer.bias, atol=1e-6)


@pytest.mark.parametrize(("flag", "expected"), [("--double", 1.0), ("--no-double", 2.5)])
def test_double_q_selects_the_action_with_the_online_network(flag, expected):
    args, _, agent = build_agent(script, f"--no-distributional {flag}")
    agent.forward = lambda obs: torch.tensor([[[0.0], [-1.0]]])
    batch = script.Batch(None, torch.tensor([0]), torch.zeros(1), torch.tensor([0.5]), None, None)
    _, error, _ = script.compute_rainbow_loss(
        agent, lambda obs: torch.tensor([[[2.0], [5.0]]]), batch, args
    )
    assert error.item() == expected


@pytest.mark.slow
@pytest.mark.parametrize("switch", [*SWITCHES, " ".join(SWITCHES)])
def test_each_ablation_learns(switch, tmp_path):
    assert (
        train_and_score(
            script, f"{get_script_toy_flags(script)} {switch} --total-timesteps 1536", tmp_path
        )
        == 1
    )


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "num_envs"), [("paper", 2), ("data-efficient", 8)])
def test_update_ratio_is_independent_of_num_envs(preset, num_envs, tmp_path):
    flags = f"--preset {preset} --screen-size 36 --buffer-size 1000 --train-frequency 4 --n-step 2"
    flags += f" --num-envs {num_envs} --learning-starts 40 --total-timesteps 120 --eval-episodes 0"
    run_script(script, f"{flags} --run-dir {tmp_path}")
    updates = read_checkpoint(tmp_path)["parts"]["optimizer"]["state"][0]["step"]
    assert 20 <= updates <= 20 + num_envs / 2


def test_wide_support_gives_every_atom_a_nonzero_initial_probability():
    _, _, agent = build_agent(script, "--v-min -500 --v-max 500")
    probs = agent(torch.zeros(1, 42, 42, 4, dtype=torch.uint8)).softmax(-1)
    assert probs.min() > 1e-11 and probs[0, 0].argmax() in (24, 25, 26)


@pytest.mark.slow
def test_reward_outside_the_support_is_rescaled(tmp_path):
    assert (
        train_and_score(
            script, f"{get_script_toy_flags(script)} --v-min -0.5 --v-max 0.5", tmp_path
        )
        == 1
    )
    reward_scaler = script.RewardScaler(num_envs=1, gamma=1)
    reward_scaler.load_state_dict(read_checkpoint(tmp_path)["parts"]["reward_scaler"])
    assert script.get_reward_scale(reward_scaler, -0.5, 0.5) == 2  # the reward over --v-max


def test_a_flag_whose_switch_is_off_is_refused():
    with pytest.raises(UsageError, match="--end-e does nothing without --no-noisy"):
        parse_flags(script, "--end-e 0.1")
    assert parse_flags(script, "--end-e 0.1 --no-noisy").end_e == 0.1


@pytest.mark.parametrize(
    ("flag", "expected"), [("--dueling", [[8, 21], [12, 19]]), ("--no-dueling", [[1, 4], [5, 2]])]
)
def test_dueling_adds_the_value_to_each_atoms_centred_advantages(flag, expected):
    _, _, agent = build_agent(
        script, f"{get_script_toy_flags(script)} {flag} --no-noisy --n-atoms 2"
    )
    # Advantages (2 actions, 2 atoms) with means [3, 3] over the actions; values [10, 20].
    for head, bias in zip(agent.heads, [[1.0, 4, 5, 2], [10.0, 20]], strict=False):
        head.weight.data.zero_()
        head.bias.data = torch.tensor(bias)
    assert agent(torch.zeros(3, 42, 42, 1, dtype=torch.uint8)).tolist() == [expected] * 3


@pytest.mark.parametrize("scale", [0, 0.25])
def test_noise_scale_multiplies_the_weight_noise(scale):
    layer, x = script.NoisyLinear(3, 2, std=0.5), torch.randn(4, 3)
    layer.bias_std.data.zero_()
    mean, deviations = x @ layer.weight.T + layer.bias, []
    for value in (1, scale):
        layer.noise_scale.fill_(value)
        torch.manual_seed(0)
        deviations.append(layer(x) - mean)
    assert torch.allclose(deviations[1], scale * deviations[0], atol=1e-6)
