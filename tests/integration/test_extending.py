"""The worked edits of docs/extending.md have their effects, and its tables match the code."""

import ast
import importlib.util
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support.helpers import (
    ROOT,
    TIMEOUT_SECONDS,
    build_agent,
    get_toy_flags,
    have_equal_tensors,
    launch_script,
    read_checkpoint,
    run_script,
    train_and_score,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import common
from examples import pqn

PAGE = (ROOT / "docs/extending.md").read_text("utf-8")
SECTIONS = dict(re.findall(r"^#+ (.*)\n((?:(?!#+ ).*\n)*)", PAGE, re.M))
DIFFS = {
    title: diff
    for title, text in SECTIONS.items()
    for diff in re.findall(r"```diff\n(.*?)```", text, re.S)
}
PPO_FLAGS = "--num-envs 4 --num-steps 4 --num-minibatches 2 --update-epochs 1 --eval-episodes 0"
PIXEL_FLAGS = f"{get_toy_flags('Cue', pixels=True)} --screen-size 25 --frame-stack 2"
REPLAY_FLAGS = "--num-envs 4 --learning-starts 32 --batch-size 8 --train-frequency 4 "
REPLAY_FLAGS += "--buffer-size 256 --eval-episodes 0"


def apply_diff(diff):
    """Returns the edited source. Each hunk is located by its content, which must be unique."""
    header, *hunks = diff.split("@@\n")
    source = (ROOT / header.removeprefix("--- ").strip()).read_text()
    for hunk in hunks:
        old, new = (
            "\n" + "".join(line[1:] for line in hunk.splitlines(True) if line[0] != excluded)
            for excluded in "+-"
        )
        if source.count(old) != 1:
            pytest.fail(f"{header.strip()} has {source.count(old)} matches of:{old}")
        source = source.replace(old, new)
    return source


@pytest.fixture
def import_edited(tmp_path, monkeypatch):
    def import_script(title):
        path = tmp_path / "edited_script.py"
        path.write_text(apply_diff(DIFFS[title]))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, module)
        spec.loader.exec_module(module)
        return module

    return import_script


def record_calls(module, name, select):
    """Returns a list that gets select(*inputs) before each call of the module's function."""
    function, records = getattr(module, name), []

    def call_function(*inputs):
        records.append(select(*inputs))
        return function(*inputs)

    setattr(module, name, call_function)
    return records


def read_events(run_directory):
    return EventAccumulator(str(run_directory), {"histograms": 0, "images": 0}).Reload()


def get_table_names(text):
    """The names in the first column of each table, without their parameters."""
    cells = re.findall(r"^\| (`.*?`) \|", text, re.M)
    return [name for cell in cells for name in re.findall(r"`([\w.]+)[^`]*`", cell)]


def test_table_exports_and_type_checking_imports_agree():
    assert sorted(get_table_names(SECTIONS["Names in `common`"])) == sorted(common.__all__)
    imported = {
        node.module: sorted(alias.name for alias in node.names)
        for node in ast.walk(ast.parse(Path(common.__file__).read_text()))
        if isinstance(node, ast.ImportFrom) and node.level
    }
    assert imported == {k: sorted(names.split()) for k, names in common.NAMES_BY_MODULE.items()}
    assert all(hasattr(common, name) for name in common.__all__)


def test_documented_members_exist(tmp_path):
    args, envs, agent = build_agent(pqn, f"--run-dir {tmp_path}/run")
    with common.Run(args, envs, agent) as run:
        envs.reset(seed=run.seed)
        info = envs.step(np.zeros(1, int))[-1]
    names = {*dir(args), *(f"Scope.{scope.name}" for scope in common.Scope)}
    assert {*get_table_names(SECTIONS["`Args`"])} <= names
    assert {*get_table_names(SECTIONS["`envs`"])} <= {*dir(envs), *info}
    assert {*get_table_names(SECTIONS["`Run`"])} <= {*dir(run)}


