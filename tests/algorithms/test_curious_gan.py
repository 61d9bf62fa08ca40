import copy
import math

import cv2
import numpy as np
import pytest
import torch
from support.helpers import (
    ROOT,
    build_agent,
    get_toy_flags,
    have_equal_tensors,
    read_checkpoint,
    run_script,
    train_and_score,
)
from support.toy_envs import Hall
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import curious_gan as script
from common.checkpoint import load_checkpoint, save_checkpoint
from common.errors import UsageError

HALL_FLAGS = f"{get_toy_flags('Hall')} --screen-size 24 --frame-stack 1"
INTRINSIC_REWARDS = ["gan", "error", "habituated-error", "filtered-error"]


def make_curiosity(flags=""):
    args, envs, _ = build_agent(script, f"{HALL_FLAGS} --num-envs 2 {flags}")
    torch.manual_seed(args.seed)
    return script.Curiosity(script.WorldModel(envs, args), args)


def make_trajectory(*states):
    """Returns obs, action and was_reset of two envs. A pair gives each env its own state."""
    states = torch.tensor(states).reshape(len(states), -1).expand(-1, 2)
    obs = torch.as_tensor(Hall.IMAGES.repeat(8, 1).repeat(8, 2))[states]
    action = torch.zeros_like(states[1:])
    return obs, action, action.bool()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*INTRINSIC_REWARDS, "gan --adaptation-steps 0"])
def test_novel_transitions_get_a_higher_reward_than_trained_ones(kind):
    curiosity = make_curiosity(f"--curiosity {kind}")
    for _ in range(20):
        curiosity.compute_bonus(*make_trajectory(*[0, 1, 2, 3] * 2, 0))
    # Env 1 visits the same states, but in a new order.
    bonus, _ = curiosity.compute_bonus(*make_trajectory((0, 0), (1, 2), (2, 1), (3, 0), (0, 3)))
    trained, novel = bonus.T
    assert novel[0] > trained.max() and novel.mean() > trained.mean()
    if kind not in script.HABITUATED:  # adaptation lowers their later rewards
        assert novel.min() > trained.max()


@pytest.mark.slow
def test_encoder_is_frozen():
    curiosity, steps = make_curiosity(), make_trajectory(*range(11))
    before = copy.deepcopy(curiosity.model)
    for _ in range(10):
        curiosity.compute_bonus(*steps)
    assert have_equal_tensors(before.encoder.state_dict(), curiosity.model.encoder.state_dict())
    assert not have_equal_tensors(
        before.generator.state_dict(), curiosity.model.generator.state_dict()
    )
    assert torch.pdist(curiosity.model.encode_frames(steps[0])[:, 0]).min() > 1


@pytest.mark.parametrize("seed", range(20))
def test_whitening_handles_constant_features(seed):
    torch.manual_seed(seed)
    is_active = torch.rand(128) < torch.rand(1)
    features = (torch.randn(1040, 8) @ torch.randn(8, 128) + 3 * torch.randn(128)).relu()
    whitened = script.Whitener()(features * is_active * 10 ** (-3 * torch.rand(128)))
    assert whitened[:, ~is_active].abs().max() < 1e-3
    assert torch.linalg.eigvalsh(whitened.T.double().cov()).max() == pytest.approx(1, abs=0.01)


def test_adaptation_matches_a_worked_example():
    residual = torch.tensor([[3.0, 4], [0, 0], [0, 9], [6, 0]])[:, None]  # norms 5, reset, 9, 6
    # The level starts at 5 and goes 5, 5, 7, 6.5. The floor is a fifth of the way from 5 to 6.
    expected = residual / torch.tensor([5.2, 5.2, 7, 6.5])[:, None, None]
    adaptation = script.Adaptation(steps=2)
    assert torch.allclose(adaptation(residual), expected)
    assert not adaptation(0 * residual).any() and adaptation.level == 6.5


def test_adaptation_equalizes_residual_scales_but_not_rare_small_residuals():
    torch.manual_seed(0)
    scale = torch.tensor([1e-3] + [1.0] * 10 + [10.0] * 9)
    adapted = script.Adaptation(steps=8)(torch.randn(64, 20, 128) * scale[:, None])
    tiny, small, *_, large = adapted.norm(dim=-1).mean(0).tolist()
    assert large == pytest.approx(small, rel=0.02) and tiny < 0.01 * small


