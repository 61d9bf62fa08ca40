"""Ordinary edits to a copy of a script have the effect that they would have in plain PyTorch."""

import ast
import dataclasses
import importlib.util
import json
import math
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import pytest
import torch
from support.helpers import (
    ROOT,
    TIMEOUT_SECONDS,
    get_toy_flags,
    have_equal_tensors,
    launch_script,
    parse_flags,
    read_checkpoint,
)
from support.toy_envs import Cue
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim import lr_scheduler

from common import DivergenceError, Muon


@dataclasses.dataclass
class Script:
    flags: str
    env_kwargs: dict
    loss_function: str = "compute_ppo_loss"  # its loss trains the agent's first layer
    loss_variable: str = "loss"
    optimizer_variable: str = "optimizer"  # the optimiser of that layer
    learning_rate_flag: str = "--learning-rate"
    coefficient: str = "ent_coef"  # a field of Args that each update reads


TOTAL_STEPS, EDIT_STEP = 96, 48  # each script has updated before EDIT_STEP
PIXELS, CONTROLS = {"pixels": True}, {"continuous": True}
PIXEL_FLAGS = "--screen-size 25 --frame-stack 1"
PPO_FLAGS = "--num-steps 4 --num-minibatches 2 --update-epochs 1"
REPLAY_FLAGS = "--learning-starts 16 --batch-size 8 --train-frequency 4 --buffer-size 256"
CONTROL_FLAGS = f"{REPLAY_FLAGS} --hidden-sizes 8 8 --policy-frequency 1"
ACTOR = dict(loss_function="compute_actor_loss", optimizer_variable="actor_optimizer")
SCRIPTS = {
    "actor_critic_cartpole": Script(
        "--num-steps 4 --ent-coef 0", {}, "update_agent", loss_variable="policy_loss"
    ),
    "ppo_control": Script(PPO_FLAGS, {}),
    "ppo_atari": Script(f"{PIXEL_FLAGS} {PPO_FLAGS}", PIXELS),
    "ppo_retro": Script(f"{PIXEL_FLAGS} {PPO_FLAGS}", PIXELS),
    "ppo_multimodal": Script(f"--screen-size 12 --hidden-size 16 {PPO_FLAGS}", PIXELS),
    "curious_gan": Script(f"{PIXEL_FLAGS} {PPO_FLAGS} --curiosity none", PIXELS),
    "a3c_shared": Script(
        f"{PIXEL_FLAGS} --num-steps 4 --synchronous --no-subtract-background",
        PIXELS,
        "compute_a3c_loss",
    ),
    "dqn_rainbow": Script(
        f"--preset vector --hidden-size 8 --n-step 1 {REPLAY_FLAGS}",
        {},
        "compute_rainbow_loss",
        coefficient="learning_rate",
    ),
    "ddpg_continuous": Script(
        CONTROL_FLAGS,
        CONTROLS,
        **ACTOR,
        learning_rate_flag="--actor-learning-rate",
        coefficient="gamma",
    ),
    "sac_continuous": Script(CONTROL_FLAGS, CONTROLS, **ACTOR, coefficient="target_entropy"),
}
PPO_NAMES = ["ppo_control", "ppo_atari", "ppo_retro", "ppo_multimodal", "curious_gan"]
MUON_NAMES = [name for name in SCRIPTS if "Muon(" in (ROOT / f"{name}.py").read_text()]


def parametrize_copies(names=SCRIPTS, with_graphs=False):
    compiled = [pytest.param("ppo_control --graphs", marks=pytest.mark.slow)] * with_graphs
    return pytest.mark.parametrize("script", [*names, *compiled], indirect=True)


