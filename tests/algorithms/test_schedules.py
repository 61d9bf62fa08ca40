"""Each schedule is read where it takes effect, during a short training run."""

import numpy as np
import pytest
import torch
from support.toy_settings import parametrize_scripts, train_on_toy

import a3c_shared
import actor_critic_cartpole
import curious_gan
import dqn_rainbow
import ppo_atari
import ppo_control
import ppo_multimodal
import ppo_retro
import sac_continuous
from common.run import Run

TOTAL_STEPS = 512
RAINBOW_UPDATE_STEPS = np.arange(128, TOTAL_STEPS + 1, 64)
RAINBOW_FLAGS = "--train-frequency 64"


@pytest.fixture
def train(tmp_path):
    def train_briefly(script, flags):
        shared_flags = f"--total-timesteps {TOTAL_STEPS} --eval-episodes 0 --device cpu"
        return train_on_toy(script, f"{shared_flags} {flags} --run-dir {tmp_path}")

    return train_briefly


@pytest.fixture
def record_calls(monkeypatch):
    """Returns a list that receives read_value(*arguments) before each call of owner.name."""

    def patch_function(owner, name, read_value):
        function, values = getattr(owner, name), []

        def record_and_call(*arguments, **keywords):
            values.append(read_value(*arguments))
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, record_and_call)
        return values

    return patch_function


def get_step_and_learning_rate(run, *_):
    return run.step, run.stateful_objects["optimizer"].param_groups[0]["lr"]


@pytest.mark.slow
@pytest.mark.parametrize("is_annealed", [True, False])
@parametrize_scripts(
    [actor_critic_cartpole, ppo_atari, ppo_control, ppo_retro, curious_gan, dqn_rainbow]
    + [ppo_multimodal]
)
def test_learning_rate_decays_linearly_unless_disabled(script, is_annealed, train, record_calls):
    updates = record_calls(Run, "log_losses", get_step_and_learning_rate)
    train(script, "--learning-rate 1e-3" + ("" if is_annealed else " --no-anneal-lr"))
    steps, learning_rates = np.array(updates).T
    if script is not dqn_rainbow:  # on-policy scripts set it before each rollout
        steps = np.array([0, *steps[:-1]])
    assert len(steps) >= 3
    assert learning_rates == pytest.approx(1e-3 * (1 - is_annealed * steps / TOTAL_STEPS))


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "fraction"), [("", 16 / TOTAL_STEPS), ("--no-anneal-lr", 1)])
def test_a3c_workers_decay_the_learning_rate(flag, fraction, train, record_calls):
    learning_rates = record_calls(Run, "log_losses", lambda run, losses, rate: rate)
    train(a3c_shared, f"--learning-rate 1e-3 --no-subtract-background {flag}")  # 16-step rollouts
    assert learning_rates[-1] == pytest.approx(1e-3 * fraction)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "expected"), [("--anneal-clip", [0.2, 0.1, 0.05]), ("", [0.2] * 3)]
)
def test_clip_range_decays_linearly_when_enabled(flag, expected, train, record_calls):
    clips = record_calls(
        ppo_atari, "compute_policy_loss", lambda ratio, advantage, clip: float(clip)
    )
    # Rollouts have 128 steps, and the first update follows two of them.
    train(ppo_atari, f"--clip-coef 0.2 --update-epochs 1 --num-minibatches 1 {flag}")
    assert clips == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--no-noisy --end-e 0.2 --exploration-fraction 0.5",
            [1, 1, 0.5, 0.25, 0.2, 0.2, 0.2, 0.2],
        ),
        ("--noisy", [1, 1, 0, 0, 0, 0, 0, 0]),
    ],
)
def test_epsilon_is_one_during_warmup_and_then_decays_to_end_e(
    flags, expected, train, record_calls, monkeypatch
):
    def select_action_0(agent, obs, action_mask):
        return torch.zeros(len(obs), dtype=torch.long)

    monkeypatch.setattr(dqn_rainbow.Agent, "select_greedy_action", select_action_0)
    actions = record_calls(
        dqn_rainbow.ReplayBuffer, "add_transitions", lambda _, action, *rest: action
    )
    flags += " --num-envs 1024 --total-timesteps 8192 --learning-starts 2048 --n-step 1"
    train(dqn_rainbow, f"{flags} --train-frequency 2048 --buffer-size 8192 --screen-size 22")
    # Half of the random actions are action 1.
    assert 2 * np.mean(actions, axis=1) == pytest.approx(expected, abs=0.08)


@pytest.mark.slow
def test_priority_beta_rises_linearly_to_one(train, record_calls):
    calls = record_calls(
        dqn_rainbow.ReplayBuffer, "sample_batch", lambda _, size, beta, rng: (size, beta)
    )
    train(dqn_rainbow, f"{RAINBOW_FLAGS} --priority-beta 0.4 --batch-size 8")
    betas = [beta for size, beta in calls if size == 8]  # another call fits the background
    assert betas == pytest.approx(0.4 + 0.6 * RAINBOW_UPDATE_STEPS / TOTAL_STEPS)


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "exponent"), [("--anneal-noise", 2), ("--no-anneal-noise", 0)])
def test_noise_of_every_layer_decays_quadratically(flag, exponent, train, record_calls):
    def get_noise_scales(agent, *_):
        layers = [layer for layer in agent.modules() if isinstance(layer, dqn_rainbow.NoisyLinear)]
        return [layer.noise_scale.item() for layer in layers]

    scales = record_calls(dqn_rainbow, "compute_rainbow_loss", get_noise_scales)
    train(dqn_rainbow, f"{RAINBOW_FLAGS} {flag}")
    expected = (1 - RAINBOW_UPDATE_STEPS / TOTAL_STEPS) ** exponent
    assert np.transpose(scales) == pytest.approx(np.tile(expected, (4, 1)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected_rates", "expected_entropies"),
    [
        ("", [7.5e-4, 5e-4, 2.5e-4, 0], [-0.25, -0.5, -0.75, -1]),
        ("--no-anneal-lr --no-anneal-entropy", [1e-3] * 4, [-1] * 4),
        ("--no-anneal-lr --target-entropy -2", [1e-3] * 4, [-2] * 4),
        ("--no-anneal-lr --target-entropy -2 --anneal-entropy", [1e-3] * 4, [-0.5, -1, -1.5, -2]),
    ],
)
def test_sac_anneals_both_learning_rates_and_the_target_entropy(
    flags, expected_rates, expected_entropies, train, record_calls
):
    def read_actor_settings(agent, optimizer, obs, target_entropy):
        return optimizer.param_groups[0]["lr"], target_entropy

    actor_settings = record_calls(sac_continuous, "update_actor", read_actor_settings)
    critic_rates = record_calls(Run, "log_losses", lambda run, losses, rate: rate)
    train(sac_continuous, f"--train-frequency 128 --policy-frequency 1 {flags}")
    actor_rates, entropies = zip(*actor_settings, strict=True)
    assert list(actor_rates) == critic_rates == pytest.approx(expected_rates)
    assert entropies == pytest.approx(expected_entropies)
