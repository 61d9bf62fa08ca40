import json
import sys

import cv2
import pytest
import torch
from support.helpers import ROOT, build_agent, get_toy_flags, run_script
from support.saved_policies import PPO, REPLAY, train_briefly

import a3c_shared
import curious_gan
import dqn_rainbow
import ppo_atari
import ppo_multimodal
import ppo_retro
from common.errors import UsageError
from tools import ablate

INVADERS = "--env-id SpaceInvadersNoFrameskip-v4"


def test_masks_cover_the_expected_part_of_the_playfield():
    masks = {name: ablate.make_region_mask(name, 42, 42, True) for name in ablate.REGIONS}
    rows = {name: mask.any(1).nonzero().flatten().tolist() for name, mask in masks.items()}
    assert rows["none"] == []
    assert (rows["top"], rows["bottom"]) == (list(range(7, 23)), list(range(23, 39)))
    assert (rows["barrier"], rows["agent"]) == (list(range(31, 35)), list(range(35, 39)))
    assert rows["stripe_row"][:4] == [9, 10, 13, 14]
    for name in list(masks)[1:-2]:
        assert masks[name][7:39].float().mean() == pytest.approx(0.5, abs=0.03)
    assert ablate.make_region_mask("top", 42, 42, is_invaders=False)[:21].all()


@pytest.mark.parametrize("size", [42, 64])
def test_barrier_mask_covers_all_barriers(size):
    _, envs, _ = build_agent(a3c_shared, f"{INVADERS} --screen-size {size}")
    rows = slice(round(size * 150 / 210), round(size * 180 / 210))
    frame = envs.reset(seed=0)[0][0, rows, :, -1]
    mask = ablate.make_region_mask("barrier", size, size, True)[rows]
    assert frame.any() and not frame[~mask.numpy()].any()


def test_masked_pixels_do_not_affect_the_agent_and_its_memory_is_kept():
    agent = ablate.AblatedAgent(build_agent(a3c_shared, "--memory")[2], "left", False)
    obs = torch.full((3, 42, 42, 4), 9, dtype=torch.uint8)
    obs[1, :, :21] = obs[2, :, 21:] = 255
    agent.act(obs)
    first_memory = agent.memory
    assert torch.allclose(first_memory[0], first_memory[1], atol=1e-6)
    assert not torch.allclose(first_memory[0], first_memory[2], atol=1e-3)
    agent.act(obs)
    assert not torch.equal(agent.memory, first_memory)
    agent.memory = None
    agent.act(obs)
    assert torch.equal(agent.memory, first_memory)


def test_only_the_images_of_a_multimodal_observation_are_masked():
    class ReturnInputs(torch.nn.Module):
        def act(self, *inputs):
            return inputs

    obs = {key: torch.ones(1, 4, 6, 2) for key in ("image.camera", "image.depth", "grid.board")}
    masked, action_mask = ablate.AblatedAgent(ReturnInputs(), "left", False).act(obs, "mask")
    for key in ("image.camera", "image.depth"):
        assert masked[key].mean((0, 1, 3)).tolist() == [0, 0, 0, 1, 1, 1] and obs[key].all()
    assert masked["grid.board"].all() and action_mask == "mask"


@pytest.mark.slow
def test_ablation_writes_a_table(tmp_path, capsys, monkeypatch):
    flags = f"{INVADERS} --preset a2c --num-envs 1 --total-timesteps 1 --eval-episodes 0"
    run_script(a3c_shared, f"{flags} --run-dir {tmp_path}")
    for flags in (f"--first-life --run-dir {tmp_path}/a", f"--regions none --run-dir {tmp_path}/b"):
        argv = f"ablate.py {tmp_path} {flags} --eval-episodes 1 --num-threads 1".split()
        monkeypatch.setattr(sys, "argv", argv)
        ablate.run_cli()
    first_life, full_game = (
        json.loads((tmp_path / x / "ablation.json").read_text())["regions"] for x in "ab"
    )
    assert list(first_life) == list(ablate.REGIONS)
    assert first_life["none"]["lengths"] < full_game["none"]["lengths"]
    assert full_game["none"]["returns"][0] >= 5 * full_game["none"]["clipped_returns"][0] > 0
    assert "| stripe_row | " in capsys.readouterr().out
    with pytest.raises(UsageError, match="one or more of"):
        ablate.main(ablate.Options(tmp_path, ("barrier",)), ["--env-id", "ALE/Pong-v5"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "script", [ppo_atari, dqn_rainbow, curious_gan, ppo_multimodal], ids=lambda x: x.__name__
)
def test_region_none_equals_the_evaluation_and_each_region_has_a_video(script, tmp_path):
    flags = f"{get_toy_flags('Cue', pixels=True)} {REPLAY if script is dqn_rainbow else PPO}"
    train_briefly(script, flags, tmp_path)
    flags = ["--num-threads", "1", "--capture-video", "--run-dir", f"{tmp_path}/ablation"]
    results = ablate.main(ablate.Options(tmp_path, ("none", "top")), flags)["regions"]
    expected = run_script(script, f"--evaluate {tmp_path}").evaluation
    assert results["none"]["returns"] == expected["returns"]
    for region in ("none", "top"):
        assert cv2.VideoCapture(f"{tmp_path}/ablation/{region}.webm").read()[0]


@pytest.mark.slow
def test_console_run_is_evaluated_on_each_test_level(levels, tmp_path, capsys):
    flags = f"{PPO} --num-envs 1 --test-levels {levels} --eval-episodes 1 --eval-max-steps 3"
    train_briefly(ppo_retro, flags, tmp_path)
    capsys.readouterr()
    content = ablate.main(ablate.Options(tmp_path, ("left",)), ["--eval-episodes", "1"])
    assert len(content["regions"]["left"]["levels"]) == 3
    assert capsys.readouterr().out.splitlines()[2] == "| left | 0.0 +/- 0.0 | 0.0 +/- 0.0 |"


def test_agent_without_images_is_refused():
    with pytest.raises(UsageError, match="observes no image"):
        ablate.main(ablate.Options(ROOT / "tests/fixtures/format1/actor_critic_cartpole"))