def test_each_diff_applies_and_has_under_30_lines():
    assert len(DIFFS) == 7
    for diff in DIFFS.values():
        assert diff.count("\n") < 30
        ast.parse(apply_diff(diff))


@pytest.mark.slow
def test_schedule_continues_after_resuming(import_edited, tmp_path):
    script = import_edited("Schedule a hyper-parameter")
    values = record_calls(script, "update_agent", lambda *x: (x[-1].ent_coef, x[-1].gae_lambda))
    run_script(script, f"{PPO_FLAGS} --ent-coef 0.1 --total-timesteps 32 --run-dir {tmp_path}/run")
    run_script(script, f"--resume {tmp_path}/run --total-timesteps 64")
    ent_coefs, lambdas = zip(*values, strict=True)
    assert ent_coefs == pytest.approx([0.1, 0.05, 0.05, 0.025])
    assert lambdas == pytest.approx([0.8 + 0.18 * step / 100_000 for step in (0, 16, 32, 48)])


@pytest.mark.slow
def test_scalar_histogram_and_image_reach_tensorboard(import_edited, tmp_path):
    script = import_edited("Log a scalar, a histogram and an image")
    flags = f"{PIXEL_FLAGS} {PPO_FLAGS} --total-timesteps 48 --run-dir {tmp_path}/run"
    result = run_script(script, flags)
    events = read_events(result.run_directory)
    norm = result.agent.actor.weight.norm().item()
    assert events.Scalars("debug/actor_norm")[-1].value == pytest.approx(norm)
    assert events.Histograms("debug/advantage")[-1].histogram_value.num == 16
    image = events.Images("debug/frame")[-1]
    assert (image.step, image.width, image.height) == (48, 25, 25)


@pytest.mark.slow
def test_auxiliary_loss_trains_and_survives_resuming(import_edited, tmp_path):
    script, directory = (
        import_edited("Add an auxiliary loss with its own optimiser"),
        tmp_path / "run",
    )
    run_script(script, f"{PIXEL_FLAGS} {PPO_FLAGS} --total-timesteps 96 --run-dir {directory}")
    before = read_checkpoint(directory)["parts"]
    run_script(script, f"--resume {directory} --total-timesteps 112 --seed 2")
    after = read_checkpoint(directory)["parts"]
    step_counts = [x["decoder_optimizer"]["state"][0]["step"] for x in (before, after)]
    assert step_counts[0] > 1 and step_counts[1] == step_counts[0] + 1
    change = (after["decoder"]["weight"] - before["decoder"]["weight"]).abs().max()
    assert 0 < change < 1e-3  # one step of Adam, and no new initialisation
    assert read_events(directory).Scalars("losses/reconstruction")


@pytest.mark.slow
def test_augmentation_shifts_the_frames_that_the_loss_sees(import_edited, tmp_path):
    script = import_edited("Augment the images")
    sampled = record_calls(script, "update_agent", lambda *inputs: inputs[3])
    augmented = record_calls(script, "compute_rainbow_loss", lambda *inputs: inputs[2])
    flags = f"{get_toy_flags('Hall')} --screen-size 25 {REPLAY_FLAGS} --total-timesteps 48"
    run_script(script, f"{flags} --run-dir {tmp_path}/run")
    for name in ("obs", "next_obs"):
        originals, results = (np.asarray(getattr(x[0], name)) for x in (sampled, augmented))
        offsets = set()
        for original, result in zip(originals, results, strict=True):
            padded = np.pad(original, [(2, 2), (2, 2), (0, 0)], "edge")
            crops = {(y, x): padded[y : y + 25, x : x + 25] for y, x in np.ndindex(5, 5)}
            offsets.add(next(key for key, crop in crops.items() if (crop == result).all()))
        assert len(offsets) > 2


