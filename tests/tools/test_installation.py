import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from support.helpers import ROOT

import ppo_control
from common.errors import EXTRA_BY_MODULE, UsageError
from tools.scripts import SCRIPT_NAMES, find_script
from tools.sweep import resolve_script_path

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
COMMANDS = PYPROJECT["project"]["scripts"]
RUN_DIRECTORY = ROOT / "tests/fixtures/format1/ppo_control"


def test_every_script_and_package_is_installed():
    setuptools = PYPROJECT["tool"]["setuptools"]
    assert set(setuptools["py-modules"]) == set(SCRIPT_NAMES) >= {p.stem for p in ROOT.glob("*.py")}
    packages = {".".join(p.parent.relative_to(ROOT).parts) for p in ROOT.glob("common/**/*.py")}
    assert set(setuptools["packages"]) == {*packages, "plainrl.tools"}


def test_install_hints_name_existing_extras():
    assert set(EXTRA_BY_MODULE.values()) <= PYPROJECT["project"]["optional-dependencies"].keys()


@pytest.mark.parametrize("command", COMMANDS)
def test_command_has_an_entry_point(command):
    module, function = COMMANDS[command].removeprefix("plainrl.tools.").split(":")
    statements = ast.parse((ROOT / f"tools/{module}.py").read_text("utf-8")).body
    assert function in [node.name for node in statements if isinstance(node, ast.FunctionDef)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted(p.stem for p in ROOT.glob("tools/*.py") if "__main__" in p.read_text("utf-8"))
)
def test_tool_runs_as_a_file_in_any_directory(name, tmp_path):
    command = [sys.executable, ROOT / f"tools/{name}.py", "--help"]
    subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.DEVNULL)


def test_envpool_excludes_the_releases_that_end_procgen_episodes_differently():
    (requirement,) = PYPROJECT["project"]["optional-dependencies"]["envpool"]
    assert requirement.endswith(",<1.3")


def test_sweep_prefers_a_local_script_to_the_installed_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert resolve_script_path(Path("ppo_control.py")) == Path(ppo_control.__file__)
    assert resolve_script_path(Path("json.py")) == Path("json.py")
    Path("ppo_control.py").touch()
    assert resolve_script_path(Path("ppo_control.py")) == Path("ppo_control.py")


def test_checkpoint_selects_only_among_our_scripts(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert find_script(RUN_DIRECTORY) is ppo_control
    torch.save(
        dict(format=2, algorithm="custom_algorithm", args={}, agent={}), tmp_path / "checkpoint.pt"
    )
    script = tmp_path / "custom_algorithm.py"
    script.write_text("class Args: algorithm = 'custom_algorithm'\nclass Agent: pass\n")
    with pytest.raises(UsageError, match="--script FILE.py"):
        find_script(tmp_path)
    assert find_script(tmp_path, script).__file__ == str(script)
    with pytest.raises(UsageError, match="has the algorithm 'ppo_control'"):
        find_script(RUN_DIRECTORY, script)


def test_damaged_checkpoint_is_rejected(tmp_path):
    (tmp_path / "checkpoint.pt").write_text("truncated")
    with pytest.raises(UsageError, match="damaged"):
        find_script(tmp_path)