class ScriptCopy:
    """A script's source, edited and then imported. The edits can refer to this object as `test`.

    The copy calls `on_agent(agent)` after it builds the agent, and `on_iteration(variables)` at the
    top of the training loop. `late_edit(variables)` runs once, in the iteration at EDIT_STEP.
    """

    def __init__(self, name, extra_flags, directory, monkeypatch):
        self.name, self.settings, self.extra_flags = name, SCRIPTS[name], extra_flags
        self.directory, self.monkeypatch = directory, monkeypatch
        self.run_directory = directory / "run"
        self.source, self.module = (ROOT / f"{name}.py").read_text(), None
        self.on_agent = self.on_iteration = self.late_edit = lambda _: None
        self.insert_after_line(r"agent(, \w+)? = Agent\(", "test.record_agent(agent)")
        self.insert_after_line(r"while run\.should_continue", "    test.record_iteration(locals())")

    def replace_text(self, old, new):
        if old not in self.source:
            pytest.fail(f"{self.name}.py does not contain {old!r}")
        self.source = self.source.replace(old, new)

    def insert_after_line(self, pattern, code):
        """`code` gets the indentation of the first line that starts with `pattern`."""
        match = re.search(rf"^( *){pattern}.*\n", self.source, re.M)
        assert match, f"no line of {self.name}.py starts with {pattern!r}"
        lines = "".join(f"{match[1]}{line}\n" for line in code.splitlines())
        self.source = self.source[: match.end()] + lines + self.source[match.end() :]

    def insert_after_assignment(self, function_name, variable, code):
        (function,) = (
            x for x in ast.parse(self.source).body if getattr(x, "name", "") == function_name
        )
        assignments = [
            node
            for node in ast.walk(function)
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == variable
        ]
        node, lines = min(assignments, key=lambda x: x.lineno), self.source.split("\n")
        new_lines = [" " * node.col_offset + line for line in code.splitlines()]
        self.source = "\n".join(lines[: node.end_lineno] + new_lines + lines[node.end_lineno :])

    def edit_loss(self, code):
        """In `code`, {loss} is the name of the loss."""
        function_name, variable = self.settings.loss_function, self.settings.loss_variable
        self.insert_after_assignment(function_name, variable, code.format(loss=variable))

    def add_globals(self, code):
        self.replace_text("\n@dataclass\nclass Args", f"\n{code}\n@dataclass\nclass Args")

    def add_fields(self, code):
        self.insert_after_line("algorithm = ", code)

    def replace_optimizer(self, make_optimizer, make_scheduler=None):
        """Also passes the scheduler to Run, and steps it after each step of the optimiser."""
        self.make_optimizer, self.make_scheduler = make_optimizer, make_scheduler
        name = self.settings.optimizer_variable
        code = f"group = {name}.param_groups[0]\n"
        code += f"{name} = test.make_optimizer(group['params'], group['lr'])\n"
        if make_scheduler:
            code += f"test.scheduler = test.make_scheduler({name})\n"
            code += f"{name}.register_step_post_hook(lambda *_: test.scheduler.step())"
            self.replace_text(") as run:", ", scheduler=test.scheduler) as run:")
            self.extra_flags += " --no-anneal-lr" * ("anneal_lr" in self.source)
        self.insert_after_assignment("train", name, code)

    def record_agent(self, agent):
        self.layer_name, self.layer = next(
            (name, x) for name, x in agent.named_modules() if isinstance(x, nn.Linear | nn.Conv2d)
        )
        self.has_gradients, self.learning_rates, self.edit_index = [], [], None
        self.layer.weight.register_post_accumulate_grad_hook(
            lambda weight: self.has_gradients.append(bool(weight.grad.any()))
        )
        self.on_agent(agent)

    def record_iteration(self, variables):
        self.variables = SimpleNamespace(**variables)
        self.optimizer = variables[self.settings.optimizer_variable]
        self.learning_rates.append(self.optimizer.param_groups[0]["lr"])
        if self.variables.run.step >= EDIT_STEP and self.edit_index is None:
            self.edit_index = len(self.has_gradients)  # the number of gradient steps so far
            self.late_edit(self.variables)
        self.on_iteration(self.variables)

    def import_module(self):
        if not self.module:
            path = self.directory / f"edited_{self.name}.py"
            path.write_text(self.source)
            spec = importlib.util.spec_from_file_location(path.stem, path)
            self.module = importlib.util.module_from_spec(spec)
            self.module.test = self
            self.monkeypatch.setitem(sys.modules, path.stem, self.module)
            spec.loader.exec_module(self.module)
        return self.module

    def make_env(self, **kwargs):
        return Cue(**self.settings.env_kwargs | kwargs)

    def parse_args(self, flags=""):
        common = f"--num-envs 4 --total-timesteps {TOTAL_STEPS} --eval-episodes 0"
        flags = f"{common} {self.settings.flags} {self.extra_flags} {flags}"
        return parse_flags(self.import_module(), f"--run-dir {self.run_directory} {flags}")

    def train(self, flags=""):
        args = self.parse_args(flags)
        result = self.module.train(args, self.make_env)
        assert 0 < self.edit_index <= len(self.has_gradients) or not self.layer.weight.requires_grad
        return result

    def resume(self, flags=""):
        flags = f"--resume {self.run_directory} --total-timesteps {2 * TOTAL_STEPS} {flags}"
        return self.module.train(parse_flags(self.module, flags), self.make_env)

    def get_expected_gradients(self, before, after):
        """The value of `has_gradients` if it changes at the late edit."""
        late_count = len(self.has_gradients) - self.edit_index
        assert late_count > 1
        return [before] * self.edit_index + [after] * late_count