@pytest.mark.slow
def test_reset_reinitializes_the_networks_and_they_train_again(import_edited, tmp_path):
    script = import_edited("Reset the networks periodically")

    def get_state(agent, target, optimizer, *_):
        biases = [x.head.bias.any().item() for x in (agent.actor, agent.critics[0], target[0])]
        return any(biases), all(biases), bool(optimizer.state)

    states = record_calls(script, "update_critics", get_state)
    flags = f"{REPLAY_FLAGS} --hidden-sizes 8 8 --policy-frequency 1 --reset-every 48"
    result = run_script(script, f"{flags} --total-timesteps 96 --run-dir {tmp_path}/run")
    initial, trained = (False,) * 3, (True,) * 3  # the heads' biases start at 0
    assert states == [initial] + [trained] * 4 + [initial] + [trained] * 11
    assert result.agent.actor.head.bias.any()  # there is no reset at the last step


@pytest.mark.slow
def test_curriculum_continues_after_resuming(import_edited, tmp_path):
    script = import_edited("Set a curriculum")
    gravities = record_calls(script, "collect_rollout", lambda _, envs, *x: envs.call("gravity"))
    flags = f"--env-id CartPole-v1 {PPO_FLAGS} --total-timesteps 32 --run-dir {tmp_path}/run"
    run_script(script, flags)
    run_script(script, f"--resume {tmp_path}/run --total-timesteps 64")
    expected = [[1 + 8.8 * step / 100_000] * 4 for step in (0, 16, 32, 48)]
    np.testing.assert_allclose(gravities, expected)


@pytest.mark.slow
def test_best_agent_by_validation_score_survives_resuming(import_edited, tmp_path):
    script = import_edited("Keep the best agent on a validation environment")
    directory, bonuses, weights = tmp_path / "run", iter([0, 2, 1, 1, 3]), []

    def evaluate_with_bonus(agent, args):
        weights.append({name: x.clone() for name, x in agent.state_dict().items()})
        return {"mean": common.evaluate_policy(agent, args)["mean"] + next(bonuses)}

    script.evaluate_policy = evaluate_with_bonus
    flags = f"{get_toy_flags('Counter', length=3)} {PPO_FLAGS} --eval-episodes 1 --eval-every 16"
    flags += """ --validation-kwargs '{"length": 7}'"""
    run_script(script, f"{flags} --total-timesteps 48 --run-dir {directory}")
    run_script(script, f"--resume {directory} --total-timesteps 64")
    scores = [event.value for event in read_events(directory).Scalars("eval/validation_return")]
    assert scores == [7, 9, 8, 8]
    best = run_script(script, f"--evaluate {directory}/best_validation.pt")
    assert best.evaluation["step"] == 32 and have_equal_tensors(best.agent.state_dict(), weights[1])
    run_script(script, f"--resume {directory} --total-timesteps 80")
    assert read_checkpoint(directory, "best_validation.pt")["step"] == 80


def test_pqn_uses_only_documented_names():
    source = Path(pqn.__file__).read_text()
    assert "from common." not in source
    for name in re.findall(r"""\b(?:run\.|envs\.|info\[")(\w+)""", source):
        assert name in get_table_names(PAGE)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "expected"), [("Cue", 1.0), ("Quit", 0.5)])
def test_pqn_solves_the_toy_tasks(name, expected, tmp_path):
    flags = f"{get_toy_flags(name)} --num-envs 8 --num-steps 8 --gamma 0.9 --total-timesteps 2048"
    assert train_and_score(pqn, flags, tmp_path / "run") == expected


@pytest.mark.slow
def test_pqn_resumes_evaluates_and_exports(tmp_path):
    pytest.importorskip("onnxscript")
    directory, model_path = tmp_path / "run", tmp_path / "pqn.onnx"
    run_script(pqn, f"--num-envs 4 --total-timesteps 128 --eval-episodes 0 --run-dir {directory}")
    resumed = run_script(pqn, f"--resume {directory} --total-timesteps 256 --eval-episodes 2")
    evaluated = run_script(pqn, f"--evaluate {directory} --eval-episodes 2")
    assert evaluated.evaluation == resumed.evaluation and resumed.evaluation["step"] == 256
    flags = f"{directory} --script examples/pqn.py --out {model_path}"
    process = launch_script("tools/export.py", flags)
    output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0 and model_path.exists(), output
