"""The exercises of docs/teaching.md: their inputs, answers and typical mistakes."""

import math
from types import SimpleNamespace

import numpy as np
import torch
from exercises.grading import Exercise
from torch.distributions import Normal

GENERATOR = torch.Generator().manual_seed(0)
END_MISTAKES = {
    "no_bootstrap": "it treats truncation as termination; a truncated step still bootstraps",
    "ignores_termination": "it bootstraps after termination, where the next state's value is 0",
    "crosses_truncation": "it sums across a truncation, into the next episode",
    "crosses_termination": "it sums across a termination, into the next episode",
    "no_final_bootstrap": "it does not bootstrap at the rollout's last step",
}
LAMBDA_MISTAKES = END_MISTAKES | {"no_lambda": "it ignores lambda"}


def sample_normal(*shape, requires_grad=False):
    return torch.randn(shape, generator=GENERATOR).requires_grad_(requires_grad)


def make_rollout_cases(arrays, *scalars):
    """`arrays` precede terminated and truncated. Each has 4 steps of 2 environments."""
    never, ends = np.zeros((4, 2), bool), np.array([[0, 0], [1, 0], [0, 1], [1, 0]], bool)
    flags = {
        "with no episode end": (never, never),
        "with termination": (ends, never),
        "with truncation": (never, ends),
        "with termination and truncation on the same step": (ends, ends),
    }
    convert = torch.tensor if torch.is_tensor(arrays[0]) else np.array
    return {name: (*arrays, *map(convert, pair), *scalars) for name, pair in flags.items()}


def compute_returns(reward, next_value, baseline, ends, gamma, weight, mistake):
    """The lambda-return, one scalar at a time. `baseline[t]` estimates the return of step t + 1."""
    terminated, truncated = ends
    weight = 1 if mistake == "no_lambda" else weight

    def compute_return(t, n):
        is_last = t == len(reward) - 1
        is_terminal = terminated[t, n] and mistake != "ignores_termination"
        is_terminal = is_terminal or (truncated[t, n] and mistake == "no_bootstrap")
        is_terminal = is_terminal or (is_last and mistake == "no_final_bootstrap")
        value = 0 if is_terminal else float(next_value[t, n])
        stops_at_truncation = truncated[t, n] and mistake != "crosses_truncation"
        stops_at_termination = terminated[t, n] and mistake != "crosses_termination"
        if not (is_last or stops_at_truncation or stops_at_termination):
            value += weight * (compute_return(t + 1, n) - float(baseline[t, n]))
        return float(reward[t, n]) + gamma * value

    return torch.tensor([[compute_return(t, n) for n in range(2)] for t in range(len(reward))])


def compute_n_step_returns(reward, next_value, terminated, truncated, gamma, mistake=None):
    if mistake == "ignores_termination":
        terminated = torch.zeros_like(terminated)
    return compute_returns(
        reward, next_value, next_value, (terminated, truncated), gamma, 1, mistake
    )


def compute_gae(reward, value, next_value, terminated, truncated, gamma, weight, mistake=None):
    ends = terminated, truncated
    returns = compute_returns(reward, next_value, value[1:], ends, gamma, weight, mistake)
    return returns if mistake == "returns" else returns - torch.tensor(value)


def compute_lambda_returns(reward, q_values, terminated, truncated, gamma, weight, mistake=None):
    value = q_values.mean(-1) if mistake == "mean" else q_values.amax(-1)
    weight = 1 - weight if mistake == "swapped" else weight
    return compute_returns(reward, value, value, (terminated, truncated), gamma, weight, mistake)


def compute_policy_loss(ratio, advantage, clip, mistake=None):
    is_clipped = torch.where(advantage > 0, ratio > 1 + clip, ratio < 1 - clip)
    is_clipped = {
        "always": torch.ones_like(is_clipped),
        "never": torch.zeros_like(is_clipped),
        "maximum": ~is_clipped,
        "minimum_ratio": ratio > 1 + clip,
    }.get(mistake, is_clipped)
    objective = torch.where(is_clipped, ratio.clamp(1 - clip, 1 + clip), ratio) * advantage
    return {"sign": objective.mean(), "sum": -objective.sum()}.get(mistake, -objective.mean())


def compute_value_loss(value, old_value, target, clip, mistake=None):
    candidates = [value]
    if clip is not None:
        center = 0 * old_value if mistake == "absolute" else old_value
        candidates.append(value.clamp(center - clip, center + clip))
    errors = (torch.stack(candidates) - target) ** 2
    error = {"minimum": errors.amin(0), "always": errors[-1]}.get(mistake, errors.amax(0))
    return {"half": error.mean() / 2, "batch": errors.mean(1).amax()}.get(mistake, error.mean())


def compute_histogram_loss(logits, target, bins, mistake=None):
    from ppo_atari import LABEL_STD

    center = target if mistake == "no_asinh" else target.asinh()
    labels = Normal(center[:, None], LABEL_STD).log_prob(bins).softmax(1)
    if mistake == "one_hot":
        labels = (labels == labels.amax(1, keepdim=True)).float()
    terms = -labels * (logits if mistake == "no_softmax" else logits.log_softmax(1))
    return terms.mean() if mistake == "bin_mean" else terms.sum(1).mean()