@pytest.mark.slow
def test_format_1_run_without_adaptation_resumes_without_it(tmp_path):
    run_script(
        script,
        f"{HALL_FLAGS} --num-steps 4 --total-timesteps 1 --eval-episodes 0 --run-dir {tmp_path}",
    )
    saved = read_checkpoint(tmp_path) | {"format": 1}
    assert saved["args"].pop("adaptation_steps") == 8
    torch.save(saved, tmp_path / "checkpoint.pt")
    run_script(script, f"--resume {tmp_path} {HALL_FLAGS} --total-timesteps 200")
    assert read_checkpoint(tmp_path)["args"]["adaptation_steps"] == 0


def test_reward_is_invariant_to_the_residual_scale():
    args, residual = make_curiosity().args, torch.randn(8, 2, script.FEATURE_SIZE)
    small, large = (script.Habituation(args)(scale * residual) for scale in (1, 100))
    assert torch.allclose(small, large, atol=1e-4)
    valid = torch.ones(8, 2, dtype=torch.bool)
    bonuses = [script.standardize_reward(scale * small, valid) for scale in (1, 100)]
    assert torch.allclose(*bonuses, atol=1e-4)


def test_habituation_matches_a_naive_loop():
    habituation = script.Habituation(make_curiosity().args)
    residual = torch.randn(100, 2, 128) + torch.randn(128)
    residual /= residual.square().mean().sqrt()
    covariance, expected = torch.zeros(128, 128), []
    for block in residual[:, 1].split(64):
        before = covariance
        for s in block:
            expected.append(
                (s @ torch.linalg.solve(covariance + 10 * torch.eye(128), s)).sqrt().item()
            )
            covariance = covariance + s.outer(s)
        covariance = covariance - before * (1 - math.exp(-len(block) / 512))
    assert habituation(residual)[:, 1].tolist() == pytest.approx(expected, rel=1e-3)
    assert torch.allclose(habituation.covariance[1], covariance, atol=1e-2)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("", [-1, 2]), ("--extrinsic-coef 0", [0, 0]), ("--no-negative-rewards", [0, 2])],
)
def test_extrinsic_reward_follows_the_flags(flags, expected):
    curiosity = make_curiosity(f"--intrinsic-coef 1e-9 {flags}")
    obs, action, all_false = (x.numpy() for x in make_trajectory(0, 1))
    zero, reward = np.zeros((1, 2), np.float32), np.float32([[-1, 2]])
    rollout = script.Rollout(obs, action, zero, zero, zero, reward, all_false, all_false, all_false)
    batch, _ = script.prepare_batch(rollout, curiosity, curiosity.args)
    assert batch.advantage.tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_world_model_is_restored_by_resume_and_init_from(tmp_path):
    flags = "--num-steps 8 --eval-episodes 0"
    run_script(
        script, f"{HALL_FLAGS} {flags} --num-envs 2 --total-timesteps 320 --run-dir {tmp_path}/a"
    )
    before = read_checkpoint(tmp_path / "a")["parts"]
    run_script(script, f"--resume {tmp_path}/a --num-envs 3 --total-timesteps 321")
    after = read_checkpoint(tmp_path / "a")["parts"]
    assert (
        after["habituation"]["covariance"][2].trace()
        > 0.9 * before["habituation"]["covariance"][0].trace()
    )
    run_script(script, f"--init-from {tmp_path}/a --total-timesteps 1 --run-dir {tmp_path}/b")
    assert read_checkpoint(tmp_path / "b")["parts"]["model"]["whitener.updates"] == 21


@pytest.mark.parametrize("kind", [*INTRINSIC_REWARDS, "original"])
def test_transition_across_a_reset_is_neither_rewarded_nor_trained_on(kind):
    outcomes = []
    for wrong_action in (0, 1):
        curiosity = make_curiosity(f"--curiosity {kind}")
        obs, action, was_reset = make_trajectory(*range(9))
        was_reset[3, 0], action[3, 0] = True, wrong_action
        bonus, _ = curiosity.compute_bonus(obs, action, was_reset)
        bonus = script.standardize_reward(bonus, ~was_reset)
        assert bonus[3, 0] == 0 and bonus.count_nonzero() == 15
        assert bonus.mean() == pytest.approx(0, abs=1e-5)
        outcomes.append(curiosity.model.state_dict() | {"bonus": bonus})
    assert have_equal_tensors(*outcomes)


