"""Each grader accepts a solution that is written another way, and names the mistakes in others."""

import inspect
import math
import re

import numpy as np
import pytest
import torch
from exercises.grading import grade_function
from exercises.references import EXERCISES
from support.helpers import ROOT
from torch.distributions import Normal, TanhTransform

from ppo_atari import LABEL_STD


def compute_n_step_returns(reward, next_value, terminated, truncated, gamma):
    rows = []
    for start in range(len(reward)):
        total, discount = 0, 1
        for t in range(start, len(reward)):
            total = total + discount * reward[t]
            discount = discount * gamma * ~terminated[t]
            bootstraps = truncated[t] | (t == len(reward) - 1)
            total = total + discount * bootstraps * next_value[t]
            discount = discount * ~bootstraps
        rows.append(total)
    return torch.stack(rows)


def compute_gae(reward, value, next_value, terminated, truncated, gamma, gae_lambda):
    advantage, last = np.zeros(reward.shape), 0
    for t in range(len(reward) - 1, -1, -1):
        delta = reward[t] + np.where(terminated[t], 0, gamma * next_value[t]) - value[t]
        done = terminated[t] | truncated[t]
        advantage[t] = last = delta + np.where(done, 0, gamma * gae_lambda * last)
    return advantage


def compute_policy_loss(ratio, advantage, clip):
    bound = advantage + clip * advantage.abs()
    return torch.maximum(-ratio * advantage, -bound).mean()


def compute_value_loss(value, old_value, target, clip):
    limit = math.inf if clip is None else clip
    clipped = torch.clip(value - old_value, -limit, limit) + old_value
    return torch.maximum((value - target).abs(), (clipped - target).abs()).pow(2).mean()


def compute_histogram_loss(logits, target, bins):
    center = torch.log(target + torch.sqrt(target**2 + 1))
    labels = torch.exp(-((bins - center[:, None]) ** 2) / (2 * LABEL_STD**2))
    labels = labels / labels.sum(1, keepdim=True)
    return (logits.logsumexp(1) - (labels * logits).sum(1)).mean()


def project_distribution(probs, returns, discount, support):
    projected, atoms = torch.zeros_like(probs), support.tolist()
    for row, column in np.ndindex(probs.shape):
        moved = float(returns[row] + discount[row] * atoms[column])
        position = np.interp(moved, atoms, range(len(atoms)))
        low, high = math.floor(position), math.ceil(position)
        lower_share, upper_share = high - position, position - low
        projected[row, low] += probs[row, column] * (lower_share + (low == high))
        projected[row, high] += probs[row, column] * upper_share
    return projected


def compute_td_target(target, batch, args):
    action = target.get_action(batch.next_obs)
    noise = torch.normal(0, args.policy_noise, action.shape).clip(-args.noise_clip, args.noise_clip)
    first, second = target.get_q_values(batch.next_obs, (action + noise).clip(-1, 1)).T
    value = torch.minimum(first, second)
    return batch.reward + args.gamma * (1 - batch.terminated.float()) * value


def squash_gaussian(mean, log_std, noise):
    sample = torch.addcmul(mean, log_std.exp(), noise)
    jacobian = TanhTransform().log_abs_det_jacobian(sample, sample.tanh())
    return sample.tanh(), (Normal(mean, log_std.exp()).log_prob(sample) - jacobian).sum(-1)


def compute_energy_score(real, fakes, is_valid):
    total = sum(torch.linalg.vector_norm(fake - real.detach(), dim=-1) for fake in fakes)
    spread = torch.linalg.vector_norm(fakes.diff(dim=0)[0], dim=-1)
    return (total - spread) / (total[is_valid].mean() / 2).detach()


def compute_lambda_returns(reward, next_q_values, terminated, truncated, gamma, q_lambda):
    value = next_q_values.max(-1).values
    rows = [value[-1]]
    for t in reversed(range(len(reward))):
        mixture = torch.where(truncated[t], value[t], value[t].lerp(rows[0], q_lambda))
        rows.insert(0, reward[t] + gamma * mixture.masked_fill(terminated[t], 0))
    return torch.stack(rows[:-1])


