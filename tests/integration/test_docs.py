"""The code examples in the documentation run, and its links and function names resolve."""

import os
import re
from functools import reduce
from importlib import import_module

import pytest
from support.helpers import (
    ROOT,
    TIMEOUT_SECONDS,
    launch_script,
    read_checkpoint,
    read_evaluation,
    run_script,
)

import ppo_atari

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LOAD_EXAMPLE, CAPSULE_EXAMPLE = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/copying.md").read_text(), re.S
)


@pytest.mark.slow
def test_example_pong_agent_wins(tmp_path):
    run_script(ppo_atari, f"--evaluate {ROOT}/examples/pong --eval-episodes 1 --run-dir {tmp_path}")
    assert read_evaluation(tmp_path)["mean"] > 10


@pytest.mark.slow
def test_load_example_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {}
    exec(LOAD_EXAMPLE, names)
    assert names["score"] > 0


@pytest.mark.slow
def test_the_capsule_network_trains_and_evaluates(tmp_path, monkeypatch):
    pytest.importorskip("vizdoom")
    (tmp_path / "capsules.py").write_text(CAPSULE_EXAMPLE)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    flags = "--env-id VizdoomBasic-v1 --num-envs 2 --total-timesteps 256 --keep-checkpoints"
    process = launch_script("capsules.py", f"{flags} --eval-episodes 1 --run-dir run", cwd=tmp_path)
    output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0, output
    first, last = (
        read_checkpoint(tmp_path / "run", f"checkpoint{n}.pt") for n in ("_000000000", "")
    )
    assert (first["agent"]["encoder.0.votes"] != last["agent"]["encoder.0.votes"]).any()
    assert len(read_evaluation(tmp_path / "run")["returns"]) == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_teaching_tables_name_existing_functions():
    sections = re.split(r"^## ", (ROOT / "docs/teaching.md").read_text("utf-8"), flags=re.M)
    sections = [section for section in sections if section[0].isdigit()]
    assert len(sections) == len(list(ROOT.glob("*.py")))
    for section in sections:
        script = import_module(re.search(r"\[(\w+)\.py\]", section)[1])
        for cell in re.findall(r"\| (`.*`) \|$", section, re.M):
            for name in re.findall(r"`(.*?)`", cell):
                assert callable(reduce(getattr, name.split("."), script))