def project_distribution(probs, returns, discount, support, mistake=None):
    """Each moved atom adds a triangle of half-width `spacing` to the atoms around it."""
    discount = torch.ones_like(discount) if mistake == "no_discount" else discount
    moved, spacing = returns[:, None] + discount[:, None] * support, support[1] - support[0]
    if mistake != "no_clamp":
        moved = moved.clamp(support[0], support[-1])
    distance = (moved[:, :, None] - support).abs() / spacing
    shares = {
        "nearest": (distance < 0.5).float(),
        "swapped": distance * (distance < 1),
        "exact": (1 - distance).relu() * (distance > 0),
    }.get(mistake, (1 - distance).relu())
    return (probs[:, :, None] * shares).sum(1)


class TargetAgent:
    """Two critics that are even in the action, so the sign of the noise has no effect."""

    def get_action(self, obs):
        return torch.zeros(len(obs), 1)

    def get_q_values(self, obs, action):
        return obs + action.abs()


def make_td_case(terminated=False, policy_noise=0.0, noise_clip=0.5):
    obs, next_obs, reward = sample_normal(4, 2), sample_normal(4, 2), sample_normal(4)
    batch = SimpleNamespace(obs=obs, action=torch.ones(4, 1), reward=reward, next_obs=next_obs)
    batch.terminated = torch.tensor([False, terminated, False, terminated])
    args = SimpleNamespace(gamma=0.9, policy_noise=policy_noise, noise_clip=noise_clip)
    return TargetAgent(), batch, args


def compute_td_target(target, batch, args, mistake=None):
    noise = min(args.policy_noise, math.inf if mistake == "no_noise_clip" else args.noise_clip)
    action = {"no_noise": 0, "no_action_clip": noise, "stored": 1}.get(mistake, min(noise, 1))
    q_values = (batch.obs if mistake == "obs" else batch.next_obs) + action
    value = {"maximum": q_values.amax(1), "mean": q_values.mean(1)}.get(mistake, q_values.amin(1))
    is_terminal = batch.terminated & (mistake != "ignores_termination")
    return torch.where(is_terminal, batch.reward, batch.reward + args.gamma * value)


def squash_gaussian(mean, log_std, noise, mistake=None):
    gaussian = Normal(mean.double(), log_std.double().exp())
    sample = gaussian.mean + gaussian.stddev * noise
    sample = sample.detach() if mistake == "detached" else sample
    correction = 2 * sample.cosh().log()  # -log(1 - tanh^2)
    correction = {"no_jacobian": 0, "sign": -correction}.get(mistake, correction)
    log_prob = gaussian.log_prob(sample) + correction
    log_prob = log_prob + log_std if mistake == "no_log_std" else log_prob
    return sample.tanh(), log_prob.mean(1) if mistake == "mean" else log_prob.sum(1)


def compute_energy_score(real, fakes, is_valid, mistake=None):
    real = real if mistake == "trains_real" else real.detach()
    pairs = (real, fakes[0]), (real, fakes[1]), (fakes[0], fakes[1])
    exponent = 1 if mistake == "squared" else 0.5
    first, second, spread = (((x - y) ** 2).sum(-1) ** exponent for x, y in pairs)
    distance = (first + second) / 2
    scale = distance.mean() if mistake == "no_mask" else distance[is_valid].mean()
    scale = {"unscaled": 1, "trains_scale": scale}.get(mistake, scale.detach())
    return (first + second - spread * (mistake != "no_spread")) / scale


def make_projection_case(returns, discount):
    probs = sample_normal(2, 5).softmax(1)
    return probs, torch.tensor(returns), torch.tensor(discount), torch.linspace(-4, 4, 5)


def make_gaussian_case(center):
    mean, log_std = center + sample_normal(3, 2) / 2, sample_normal(3, 2) / 4 - 0.5
    return mean.requires_grad_(), log_std.requires_grad_(), sample_normal(3, 2)


RATIO = torch.tensor([0.5, 0.9, 1.1, 1.6, 0.4, 0.95, 1.05, 1.9], requires_grad=True)
VALUES = sample_normal(8, requires_grad=True), sample_normal(8), sample_normal(8)
FEATURES = sample_normal(2, 2, 3, requires_grad=True), sample_normal(2, 2, 2, 3, requires_grad=True)
LOGITS = sample_normal(3, 41, requires_grad=True)