def test_each_loss_updates_only_its_own_network():
    models = []
    for weight in (0, 100):
        curiosity = make_curiosity(
            f"--curiosity original --adversarial-coef {weight} --num-minibatches 1"
        )
        curiosity.compute_bonus(*make_trajectory(*range(9)))
        models.append(curiosity.model)
    assert have_equal_tensors(*(model.discriminator.state_dict() for model in models))
    assert not have_equal_tensors(*(model.generator.state_dict() for model in models))
    without_gan = make_curiosity("--curiosity error --num-minibatches 1")
    without_gan.compute_bonus(*make_trajectory(*range(9)))
    assert have_equal_tensors(
        models[0].generator.state_dict(), without_gan.model.generator.state_dict()
    )


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "low", "high"), [("gan", 0.8, 1), ("none", 0, 0)])
def test_sparse_reward_task_is_solved_only_with_curiosity(kind, low, high, tmp_path):
    flags = f"{HALL_FLAGS} --curiosity {kind} --num-steps 20 --learning-rate 3e-3 --gamma 0.9"
    assert low <= train_and_score(script, f"{flags} --total-timesteps 12000", tmp_path) <= high


@pytest.mark.slow
def test_doom_logs_visits_and_rollouts_have_no_black_frame(tmp_path, monkeypatch):
    pytest.importorskip("vizdoom")
    rollouts, prepare_batch = [], script.prepare_batch
    monkeypatch.setattr(
        script,
        "prepare_batch",
        lambda *inputs: rollouts.append(inputs[0]) or prepare_batch(*inputs),
    )
    flags = """--env-kwargs '{"episode_timeout": 40}' --spawn very-sparse --eval-episodes 0"""
    run_script(
        script, f"{flags} --num-envs 2 --num-steps 16 --total-timesteps 64 --run-dir {tmp_path}"
    )
    (rollout,) = rollouts
    assert rollout.was_reset.sum() == 4
    assert rollout.obs[..., -3:].mean((2, 3, 4)).min() > 5
    events = EventAccumulator(str(tmp_path)).Reload()
    cells = [event.value for event in events.Scalars("charts/cells_visited")]
    assert len(cells) == 6 and 1 <= min(cells) <= max(cells) <= 10
    assert read_checkpoint(tmp_path)["parts"]["visits"]["counts"].sum() == sum(cells)
    for name in ("generator", "discriminator", "prediction_error", "curiosity_reward"):
        assert events.Scalars(f"losses/{name}")
    assert events.Images("visits") and cv2.imread(str(tmp_path / "visits.png")).any()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--curiosity none --extrinsic-coef 0", "no reward"),
        ("--spawn sparse", "MyWayHome"),
        ("--env-id ALE/Pong-v5 --noisy-tv", "--noisy-tv does nothing without Doom"),
        ("--env-id CartPole-v1 --env-kwargs {} --env-wrappers common.envs.noisy_tv:NoisyTV", "RGB"),
        ("--curiosity error --adversarial-coef 1", "without --curiosity gan or original"),
        ("""--env-id VizdoomMyWayHome-v1 --env-kwargs '{"spawn": [1, 2, 3]}'""", "--spawn"),
    ],
)
def test_inconsistent_flags_are_refused(flags, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        run_script(script, f"{HALL_FLAGS} {flags} --run-dir {tmp_path}")


GRID_FLAGS = f"--env-id {ROOT}/examples/grid_rooms.py:make_env --screen-size 25 --noisy-tv"


def test_energy_score_is_lowest_at_the_true_standard_deviation():
    torch.manual_seed(0)
    real, noise = 2 * torch.randn(64, 64, 8), torch.randn(2, 64, 64, 8)
    gradients = []
    for std in (1.0, 2.0, 3.0):
        scale = torch.tensor(std, requires_grad=True)
        script.compute_energy_score(real, scale * noise, torch.ones(64, 64)).mean().backward()
        gradients.append(scale.grad.item())
    assert gradients[0] < -0.05 and abs(gradients[1]) < 0.01 and gradients[2] > 0.03


def test_noise_steps_are_those_into_and_out_of_a_frame_of_a_noisy_action():
    action = torch.tensor([[0, 0], [2, 1], [0, 1], [1, 0]])
    # Action 1 has one large spread, but its ratio is 1.0 when pooled. Action 3 is never taken.
    spread = torch.tensor([[0.5, 0.5], [2, 2.5], [0.5, 0.25], [0.25, 0.5]])
    prediction = script.Prediction(None, spread, unrelated_distance=torch.ones(4, 2))
    assert script.find_noise_steps(prediction, action, 4).nonzero().tolist() == [[1, 0], [2, 0]]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "low", "high"), [("gan", 0, 0.15), ("habituated-error", 0.5, 1)])