@pytest.fixture
def script(request, tmp_path, monkeypatch):
    name, _, extra_flags = request.param.partition(" ")
    return ScriptCopy(name, extra_flags, tmp_path, monkeypatch)


def clone_weights(module):
    return {name: weight.detach().clone() for name, weight in module.named_parameters()}


def test_every_script_is_edited():
    assert SCRIPTS.keys() == {path.stem for path in ROOT.glob("*.py")}


@parametrize_copies(with_graphs=True)
def test_layer_frozen_during_the_run_stops_training(script):
    weights = {}

    def freeze_layer(variables):
        script.layer.requires_grad_(False)
        weights.update(clone_weights(variables.agent))

    script.late_edit = freeze_layer
    final_weights = clone_weights(script.train().agent)
    changed = {name for name in weights if not torch.equal(weights[name], final_weights[name])}
    assert changed and not any(name.startswith(f"{script.layer_name}.") for name in changed)


@parametrize_copies(with_graphs=True)
def test_counter_in_the_loss_counts_each_call_and_selects_a_branch(script):
    script.add_globals("counts = {'calls': 0}")
    script.edit_loss("counts['calls'] += 1\nif counts['calls'] > 3:\n    {loss} = 0 * {loss}")
    script.train()
    call_count = script.module.counts["calls"]
    assert call_count > 4 and script.has_gradients == [i < 3 for i in range(call_count)]


@parametrize_copies(with_graphs=True)
def test_random_branch_in_the_loss_is_sampled_at_each_call(script):
    script.add_globals("import random\nsamples = []")
    script.edit_loss(
        "samples.append(random.random())\nif samples[-1] < 0.5:\n    {loss} = 0 * {loss}"
    )
    script.train()
    samples = script.module.samples
    assert script.has_gradients == [sample >= 0.5 for sample in samples]
    assert len(set(map(float, samples))) == len(samples) and len(set(script.has_gradients)) == 2


@parametrize_copies()
def test_coefficient_assigned_during_the_run_reaches_the_next_update(script):
    name = script.settings.coefficient
    script.late_edit = lambda variables: setattr(variables.args, name, math.nan)
    with pytest.raises(DivergenceError):
        script.train()
    assert script.edit_index and len(script.has_gradients) <= script.edit_index + 2


@parametrize_copies([*PPO_NAMES, "a3c_shared"], with_graphs=True)
def test_loss_uses_the_current_value_of_an_annealed_coefficient(script):
    module, name, used, expected = script.import_module(), script.settings.loss_function, [], []
    compute_loss = getattr(module, name)

    def record_coefficient(*inputs):
        (loss, terms), args = compute_loss(*inputs), inputs[-1]
        bonus = terms["policy_loss"] + args.vf_coef * terms["value_loss"] - loss
        used.append((bonus / terms["entropy"]).item())
        expected.append(args.ent_coef)
        return loss, terms

    setattr(module, name, record_coefficient)
    script.on_iteration = lambda x: setattr(x.args, "ent_coef", x.run.anneal_value(0.5))
    script.train()
    assert len(set(expected)) > 3 and used == pytest.approx(expected, abs=1e-3)


@parametrize_copies(with_graphs=True)
def test_weights_train_after_a_reset(script):
    weights = {}

    def shrink_and_perturb(variables):
        for weight in script.layer.parameters():
            weight.data = 0.5 * weight.data + 0.01 * torch.randn_like(weight)
        script.optimizer.state.clear()
        weights.update(clone_weights(script.layer))

    script.late_edit = shrink_and_perturb
    script.train()
    assert not any(torch.equal(weights[k], x) for k, x in script.layer.named_parameters())
    late_count = len(script.has_gradients) - script.edit_index
    assert script.optimizer.state[script.layer.bias]["step"] == late_count


