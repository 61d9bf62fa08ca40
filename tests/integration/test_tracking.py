"""--track, in W&B's offline mode and with its error reporting disabled: no host is contacted."""

import json
import sys

import pytest
import torch
from support.helpers import parse_flags, read_checkpoint, read_episodes, run_script

import ppo_control
from common.checkpoint import save_checkpoint
from common.errors import UsageError

FLAGS = "--env-id CartPole-v1 --num-envs 2 --num-steps 32 --update-epochs 1 --eval-episodes 0"
FLAGS += " --total-timesteps 128"


@pytest.fixture(autouse=True)
def isolate_wandb(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))


@pytest.fixture
def wandb(isolate_wandb):
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def read_records(path):
    """Parses a .wandb file: a 7-byte header, then LevelDB log records in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, payload = path.read_bytes(), 7, b""
    while offset + 7 <= len(data):
        length, kind = int.from_bytes(data[offset + 4 : offset + 6], "little"), data[offset + 6]
        payload += data[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if -offset % 32768 < 7:
            offset += -offset % 32768
        if kind in (1, 4):  # a whole record, or the last fragment of one
            yield Record.FromString(payload)
            payload = b""


@pytest.mark.slow
def test_resumed_run_continues_the_same_record(wandb, tmp_path):
    run_script(ppo_control, f"{FLAGS} --run-dir run --track --wandb-project-name demo")
    wandb.teardown()
    run_script(ppo_control, "--resume run --total-timesteps 256")
    wandb.teardown()
    paths = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    records = [record for path in paths for record in read_records(path)]
    runs = [record.run for record in records if record.HasField("run")]
    run_id = (tmp_path / "run/wandb_run_id.txt").read_text().strip()
    assert {(run.run_id, run.project, run.display_name) for run in runs} == {
        (run_id, "demo", "run")
    }
    assert {item.key: item.value_json for item in runs[0].config.update}["num_steps"] == "32"
    history = [
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in record.history.item
        }
        for record in records
    ]
    tag = "charts/episodic_return"
    episodes = read_episodes(tmp_path / "run")
    assert [(row["global_step"], row[tag]) for row in history if tag in row] == [
        (int(row["step"]), float(row["return"])) for row in episodes
    ]
    assert int(episodes[0]["step"]) <= 128 < int(episodes[-1]["step"])
    assert any("losses/value_loss" in row for row in history)
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0, 0]


@pytest.mark.slow
def test_training_survives_a_logging_failure(wandb, monkeypatch, tmp_path, capsys):
    def raise_error(*_):
        raise BrokenPipeError

    monkeypatch.setattr(wandb.Run, "log", raise_error)
    run_script(ppo_control, f"{FLAGS} --run-dir run --track")
    assert capsys.readouterr().out.count("--track stopped logging") == 1
    assert read_checkpoint(tmp_path / "run")["step"] == 128


def test_wandb_is_needed_only_with_the_flag(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "wandb", None)  # makes the import fail
    monkeypatch.delitem(sys.modules, "common.tracking", raising=False)
    run_script(ppo_control, f"{FLAGS} --run-dir untracked")
    with pytest.raises(UsageError, match=r"\[track\]"):
        run_script(ppo_control, f"{FLAGS} --run-dir tracked --track")
    assert [path.name for path in tmp_path.iterdir()] == ["untracked"]


@pytest.mark.slow
def test_tracking_is_inherited_only_when_resuming_a_signed_run(tmp_path):
    def get_tracking_flags(flags):
        args = parse_flags(ppo_control, flags)
        return args.track, args.wandb_project_name, args.wandb_entity

    run_script(ppo_control, f"{FLAGS} --run-dir run")
    checkpoint = read_checkpoint(tmp_path / "run")
    checkpoint["args"] |= dict(track=True, wandb_project_name="project", wandb_entity="team")
    torch.save(checkpoint, "run/checkpoint.pt")  # the signature no longer matches
    assert get_tracking_flags("--resume run") == (False, None, None)
    assert get_tracking_flags("--resume run --track") == (True, None, None)

    del checkpoint["signature"]
    save_checkpoint(checkpoint, tmp_path / "run/checkpoint.pt")
    assert get_tracking_flags("--resume run") == (True, "project", "team")
    assert not get_tracking_flags("--resume run --no-track")[0]
    assert get_tracking_flags("--init-from run") == (False, None, None)
    assert get_tracking_flags("--evaluate run") == (False, None, None)
    with pytest.raises(UsageError, match="drop it with --evaluate"):
        get_tracking_flags("--evaluate run --track")
    with pytest.raises(UsageError, match="does nothing without --track"):
        get_tracking_flags("--wandb-entity team")
