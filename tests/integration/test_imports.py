"""What the scripts import, and that common/ works under another name."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from support.faulty_envs import format_flags, get_env_settings, get_tiny_settings, run_process
from support.helpers import ROOT, TIMEOUT_SECONDS, read_checkpoint, read_evaluation
from support.toy_settings import ENV_ID_SCRIPTS

from common.errors import EXTRA_BY_MODULE, UsageError
from tools.saved_runs import RunOptions, load_run

pytestmark = pytest.mark.slow

SCRIPT_NAMES = ", ".join(path.stem for path in ROOT.glob("*.py"))


def list_imported_modules(code, cwd):
    """Runs `code` in a new process."""
    code = f"import json, sys; sys.path.append({str(ROOT)!r}); {code}"
    command = [sys.executable, "-c", f"{code}; print(json.dumps(list(sys.modules)))"]
    output = subprocess.check_output(command, cwd=cwd, text=True, timeout=TIMEOUT_SECONDS)
    return set(json.loads(output.splitlines()[-1]))


def find_extras(module_names):
    """The keys of EXTRA_BY_MODULE are in lower case, unlike Box2D."""
    return EXTRA_BY_MODULE.keys() & {name.lower() for name in module_names}


def test_importing_the_scripts_needs_no_extra(tmp_path):
    assert not find_extras(list_imported_modules(f"import {SCRIPT_NAMES}", tmp_path))


def test_import_of_an_extra_is_detected(tmp_path):
    (tmp_path / "Box2D.py").touch()
    assert find_extras(list_imported_modules("import Box2D", tmp_path)) == {"box2d"}


def test_default_run_imports_only_what_it_uses(tmp_path):
    code = "import ppo_control as script"
    code += "; script.main(script.parse_args(script.Args, argv=['--total-timesteps', '1']))"
    modules = list_imported_modules(code, tmp_path)
    backends = {name for name in modules if name.startswith("common.envs.")}
    assert backends == {
        f"common.envs.{name}" for name in ("adapter", "masks", "registry", "spaces", "vector")
    }
    unused = ["learners", "migrations", "policy", "processes", "replay_files", "tracking", "video"]
    assert all((ROOT / f"common/{name}.py").exists() for name in unused)
    assert not modules & {"ale_py", *(f"common.{name}" for name in unused)}
    assert not find_extras(modules)


def test_renamed_common_works_beside_a_projects_own(tmp_path):
    """The commands reach the modules that are imported on demand, and both kinds of worker."""
    shutil.copytree(ROOT / "common", tmp_path / "rl_core")
    shutil.copytree(ROOT / "tests/fixtures/format1/ddpg_continuous", tmp_path / "stored")
    (tmp_path / "common.py").write_text("OWNER = 'project'")
    env_source = (ROOT / "tests/support/toy_envs.py").read_text()
    (tmp_path / "project_envs.py").write_text(f"{env_source}\nfrom common import OWNER\n")
    commands = []
    for script in ENV_ID_SCRIPTS:
        source, name = (ROOT / f"{script.__name__}.py").read_text(), script.__name__
        assert source.count("from common") == 1
        (tmp_path / f"my_{name}.py").write_text(source.replace("from common", "from rl_core"))
        settings = get_tiny_settings(script, run_dir=name) | get_env_settings(script)
        settings |= dict(env_id="project_envs:Cue")
        commands += [(name, format_flags(settings)), (name, f"--evaluate {name}")]
    commands += [
        ("ppo_control", "--resume ppo_control --total-timesteps 256 --env-workers 2"),
        ("ppo_control", "--evaluate ppo_control --capture-video --run-dir video"),
        ("ddpg_continuous", "--evaluate stored --eval-episodes 1"),
    ]
    (tmp_path / "program.py").write_text(
        f"""
import importlib, shlex, sys
import rl_core

if __name__ == "__main__":
    for name, flags in {commands!r}:
        script = importlib.import_module(f"my_{{name}}")
        argv = [*shlex.split(flags), "--num-threads", "1"]
        script.main(script.parse_args(script.Args, argv=argv))
    rl_core.load_policy("ppo_control", sys.modules["my_ppo_control"].Agent).predict([0] * 4)
    for name in rl_core.__all__:
        getattr(rl_core, name)
    assert sys.modules["common"].OWNER == "project"
    try:
        script.main(script.Args(env_id="Missing-v0"))
    except SystemExit as error:
        print(error)
"""
    )
    status, output = run_process("program.py", "", tmp_path)
    assert status == 0 and output.splitlines()[-1].startswith("error: cannot make"), output
    assert read_evaluation(tmp_path / "ppo_control")["step"] == 256
    assert (tmp_path / "video/video.webm").exists()


def test_tools_load_a_script_that_uses_a_renamed_common(tmp_path, monkeypatch):
    """The script's Args then derive from other classes than those that the tools import."""
    shutil.copytree(ROOT / "common", tmp_path / "renamed_common")
    source = (ROOT / "ppo_control.py").read_text()
    (tmp_path / "renamed_ppo.py").write_text(source.replace("from common", "from renamed_common"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    options = RunOptions(script=tmp_path / "renamed_ppo.py")
    _, policy = load_run(ROOT / "tests/fixtures/format3/ppo_control", options)
    _, reference = load_run(ROOT / "tests/fixtures/format3/ppo_control", RunOptions())
    assert policy.predict([1, 0, 0])[0] == reference.predict([1, 0, 0])[0]
    with pytest.raises(UsageError, match="not signed"):
        load_run(ROOT / "tests/fixtures/format1/ppo_control", options)
    checkpoint = read_checkpoint(ROOT / "tests/fixtures/format1/ppo_control")
    checkpoint["args"] |= dict(env_id="payload:Env", env_kwargs="{}")
    torch.save(checkpoint, tmp_path / "foreign.pt")
    with pytest.raises(UsageError, match="not signed.*--env-id payload:Env"):
        load_run(tmp_path / "foreign.pt", options)