@parametrize_copies(with_graphs=True)
def test_dropout_obeys_the_training_mode(script):
    def add_dropout(agent):  # with p = 1, the layer has no gradient in training mode
        agent.set_submodule(script.layer_name, nn.Sequential(script.layer, nn.Dropout(1.0)))

    script.on_agent, script.late_edit = add_dropout, lambda variables: variables.agent.train(False)
    script.train()
    assert script.has_gradients == script.get_expected_gradients(before=False, after=True)


@parametrize_copies(with_graphs=True)
def test_list_in_the_loss_gets_an_entry_for_each_call(script):
    script.add_globals("history = []")
    script.edit_loss("history.append({loss}.detach().mean())")
    script.train()
    assert len({x.item() for x in script.module.history}) == len(script.has_gradients)


@parametrize_copies(with_graphs=True)
def test_forward_hook_registered_during_the_run_sees_each_call(script):
    grad_modes = []
    script.late_edit = lambda _: script.layer.register_forward_hook(
        lambda *_: grad_modes.append(torch.is_grad_enabled())
    )
    script.train()
    assert grad_modes.count(True) == len(script.has_gradients) - script.edit_index
    assert grad_modes.count(False) >= (TOTAL_STEPS - EDIT_STEP) // 4 - 1  # one per step of the envs


@parametrize_copies(with_graphs=True)
def test_layer_replaced_during_the_run_trains_with_a_new_optimizer(script):
    script.add_globals("import copy")
    script.insert_after_line(
        r"test\.record_iteration",
        "if test.edit_index and not hasattr(test, 'new_layer'):\n"
        "    test.new_layer = copy.deepcopy(test.layer)\n"
        "    agent.set_submodule(test.layer_name, test.new_layer)\n"
        f"    {script.settings.optimizer_variable} = torch.optim.Adam(agent.parameters())",
    )
    script.train()
    assert len(script.has_gradients) == script.edit_index  # the old layer is no longer used
    assert not torch.equal(script.new_layer.weight, script.layer.weight)


@parametrize_copies()
def test_attribute_set_in_the_loop_reaches_both_acting_and_the_loss(script):
    calls = []

    class Temperature(nn.Module):
        value = None

        def forward(self, features):
            calls.append((torch.is_grad_enabled(), self.value == script.variables.run_step))
            return features

    def set_temperature(variables):
        variables.run_step = temperature.value = variables.run.step

    temperature = Temperature()
    script.on_agent = lambda agent: agent.set_submodule(
        script.layer_name, nn.Sequential(script.layer, temperature)
    )
    script.on_iteration = set_temperature
    script.train()
    has_target_copy = script.name in ("dqn_rainbow", "ddpg_continuous")
    assert {(True, True), (False, True)} <= set(calls) and (True, False) not in calls
    assert has_target_copy or (False, False) not in calls


@parametrize_copies()
@pytest.mark.slow
def test_new_fields_keep_their_values_and_types_after_resuming(script):
    script.add_globals(
        "import enum\nfrom dataclasses import field\nfrom pathlib import Path\n"
        "Mode = enum.Enum('Mode', 'low high')\n"
        "@dataclass\nclass Extra:\n    coef: float = 1.0\n    count: int = 2\n"
    )
    script.add_fields(
        "extra: Extra = field(default_factory=Extra)\ndata_path: Path = Path('default')\n"
        "mode: Mode = Mode.low\nwidths: list[int] = field(default_factory=list)"
    )

    def get_values():
        args = script.variables.args
        return args.extra, args.data_path, args.mode, args.widths

    script.train("--extra.coef 5 --data-path data/x --mode high --widths 3 4")
    module = script.module
    assert get_values() == (module.Extra(5, 2), Path("data/x"), module.Mode.high, [3, 4])
    assert json.loads((script.run_directory / "args.json").read_text())["extra"]["coef"] == 5
    script.resume("--extra.count 7")
    assert get_values() == (module.Extra(5, 7), Path("data/x"), module.Mode.high, [3, 4])


@parametrize_copies()
@pytest.mark.parametrize("name", ["SGD", "RMSprop"])
def test_stock_optimizer_can_replace_the_default(script, name):
    script.replace_optimizer(getattr(torch.optim, name))
    weights = {}
    script.late_edit = lambda _: weights.update(clone_weights(script.layer))
    script.train()
    assert type(script.optimizer) is getattr(torch.optim, name)
    assert not torch.equal(weights["weight"], script.layer.weight)