# For each solution above: a text to replace, its replacement, and a part of the expected message.
MUTATIONS = {
    "compute_n_step_returns": [
        ("~terminated[t]", "~(terminated | truncated)[t]", "truncation as termination"),
        (" * ~terminated[t]", "", "bootstraps after termination"),
        ("truncated[t] | (t ==", "(t == t) & torch.tensor(t ==", "across a truncation"),
    ],
    "compute_gae": [
        ("where(terminated[t],", "where((terminated | truncated)[t],", "truncation as termination"),
        ("terminated[t] | truncated[t]", "terminated[t]", "across a truncation"),
        ("terminated[t] | truncated[t]", "truncated[t]", "across a termination"),
        ("gamma * gae_lambda", "gamma", "ignores lambda"),
        ("np.zeros(reward.shape)", "reward", "in place"),
        ("return advantage", "pass", "returns None"),
        ("return advantage", "return advantage.T", "shapes"),
        ("return advantage", "return 3 * advantage", "with no episode end"),
    ],
    "compute_policy_loss": [
        ("return ", "return -", "the loss is its negative"),
        ("-ratio * advantage, -bound", "*[-ratio.clamp(0.8, 1.2) * advantage] * 2", "always clips"),
        ("-ratio *", "-ratio.detach() *", "its gradient is not"),
    ],
    "compute_value_loss": [
        ("maximum", "minimum", "take the maximum"),
        ("return ", "return 0.5 * ", "halves"),
        ("value - old_value, -limit, limit) + old_value", "value, -limit, limit)", "its change"),
    ],
    "compute_histogram_loss": [
        ("center[:, None]", "target[:, None]", "asinh"),
        ("logits.logsumexp(1) ", "", "log_softmax"),
    ],
    "project_distribution": [
        (" + (low == high)", "", "exactly on an atom"),
        ("lower_share, upper_share =", "upper_share, lower_share =", "farther neighbour"),
    ],
    "compute_td_target": [
        ("minimum", "maximum", "take the minimum"),
        (" * (1 - batch.terminated.float())", "", "bootstraps after termination"),
        (".clip(-args.noise_clip, args.noise_clip)", "", "noise_clip"),
        (".clip(-1, 1)", "", "noisy action"),
    ],
    "squash_gaussian": [
        (" - jacobian", "", "change of variables"),
        (" - jacobian", " + jacobian", "subtract it"),
        (" - jacobian", " - torch.log(1 - sample.tanh() ** 2 + 1e-6)", "saturated tanh"),
    ],
    "compute_energy_score": [
        (" - spread", "", "collapse"),
        ("/ 2).detach()", "/ 2)", "through the mean distance"),
        ("[is_valid]", "", "is_valid"),
    ],
    "compute_lambda_returns": [
        ("fill(terminated[t]", "fill((terminated | truncated)[t]", "truncation as termination"),
        (".max(-1).values", ".mean(-1)", "take their maximum"),
        ("rows[0], q_lambda", "rows[0], 1 - q_lambda", "exchanges"),
    ],
}


@pytest.mark.parametrize("name", EXERCISES)
def test_grader_accepts_another_solution(name):
    assert grade_function(globals()[name], EXERCISES[name]) is None


@pytest.mark.parametrize("name", EXERCISES)
def test_grader_names_each_mistake(name):
    source = inspect.getsource(globals()[name])
    assert len(MUTATIONS[name]) >= 2
    for old, new, expected in MUTATIONS[name]:
        namespace = dict(globals())
        exec(source.replace(old, new), namespace)
        assert expected in str(grade_function(namespace[name], EXERCISES[name])), (old, new)


def test_teaching_page_lists_each_exercise():
    section = (ROOT / "docs/teaching.md").read_text("utf-8").split("## Graded exercises")[1]
    rows = re.findall(r"^\| `([\w/]+)\.py` \| `(\w+)` \|", section, re.M)
    assert {name: path.replace("/", ".") for path, name in rows} == {
        name: exercise.module_name for name, exercise in EXERCISES.items()
    }