EXERCISES = {
    "compute_n_step_returns": Exercise(
        "actor_critic_cartpole",
        compute_n_step_returns,
        make_rollout_cases([*sample_normal(2, 4, 2)], 0.9),
        END_MISTAKES,
    ),
    "compute_gae": Exercise(
        "ppo_atari",
        compute_gae,
        make_rollout_cases([*sample_normal(3, 4, 2).numpy()], 0.9, 0.7),
        LAMBDA_MISTAKES | {"returns": "it returns the lambda-return; subtract the value"},
    ),
    "compute_policy_loss": Exercise(
        "ppo_atari",
        compute_policy_loss,
        {"with ratios on both sides of 1": (RATIO, torch.tensor([1.0] * 4 + [-2.0] * 4), 0.2)},
        {
            "sign": "it returns the objective; the loss is its negative",
            "sum": "it sums over the batch; take the mean",
            "always": "it always clips; take the minimum with the unclipped objective",
            "never": "it never clips the ratio",
            "maximum": "it takes the maximum of the two objectives; take the minimum",
            "minimum_ratio": "it takes the minimum before it multiplies by the advantage",
        },
    ),
    "compute_value_loss": Exercise(
        "ppo_atari",
        compute_value_loss,
        {"with clip None": (*VALUES, None), "with clip 0.3": (*VALUES, 0.3)},
        {
            "half": "it halves the squared error; this project leaves that to vf_coef",
            "minimum": "it takes the minimum of the two errors; take the maximum",
            "always": "it always clips; take the maximum with the unclipped error",
            "absolute": "it clips the value itself; clip its change from old_value",
            "batch": "it takes the maximum of two means; take it for each sample",
        },
    ),
    "compute_histogram_loss": Exercise(
        "ppo_atari",
        compute_histogram_loss,
        {"with 41 bins": (LOGITS, torch.tensor([-1.7, 0.33, 1.9]), torch.linspace(-2, 2, 41))},
        {
            "no_asinh": "it centres the labels on the target; the bins are in asinh(return)",
            "one_hot": "its labels are one-hot; they are a Gaussian with LABEL_STD",
            "no_softmax": "it treats the logits as log-probabilities; apply log_softmax",
            "bin_mean": "it averages over the bins; a cross-entropy sums over them",
        },
    ),
    "project_distribution": Exercise(
        "dqn_rainbow",
        project_distribution,
        {
            "with every moved atom between two atoms": make_projection_case([0.3, -0.7], [0.7] * 2),
            "with moved atoms exactly on atoms": make_projection_case([0.0, 2.0], [1.0, 0.0]),
            "with returns beyond the support": make_projection_case([3.3, -9.0], [0.7] * 2),
        },
        {
            "no_discount": "it does not multiply the support by the discount",
            "nearest": "it rounds to the nearest atom; split the mass between both neighbours",
            "exact": "it loses the mass that lands exactly on an atom, where floor equals ceil",
            "swapped": "it gives the larger share to the farther neighbour",
            "no_clamp": "it loses the mass beyond the support; clamp to the first and last atom",
        },
    ),
    "compute_td_target": Exercise(
        "ddpg_continuous",
        compute_td_target,
        {
            "with no noise": make_td_case(),
            "with termination": make_td_case(terminated=True),
            "with noise far above noise_clip": make_td_case(policy_noise=1e9),
            "with noise beyond the actions' bounds": make_td_case(policy_noise=1e9, noise_clip=3.0),
        },
        {
            "maximum": "it takes the maximum of the critics; take the minimum",
            "mean": "it averages the critics; take the minimum",
            "obs": "it values obs; the target values next_obs",
            "ignores_termination": END_MISTAKES["ignores_termination"],
            "no_noise": "it adds no policy_noise to the target's action",
            "no_noise_clip": "it does not clip the noise to noise_clip",
            "no_action_clip": "it does not clip the noisy action to [-1, 1]",
            "stored": "it values the stored action; use the target actor's",
        },
    ),
    "squash_gaussian": Exercise(
        "sac_continuous",
        squash_gaussian,
        {
            "with means near 0": make_gaussian_case(0),
            "with a saturated tanh, where log(1 - tanh(u)^2) is not accurate in float32; "
            "use 2 * (log(2) - u - softplus(-2 * u))": make_gaussian_case(11),
        },
        {
            "no_jacobian": "it omits the change of variables, -log(1 - tanh(u)^2)",
            "sign": "it adds log(1 - tanh(u)^2); subtract it",
            "no_log_std": "it returns the density of the noise; subtract log_std",
            "mean": "it averages over the action's dimensions; log-densities add",
            "detached": "no gradient flows through the sample; compute mean + std * noise",
        },
    ),
    "compute_energy_score": Exercise(
        "curious_gan",
        compute_energy_score,
        {"with one invalid step": (*FEATURES, torch.tensor([[True, True], [False, True]]))},
        {
            "squared": "it uses squared distances, which compare only the means",
            "no_spread": "it omits the distance between the two samples, so they would collapse",
            "unscaled": "it does not divide by the mean distance",
            "no_mask": "its mean distance includes steps where is_valid is false",
            "trains_real": "a gradient reaches `real`; detach it",
            "trains_scale": "a gradient flows through the mean distance; detach it",
        },
    ),
    "compute_lambda_returns": Exercise(
        "examples.pqn",
        compute_lambda_returns,
        make_rollout_cases([sample_normal(4, 2), sample_normal(4, 2, 3)], 0.9, 0.7),
        LAMBDA_MISTAKES
        | {
            "mean": "it averages the next Q-values; take their maximum",
            "swapped": "it exchanges the weights lambda and 1 - lambda",
        },
    ),
}