@parametrize_copies()
@pytest.mark.parametrize("typed_rate", [None, 0.05, 0.01], ids=["saved", "new", "same"])
@pytest.mark.slow
def test_resume_restores_optimizer_and_scheduler_unless_a_rate_is_typed(script, typed_rate):
    flag = script.settings.learning_rate_flag
    script.replace_optimizer(torch.optim.AdamW, lambda x: lr_scheduler.ExponentialLR(x, 0.9))
    script.train(f"{flag} 0.01")
    step_count = len(script.has_gradients)
    script.resume(f"{flag} {typed_rate}" if typed_rate else "")
    first_rate, late_count = typed_rate or 0.01 * 0.9**step_count, len(script.has_gradients)
    assert script.learning_rates[0] == pytest.approx(first_rate)
    assert script.optimizer.param_groups[0]["lr"] == pytest.approx(first_rate * 0.9**late_count)
    assert script.optimizer.state[script.layer.weight]["step"] == step_count + late_count
    assert script.scheduler.last_epoch == step_count + late_count


SCHEDULERS = {
    "lambda": lambda x: lr_scheduler.LambdaLR(x, lambda step: 1 / (1 + step)),
    "warmup": lambda x: lr_scheduler.LinearLR(x, 0.1, total_iters=20),
    "milestones": lambda x: lr_scheduler.MultiStepLR(x, [5, 15]),
    "cosine": lambda x: lr_scheduler.CosineAnnealingLR(x, 30),
    "one_cycle": lambda x: lr_scheduler.OneCycleLR(x, 0.01, total_steps=30),
    "sequence": lambda x: lr_scheduler.SequentialLR(
        x, [SCHEDULERS["warmup"](x), SCHEDULERS["cosine"](x)], [16]
    ),
}


@parametrize_copies(["ppo_control"])
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.slow
def test_resumed_schedule_equals_an_uninterrupted_one(script, name):
    script.replace_optimizer(torch.optim.AdamW, SCHEDULERS[name])
    script.train(f"--total-timesteps {2 * TOTAL_STEPS} --run-dir {script.directory}/whole")
    expected = script.learning_rates
    script.train()
    first_rates = script.learning_rates
    script.resume()
    assert first_rates + script.learning_rates == pytest.approx(expected)


@parametrize_copies(["ppo_control"])
@pytest.mark.slow
def test_typed_rate_is_the_new_base_of_a_closed_form_schedule(script):
    script.replace_optimizer(torch.optim.AdamW, SCHEDULERS["lambda"])
    script.train()
    script.resume("--learning-rate 0.05")
    assert script.scheduler.get_last_lr() == [0.05 / (1 + script.scheduler.last_epoch)]


@parametrize_copies()
@pytest.mark.slow
def test_annealed_field_is_saved_with_its_initial_value(script):
    gammas = []

    def anneal_gamma(variables):
        gammas.append(variables.args.gamma)
        variables.args.gamma *= 0.99

    script.on_iteration = anneal_gamma
    script.train("--gamma 0.9")
    assert json.loads((script.run_directory / "args.json").read_text())["gamma"] == 0.9
    assert read_checkpoint(script.run_directory)["args"]["gamma"] == 0.9
    gammas.clear()
    script.resume()
    assert gammas[0] == 0.9


@parametrize_copies()
@pytest.mark.parametrize(
    "anchor", [r"with prepare_run\(", r".*\) as run:"], ids=["before_agent", "before_reset"]
)
@pytest.mark.slow
def test_reward_wrapper_around_the_envs_changes_what_is_learned(script, anchor):
    script.add_globals("from gymnasium.wrappers.vector import TransformReward")
    code = "    envs = TransformReward(envs, lambda reward: test.sign * reward)"
    script.insert_after_line(anchor, code)
    weights = []
    for script.sign in (1, -1):
        result = script.train(f"--run-dir {script.directory}/run{script.sign}")
        weights.append(clone_weights(result.agent))
    assert isinstance(script.variables.envs, gym.vector.VectorWrapper)
    assert not have_equal_tensors(*weights)


