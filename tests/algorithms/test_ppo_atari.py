from types import SimpleNamespace

import pytest
import torch
from support.helpers import build_agent, get_toy_flags, read_checkpoint, run_script, train_and_score

import ppo_atari
from common.errors import UsageError

CUE_FLAGS = get_toy_flags("Cue", pixels=True) + " --num-envs 8 --num-steps 16"


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--preset paper --screen-size 36 --clip-vloss --learning-rate 1e-3",
        "--precision float32",
        "--preset strong --screen-size 24",
    ],
)
def test_other_settings_learn(flags, tmp_path):
    assert (
        train_and_score(ppo_atari, f"{CUE_FLAGS} {flags} --total-timesteps 1536 --greedy", tmp_path)
        == 1
    )


@pytest.mark.slow
def test_paper_preset_has_the_nature_network():
    _, _, agent = build_agent(ppo_atari, "--preset paper")
    assert sum(weight.numel() for weight in agent.parameters()) == 1_687_719


@pytest.mark.slow
def test_heads_stay_float32():
    _, envs, agent = build_agent(ppo_atari, "--precision bfloat16")
    policy, value = agent(torch.as_tensor(envs.reset(seed=0)[0]))
    assert policy.logits.dtype == value.dtype == torch.float32


@pytest.mark.slow
def test_truncation_bootstraps_from_the_final_observation(tmp_path):
    flags = """--env-kwargs '{"max_num_frames_per_episode": 100}' --num-envs 1 --num-steps 40"""
    args, envs, _ = build_agent(ppo_atari, f"{flags} --gamma 1 --gae-lambda 0")

    def sample_action(obs, action_mask):
        """The value is 1 with a full frame stack, and 0 after a reset."""
        return torch.zeros(1).long(), torch.zeros(1), obs[..., 0].any().float()[None]

    agent = SimpleNamespace(sample_action=sample_action)
    run = SimpleNamespace(record_steps=lambda steps, episodes: None)
    batch, _, _ = ppo_atari.collect_rollout(agent, envs, *envs.reset(seed=0), run, args)
    assert (batch.value.diff() == -1).any()
    assert batch.advantage.min() == 0


@pytest.mark.slow
def test_target_kl_skips_the_remaining_epochs(tmp_path):
    flags = f"{CUE_FLAGS} --preset paper --screen-size 36 --total-timesteps 1 --eval-episodes 0"
    run_script(ppo_atari, f"{flags} --run-dir {tmp_path}/all")
    run_script(ppo_atari, f"{flags} --run-dir {tmp_path}/stopped --target-kl 1e-12")
    steps = [
        read_checkpoint(tmp_path / name)["parts"]["optimizer"]["state"][0]["step"]
        for name in ("all", "stopped")
    ]
    assert steps == [16, 4]


def test_divergence_raises_and_keeps_the_previous_checkpoint(tmp_path):
    flags = "--learning-rate 1e30 --num-minibatches 1 --update-epochs 1"
    with pytest.raises(UsageError, match="NaN"):
        run_script(ppo_atari, f"{CUE_FLAGS} {flags} --run-dir {tmp_path}")
    assert read_checkpoint(tmp_path)["step"] == 0


@pytest.mark.parametrize("target", [0, 0.01, -0.7, 12.3, -4000, 1e6])
def test_histogram_loss_is_lowest_where_the_value_equals_the_target(target):
    _, _, agent = build_agent(ppo_atari, f"{CUE_FLAGS} --distributional")
    logits = torch.zeros(1, len(agent.bins), dtype=torch.float64, requires_grad=True)
    ppo_atari.compute_histogram_loss(logits, torch.tensor([target]).double(), agent.bins).backward()
    label = logits.softmax(1) - logits.grad  # the cross-entropy's gradient is softmax - label
    assert (label @ agent.support.double()).item() == pytest.approx(target, rel=1e-3, abs=1e-4)
    assert (label > 0.01).sum() >= 3


def test_distributional_critic_starts_near_zero():
    _, envs, agent = build_agent(ppo_atari, f"{CUE_FLAGS} --distributional")
    *_, value = agent.sample_action(torch.as_tensor(envs.reset(seed=0)[0]), None)
    assert value.abs().max() < 0.05
