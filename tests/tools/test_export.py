import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.helpers import ROOT, TIMEOUT_SECONDS, get_toy_flags, read_checkpoint, run_script
from support.saved_policies import (
    CASES,
    PPO,
    collect_actions,
    get_case_run,
    load_case_policy,
    train_briefly,
)

import ddpg_continuous
import ppo_atari
import ppo_control
from common.envs.spaces import FrameEncoder
from common.errors import UsageError
from common.layers import Normalizer
from common.policy import load_policy
from tools import export

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


def make_onnx_predict(path, policy):
    """Returns a function like policy.predict, which uses the policy only for its spaces."""
    session = onnxruntime.InferenceSession(path)
    input_names = [tensor.name for tensor in session.get_inputs()]
    zeros = {
        name: np.zeros(box.shape, box.dtype)
        for name, box in export.get_state_spaces(policy).items()
    }

    def predict(obs, state, mask):
        if "action_mask" in input_names and mask is None:
            mask, obs = obs["action_mask"].astype(bool), obs["screen"]
        inputs = export.flatten_named(policy.observation_space, obs, "obs")
        inputs |= {"action_mask": mask} | (state or zeros)
        outputs = session.run(None, {name: np.array([inputs[name]]) for name in input_names})
        outputs = {t.name: x[0] for t, x in zip(session.get_outputs(), outputs, strict=True)}
        state = {name: outputs.pop(f"next_{name}") for name in zeros}
        if "action" in outputs:
            return outputs["action"], state
        return {name.removeprefix("action."): value for name, value in outputs.items()}, state

    return predict


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name != "ppo_vector"])
def test_the_file_takes_the_actions_of_predict(name, tmp_path, tmp_path_factory):
    path, policy = tmp_path / "policy.onnx", load_case_policy(name, tmp_path_factory)
    export.main(export.Options(get_case_run(name, tmp_path_factory), path))
    assert list(tmp_path.iterdir()) == [path] and str(ROOT).encode() not in path.read_bytes()
    actual = collect_actions(make_onnx_predict(path, policy), CASES[name].make_env(), seed=0)
    expected = collect_actions(policy.predict, CASES[name].make_env(), seed=0)
    np.testing.assert_allclose(
        actual, expected, atol=1e-2 if "frames" in str(policy.state_space) else 1e-4
    )


@pytest.mark.slow
def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_directory = train_briefly(ppo_control, f"{PPO} --memory", Path("runs/acrobot"))
    export.main(export.Options(run_directory, Path("policy.onnx")))
    policy_code, onnx_code = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S
    )
    exec(policy_code, {})
    onnx_code += "import sys; print(action.shape, [*state], 'torch' in sys.modules)"
    output = subprocess.check_output(
        [sys.executable, "-c", onnx_code], text=True, timeout=TIMEOUT_SECONDS
    )
    assert output == "(1,) ['memory'] False\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "flags", "expected"),
    [(ppo_control, PPO, "--greedy"), (ddpg_continuous, CASES["ddpg"].flags, "--precision float32")],
)
def test_the_printed_command_scores_the_greedy_policy(script, flags, expected, tmp_path, capsys):
    flags = f"{get_toy_flags('Cue', continuous=True)} {flags}"
    run_directory = train_briefly(script, flags, tmp_path / "run")
    export.main(export.Options(run_directory, tmp_path / "a.onnx"))
    command = capsys.readouterr().out.partition("score that policy with: ")[2].strip()
    assert command.endswith(f"{script.__name__}.py --evaluate {run_directory} {expected}")
    assert run_script(script, shlex.join(shlex.split(command)[2:])).evaluation["greedy"]


def test_a_feature_that_never_varied_is_zero_in_the_file():
    normalizer = Normalizer(2)
    normalizer.update_statistics(torch.tensor([[1.0, 5], [3, 5]]))
    assert export.FrozenNormalizer(normalizer)(torch.tensor([[3.0, 5.001]])).tolist() == [[1, 0]]


@pytest.mark.slow
def test_a_script_with_a_renamed_common_is_exported(tmp_path, tmp_path_factory, monkeypatch):
    shutil.copytree(ROOT / "common", tmp_path / "export_core")
    script = tmp_path / "exported_ppo.py"
    source = (ROOT / "ppo_control.py").read_text("utf-8")
    script.write_text(source.replace("from common", "from export_core"), "utf-8")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    run_directory = get_case_run("ppo_vector", tmp_path_factory)  # one feature is constant
    export.main(export.Options(run_directory, tmp_path / "a.onnx", script=script))
    assert (tmp_path / "a.onnx").exists()


@pytest.mark.slow
def test_a_file_that_differs_from_predict_is_not_written(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(export.FrozenNormalizer, "forward", lambda self, x: x.float())
    with pytest.raises(UsageError, match="output action differs from predict"):
        export.main(
            export.Options(get_case_run("ppo_vector", tmp_path_factory), tmp_path / "a.onnx")
        )
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("shape", [(210, 160), (84, 84, 3), (20, 30, 1), (64, 200, 3), (168, 168)])
@pytest.mark.parametrize("grayscale", [True, False])
def test_frames_are_resized_as_by_opencv(shape, grayscale):
    encoder = FrameEncoder(None, 84, 1, grayscale)
    frame = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    actual = export.encode_frames(encoder, torch.tensor(frame[None]), None)[0].numpy()
    assert np.abs(actual.astype(int) - encoder.encode_observation(frame)).max() <= 1


def test_envpools_channel_first_frames_are_transposed(tmp_path):
    pytest.importorskip("envpool")
    flags = f"--env-id envpool:CoinrunEasy-v0 {PPO} --frame-stack 2"
    policy = load_policy(train_briefly(ppo_atari, flags, tmp_path), ppo_atari.Agent)
    obs = np.random.default_rng(0).integers(256, size=(3, 64, 64), dtype=np.uint8)
    expected = policy.predict(obs)[1]["frames"]
    _, frames = export.PolicyGraph(policy)(
        torch.tensor(obs[None]), torch.tensor(0 * expected[None])
    )
    assert np.abs(frames[0].numpy().astype(int) - expected).max() <= 1


@pytest.mark.parametrize("algorithm", ["planted", "../planted", "tools/export", "this"])
def test_a_checkpoint_selects_only_the_projects_scripts(
    algorithm, tmp_path, tmp_path_factory, monkeypatch
):
    checkpoint = read_checkpoint(get_case_run("ppo_vector", tmp_path_factory))
    torch.save(checkpoint | {"algorithm": algorithm}, tmp_path / "checkpoint.pt")
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match="not a PlainRL script; add --script FILE.py"):
        export.main(export.Options(tmp_path, tmp_path / "a.onnx"))


@pytest.mark.slow
def test_the_command_applies_the_rule_for_foreign_runs_from_any_directory(tmp_path):
    (tmp_path / "mine.py").write_text((ROOT / "ppo_control.py").read_text())
    command = [
        sys.executable,
        ROOT / "tools/export.py",
        ROOT / "tests/fixtures/format1/ppo_control",
    ]
    command += ["--out", "a.onnx", "--script", "mine.py"]
    result = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "not signed with your key" in result.stderr and "--env-kwargs" in result.stderr