@parametrize_copies()
@pytest.mark.slow
def test_replace_with_a_default_value_overrides_the_saved_one(script):
    script.train("--gamma 0.5 --seed 7")
    args_class = script.module.Args
    args = args_class(resume=str(script.run_directory), total_timesteps=2 * TOTAL_STEPS)
    args = dataclasses.replace(args, gamma=args_class.gamma, device="cpu", num_threads=1)
    script.module.train(args, script.make_env)
    assert (script.variables.args.gamma, script.variables.args.seed) == (args_class.gamma, 7)


@parametrize_copies(MUON_NAMES)
def test_encoder_can_be_frozen_under_muon(script):
    def freeze_encoder(agent):
        script.encoder = getattr(agent, "encoder", None) or agent.actor
        script.weights = clone_weights(script.encoder.requires_grad_(False))

    script.on_agent = freeze_encoder
    script.train()
    assert isinstance(script.optimizer, Muon)
    assert have_equal_tensors(script.weights, clone_weights(script.encoder))


@parametrize_copies()
def test_optimizer_hook_runs_once_per_step(script):
    torch.optim.Adam([nn.Parameter(torch.zeros(1))])  # torch now wraps Adam.step, Muon's base
    calls = []
    script.late_edit = lambda _: script.optimizer.register_step_post_hook(
        lambda *_: calls.append(None)
    )
    script.train()
    assert len(calls) == len(script.has_gradients) - script.edit_index


@parametrize_copies()
def test_python_float_can_be_logged_as_a_loss(script):
    script.replace_text("run.log_losses(losses", "run.log_losses(losses | {'extra': 0.25}")
    script.train()
    events = EventAccumulator(str(script.run_directory)).Reload()
    assert events.Scalars("losses/extra")[0].value == 0.25


@parametrize_copies()
def test_derived_values_assigned_to_args_reach_the_loop(script):
    script.add_fields("rollout_size: int = 0")
    args = script.parse_args()
    args.rollout_size = 10 * args.num_envs
    args = dataclasses.replace(args, seed=2)
    args.iteration_count = 7  # not a field
    script.module.train(args, script.make_env)
    assert (script.variables.args.rollout_size, script.variables.args.iteration_count) == (40, 7)


@parametrize_copies()
@pytest.mark.slow
def test_run_on_the_scripts_own_factory_resumes_and_evaluates(script):
    script.replace_text("prepare_run(args, env_factory)", "prepare_run(args, test.make_env)")
    module, directory = script.import_module(), script.run_directory
    module.train(script.parse_args())
    module.train(parse_flags(module, f"--resume {directory} --total-timesteps {2 * TOTAL_STEPS}"))
    result = module.train(parse_flags(module, f"--evaluate {directory} --eval-episodes 1"))
    assert result.evaluation["step"] == 2 * TOTAL_STEPS and result.evaluation["lengths"] == [2]


@pytest.mark.slow
def test_edits_reach_the_worker_processes_of_a3c(tmp_path, monkeypatch):
    """It freezes the encoder, substitutes AdamW, wraps the envs and logs a Python float."""
    script = ScriptCopy("a3c_shared", "", tmp_path, monkeypatch)
    script.source = (ROOT / "a3c_shared.py").read_text()
    script.add_globals("from gymnasium.wrappers.vector import TransformReward")
    script.insert_after_line(r"agent = Agent\(", "agent.encoder.requires_grad_(False)")
    code = "optimizer = torch.optim.AdamW(agent.parameters())"
    script.insert_after_assignment("train", "optimizer", code)
    code = "envs = TransformReward(envs, lambda reward: reward + 100)"
    script.insert_after_assignment("run_worker", "local", code)
    code = "losses['advantage'] = float(rollout.advantage.mean())"
    script.insert_after_assignment("run_worker", "losses", code)
    (tmp_path / "edited.py").write_text(script.source)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    flags = f"{get_toy_flags('Cue', **PIXELS)} {PIXEL_FLAGS} --num-workers 1 --num-envs 2"
    flags += " --total-timesteps 256 --eval-episodes 0 --keep-checkpoints --run-dir run"
    process = launch_script("edited.py", flags, cwd=tmp_path)
    output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0, output
    first, last = (
        read_checkpoint(tmp_path / "run", f"checkpoint{step}.pt")["agent"]
        for step in ("_000000000", "")
    )
    assert torch.equal(first["encoder.0.weight"], last["encoder.0.weight"])
    assert not torch.equal(first["core.weight"], last["core.weight"])
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    assert events.Scalars("losses/advantage")[0].value > 50