def test_only_the_stochastic_generator_ignores_the_noisy_tv(kind, low, high, tmp_path):
    flags = f"{GRID_FLAGS} --curiosity {kind} --no-anneal-lr --eval-episodes 0 --num-steps 32"
    run_script(script, f"{flags} --total-timesteps 15000 --run-dir {tmp_path}")
    shares = EventAccumulator(str(tmp_path)).Reload().Scalars("charts/tv_share")
    assert shares[0].value == pytest.approx(1 / 6, abs=0.05)
    assert low <= np.mean([event.value for event in shares[-4:]]) <= high


@pytest.mark.slow
def test_rnd_rewards_unseen_frames_and_keeps_its_target():
    model, args = (curiosity := make_curiosity()).model, curiosity.args
    distillation = script.RandomDistillation(model, args)
    target = copy.deepcopy(distillation.target.state_dict())
    for _ in range(30):
        distillation.compute_bonus(*make_trajectory(*[0, 1, 2, 3] * 2, 0))
    bonus, _ = distillation.compute_bonus(*make_trajectory((9, 0), (1, 5), (2, 6), (3, 7), (0, 8)))
    assert bonus[:, 1].min() > 2 * bonus[:, 0].max()
    assert have_equal_tensors(target, distillation.target.state_dict())


@pytest.mark.slow
def test_rnd_is_restored_by_resume_and_init_from(tmp_path):
    flags = f"{GRID_FLAGS} --curiosity rnd --num-envs 2 --num-steps 8 --eval-episodes 0"
    run_script(script, f"{flags} --total-timesteps 64 --run-dir {tmp_path}/a")
    before = read_checkpoint(tmp_path / "a")["parts"]["distillation"]
    run_script(script, f"--init-from {tmp_path}/a --seed 2 --run-dir {tmp_path}/b")
    run_script(script, f"--resume {tmp_path}/a --seed 3 --total-timesteps 80")
    gains = [read_checkpoint(tmp_path / name)["parts"]["model"]["scaler.gain"] for name in "ab"]
    assert gains[0] == gains[1]
    for name in "ab":
        after = read_checkpoint(tmp_path / name)["parts"]["distillation"]
        assert torch.equal(before["target.0.weight"], after["target.0.weight"])
        assert not torch.equal(before["predictor.0.weight"], after["predictor.0.weight"])


@pytest.mark.slow
def test_format_2_run_opens_with_its_deterministic_generator_and_resumes(tmp_path):
    flags = f"{HALL_FLAGS} --num-envs 2 --num-steps 8 --total-timesteps 64 --eval-episodes 0"
    run_script(script, f"{flags} --run-dir {tmp_path}")
    saved = read_checkpoint(tmp_path)
    optimizer = saved["parts"]["model_optimizer"]
    del optimizer["state"][optimizer["param_groups"][0]["params"].pop()]
    del saved["parts"]["model"]["noise_weights"], saved["args"]["noisy_tv"], saved["signature"]
    save_checkpoint(saved | {"format": 2}, tmp_path / "checkpoint.pt")

    model = make_curiosity().model
    model.load_state_dict(load_checkpoint(tmp_path, script.Args)["parts"]["model"])
    context = torch.randn(4, 2, model.generator[0].in_features)
    mean, deviations = model.generate_features(context)
    assert torch.equal(mean, model.generator(context)) and not deviations.any()
    run_script(script, f"--resume {tmp_path} --total-timesteps 80")  # its signature still holds
    parts = read_checkpoint(tmp_path)["parts"]
    assert parts["model"]["noise_weights"].any()
    assert parts["model_optimizer"]["state"][0]["step"] == optimizer["state"][0]["step"] + 4


@pytest.mark.slow
def test_noisy_tv_in_doom_shows_a_new_image_and_does_not_move():
    pytest.importorskip("vizdoom")
    _, envs, _ = build_agent(script, "--noisy-tv --spawn very-sparse --frame-stack 1")
    with envs:
        envs.reset(seed=1)
        assert envs.num_actions == 5
        steps = [envs.step(np.array([action])) for action in (0, 4, 4, 0)]
    before, first, second, after = (step[0].astype(int) for step in steps)
    assert abs(first - second).mean() > 50 > 5 > abs(before - after).mean()
    assert (
        len({(step[4]["env_infos"][0]["x"], step[4]["env_infos"][0]["y"]) for step in steps}) == 1
    )
