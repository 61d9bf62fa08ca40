from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from support.helpers import (
    build_agent,
    get_toy_flags,
    have_equal_tensors,
    parse_flags,
    read_checkpoint,
    run_script,
)
from support.multimodal_envs import BoardEnv, CompositeEnv, LabelEnv, RenderedEnv

import ppo_multimodal
from common.envs import make_envs
from common.envs.multimodal import CompositeDecoder
from common.envs.spaces import make_encoder
from common.errors import UsageError
from common.policy import load_policy
from examples import starcraft_minigames as minigames
from ppo_multimodal import Agent, Args, PolicyHead

FLAGS = "--num-envs 8 --num-steps 8 --num-minibatches 1 --hidden-size 32 --learning-rate 5e-3"


def train_agent(directory, flags, env_factory=None):
    args = parse_flags(ppo_multimodal, f"{FLAGS} --greedy {flags} --run-dir {directory}")
    return ppo_multimodal.train(args, env_factory)


@pytest.mark.parametrize(
    ("space", "name", "shape", "dtype"),
    [
        (Box(0, 255, (3, 64, 96), np.uint8), "image.obs", (32, 48, 3), np.uint8),
        (Box(0, 255, (50, 70, 7), np.uint8), "image.obs", (34, 48, 7), np.uint8),
        (Box(0, 255, (4, 30, 20, 3), np.uint8), "image.obs", (30, 20, 12), np.uint8),
        (Box(0, 65535, (96, 96), np.uint16), "image.obs", (48, 48, 1), np.float32),
        (Box(0, 1, (20, 20), np.uint8), "image.obs", (20, 20, 1), np.float32),
        (Box(0, 1, (7, 7, 3), np.float64), "image.obs", (7, 7, 3), np.float64),
        (Box(0, 255, (19, 19, 3), np.uint8), "grid.obs", (19, 19, 3), np.int16),
        (Box(0, 1, (8, 8, 30), bool), "grid.obs", (8, 8, 30), np.int16),
        (Box(-1, 1, (2, 6, 7), np.int8), "grid.obs", (6, 7, 2), np.int16),
        (MultiBinary((3, 3)), "grid.obs", (3, 3, 1), np.int16),
        (MultiDiscrete(np.full((4, 5), 3)), "grid.obs", (4, 5, 1), np.int16),
        (Box(0, 10**6, (4, 4), np.int64), "vector", (16,), np.float64),
        (Box(0, 1, (30, 2)), "vector", (60,), np.float64),
        (Tuple([Discrete(3), Dict(a=Box(0, 1, (2,)))]), "vector", (5,), np.float64),
    ],
)
def test_encoder_classifies_and_shrinks_each_space(space, name, shape, dtype):
    encoder = make_encoder(Args(frame_stack=1).get_env_config(), space)
    encoded = encoder.encode_observation(space.sample())
    assert {key: (x.shape, x.dtype) for key, x in encoded.items()} == {name: (shape, dtype)}
    assert encoder.agent_space.contains(encoded)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_grayscale_weights_the_channels(dtype):
    encoder = make_encoder(
        Args(grayscale=True, frame_stack=1).get_env_config(), Box(0, 255, (60, 60, 3), dtype)
    )
    image = encoder.encode_observation(np.full((60, 60, 3), (200, 100, 0), dtype))["image.obs"]
    assert image == pytest.approx(np.full((48, 48, 1), 118.5), abs=0.51)


def test_categorical_keys_replace_the_default_rule():
    space = Dict(large=Box(0, 4, (64, 64), np.uint8), small=Box(0, 255, (8, 8, 1), np.uint8))
    spaces = make_encoder(Args(categorical_keys=("large",)).get_env_config(), space).agent_space
    assert {key: x.shape for key, x in spaces.items()} == {
        "grid.large": (64, 64, 1),
        "image.small": (8, 8, 4),
    }


def test_small_rendered_frame_is_an_image():
    encoder = make_encoder(
        Args(from_pixels=True).get_env_config(), Dict(pixels=Box(0, 255, (10, 10, 3), np.uint8))
    )
    assert encoder.agent_space["image.pixels"].shape == (10, 10, 12)


@pytest.mark.parametrize("stack_state", [False, True])
def test_frames_are_copied_and_stacked_oldest_first(stack_state):
    space = Dict(camera=Box(0, 255, (20, 20), np.uint8), joints=Box(0, 9, (1,), np.float64))
    encoder = make_encoder(Args(frame_stack=3, stack_state=stack_state).get_env_config(), space)
    obs, history = space.sample(), [None]
    for value in (1, 2, 3, 4):
        obs["camera"][:] = obs["joints"][:] = value
        history.append(encoder.encode_observation(obs, history[-1]))
    expected = [[1, 1, 1], [1, 1, 2], [1, 2, 3], [2, 3, 4]]
    assert [x["image.camera"][5, 7].tolist() for x in history[1:]] == expected
    assert [x["vector"].tolist() for x in history[1:]] == [
        x[-3 if stack_state else -1 :] for x in expected
    ]


@pytest.mark.parametrize(
    ("space", "obs", "message"),
    [
        (Box(0, 3, (4, 4), np.int64), np.full((4, 4), 4), "integers from 0 to 3"),
        (Box(0, 3, (4, 4), np.int64), np.full((4, 4), 0.5), "float64 values"),
        (Box(0, 255, (3, 32, 32), np.uint8), np.zeros((32, 32, 3)), r"shape \(32, 32, 3\)"),
        (Dict(a=Discrete(2), b=Discrete(2)), {"a": 0}, "lacks the entry 'b'"),
    ],
)
def test_encoder_refuses_an_observation_that_contradicts_its_space(space, obs, message):
    with pytest.raises(UsageError, match=message):
        make_encoder(Args().get_env_config(), space).encode_observation(obs)


def test_decoder_reads_choices_before_controls():
    space = Dict(a=Box(np.float32([0, -1]), np.float32([10, 3])), b=Tuple([Discrete(3, start=-1)]))
    actions = CompositeDecoder(space).decode_actions(np.float32([[0, 0, 0], [2, -1, 7]]))
    assert [(x["a"].tolist(), x["b"]) for x in actions] == [([5, 1], (-1,)), ([0, 3], (1,))]
    assert all(map(space.contains, actions))


def test_policy_matches_torch_distributions():
    head = PolicyHead(Tuple([Discrete(2), Box(-np.inf, np.inf, (2,)), Discrete(3)]), {}, 7)
    head.linear, outputs = torch.nn.Identity(), torch.randn(500, 7)
    policy = head(outputs, [], torch.tensor([True, True, True, False, True]))
    action = policy.select_action()
    assert set(action[:, 1].tolist()) == {0, 2}
    parts = [
        (torch.distributions.Categorical(logits=outputs[:, :2]), action[:, 0]),
        (torch.distributions.Categorical(logits=outputs[:, [2, 4]]), action[:, 1] // 2),
        *(
            (torch.distributions.Normal(outputs[:, 5 + i], np.exp(-0.5)), action[:, 2 + i])
            for i in (0, 1)
        ),
    ]
    expected = sum(part.log_prob(value) for part, value in parts)
    assert torch.allclose(policy.compute_log_prob(action), expected.float(), atol=1e-5)
    entropy = sum(part.entropy().mean().item() for part, _ in parts)
    assert sum(policy.compute_entropies()).item() == pytest.approx(entropy, abs=1e-5)


def test_position_logits_move_with_the_feature_map():
    head, features, feature_map = (
        PolicyHead(Discrete(12), {12: 0}, 4),
        torch.randn(1, 4),
        torch.randn(1, 16, 3, 4),
    )
    first, second = (
        head(features, [x], None).log_probs.view(3, 4)
        for x in (feature_map, feature_map.roll(1, 3))
    )
    assert first.std() > 0 and torch.allclose(first.roll(1, 1), second)


def test_memory_in_the_update_equals_memory_in_acting_and_ends_at_a_reset():
    _, envs, agent = build_agent(ppo_multimodal, f"{get_toy_flags('Recall')} --memory")
    envs.close()
    obs, was_reset = torch.randn(4, 2), torch.tensor([[False, True, False, False]])
    memory = torch.zeros(1, agent.memory_size)
    values = agent([obs], memory, None, was_reset)[1]
    _, third_value, memory = agent([obs[2:3]], memory, None)
    fourth_value = agent([obs[3:]], memory, None)[1]
    assert torch.allclose(values[2:], torch.cat([third_value, fourth_value]), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "parameters",
    [
        ((3, 24, 24), np.uint8),
        ((20, 30, 4), np.uint8),
        ((24, 24), np.float32, 1e-7, 2e-7),
        ((7, 7, 3), np.uint8, 0, 1),
    ],
)
def test_learns_from_each_kind_of_image(tmp_path, parameters):
    result = train_agent(tmp_path, "--total-timesteps 512", partial(LabelEnv, *parameters))
    assert result.evaluation["mean"] == 1


@pytest.mark.slow
def test_learns_a_masked_composite_action_and_predicts_it_without_the_env(tmp_path):
    flags = "--total-timesteps 3072 --frame-stack 2 --eval-episodes 32"
    assert train_agent(tmp_path, flags, CompositeEnv).evaluation["mean"] > 0.95
    env, policy, rewards = CompositeEnv(), load_policy(tmp_path, Agent), []
    for seed in range(16):
        obs, info = env.reset(seed=seed)
        rewards.append(env.step(policy.predict(obs, action_mask=info["action_mask"])[0])[1])
    assert np.mean(rewards) > 0.9


@pytest.mark.slow
def test_memory_learns_to_recall_a_cue(tmp_path):
    flags = "--memory --bptt-steps 4 --learning-rate 2e-2 --total-timesteps 2048"
    assert train_agent(tmp_path, f"{get_toy_flags('Recall')} {flags}").evaluation["mean"] == 1


def test_rollout_bootstraps_from_the_final_observation_and_clears_the_memory():
    """The observations are 0, 1, 2 and then a truncation at 3. Each is worth 10 times itself."""
    flags = "--num-envs 1 --num-steps 4 --num-minibatches 1 --gamma 0.5 --gae-lambda 0"
    args = parse_flags(ppo_multimodal, f"{get_toy_flags('Counter')} {flags} --device cpu")

    def sample_action(memory, mask, obs):
        return torch.zeros(1, 1).long(), torch.zeros(1), 10 * obs[:, 0], memory + 1

    with make_envs(args, 1) as envs:
        agent = SimpleNamespace(sample_action=sample_action)
        reward_scaler = SimpleNamespace(normalize_reward=lambda reward, _: reward)
        run = SimpleNamespace(record_steps=lambda *_: None)
        obs, info = envs.reset()
        inputs = np.zeros((1, 1)), info["action_mask"], obs
        batch, _ = ppo_multimodal.collect_rollout(agent, envs, reward_scaler, inputs, run, args)
    assert batch.obs[0].flatten().tolist() == batch.memory.flatten().tolist() == [0, 1, 2, 0]
    assert (batch.value + batch.advantage).flatten().tolist() == [6, 11, 16, 6]


@pytest.mark.parametrize("fault", ["observation", "reward"])
def test_nan_stops_the_run_and_keeps_the_last_update(tmp_path, fault):
    with pytest.raises(UsageError, match=f"NaN or infinite {fault}"):
        train_agent(tmp_path, get_toy_flags("Counter", fault=fault, at=20))
    saved = read_checkpoint(tmp_path)
    assert saved["step"] == 128 and all(x.isfinite().all() for x in saved["agent"].values())


@pytest.mark.parametrize("actions", ["discrete", "multi", "binary", "matrix", "unbounded", "tuple"])
def test_every_action_space_receives_valid_actions(tmp_path, actions):
    train_agent(tmp_path, f"{get_toy_flags('Odd', actions=actions)} --total-timesteps 64")


@pytest.mark.slow
def test_results_do_not_depend_on_workers_and_a_run_resumes(tmp_path):
    for workers in (0, 2):
        flags = f"--total-timesteps 128 --eval-episodes 0 --env-workers {workers}"
        train_agent(tmp_path / str(workers), flags, CompositeEnv)
    assert have_equal_tensors(*(read_checkpoint(tmp_path / x)["agent"] for x in "02"))
    args = Args(resume=tmp_path / "0", total_timesteps=192, device="cpu", num_threads=1)
    ppo_multimodal.train(args, CompositeEnv)
    assert read_checkpoint(tmp_path / "0")["step"] == 192


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--from-pixels", {"image.pixels": (24, 48, 12)}),
        ("--from-pixels --state-keys joints", {"image.pixels": (24, 48, 12), "vector": (2,)}),
        ("--state-keys goal", {"vector": (3,)}),
    ],
)
def test_state_keys_hide_the_other_keys_from_the_agent_and_the_policy(tmp_path, flags, expected):
    train_agent(tmp_path, f"{flags} --total-timesteps 1 --eval-episodes 0", RenderedEnv)
    policy = load_policy(tmp_path, Agent)
    assert {key: x.shape for key, x in policy.encoder.agent_space.items()} == expected
    obs = RenderedEnv.observation_space.sample() | {"pixels": RenderedEnv().render()}
    obs = {key: value for key, value in obs.items() if key in flags}
    assert policy.predict(obs)[0] in (0, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "'mission' is a Text space"),
        ("--state-keys joint", "the keys are: joints, goal, mission"),
        ("--state-keys goal --frame-stack 4", "add --stack-state"),
        ("--state-keys goal --grayscale", "does nothing without an image"),
        ("--from-pixels --num-steps 100000000", "--num-steps = 100,000,000 needs"),
    ],
)
def test_invalid_flags_are_refused_before_training(tmp_path, flags, message):
    with pytest.raises(UsageError, match=message):
        train_agent(tmp_path / "run", flags, RenderedEnv)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flags", ["--state-keys obs", "--categorical-keys obs", "--stack-state"])
def test_key_flags_are_refused_on_an_emulator(tmp_path, flags):
    with pytest.raises(UsageError, match=f"{flags.split()[0]} does nothing"):
        train_agent(tmp_path, f"--env-id ALE/Pong-v5 --num-envs 1 --total-timesteps 1 {flags}")


@pytest.mark.parametrize(
    ("has_turn", "flags", "expected"),
    [
        (False, "--categorical-keys board", {"grid.board"}),
        (True, "", {"grid.board", "vector"}),
        (False, "--state-keys board action_mask", {"grid.action_mask", "grid.board"}),
    ],
)
def test_mask_key_is_an_input_only_if_it_is_named(tmp_path, has_turn, flags, expected):
    train_agent(tmp_path, f"{flags} --total-timesteps 1", partial(BoardEnv, has_turn))
    policy, (obs, _) = load_policy(tmp_path, Agent), BoardEnv(has_turn).reset(seed=0)
    assert policy.encoder.agent_space.keys() == expected
    assert policy.predict(obs)[0] == obs["action_mask"].argmax()


@pytest.mark.slow
@pytest.mark.parametrize(
    "env_id",
    ["PongNoFrameskip-v4", "VizdoomBasic-v1", "examples.starcraft_minigames:CollectMineralShards"],
)
def test_real_environments_train_and_evaluate(tmp_path, env_id):
    if "doom" in env_id:
        pytest.importorskip("vizdoom")
    flags = "--num-envs 1 --num-steps 8 --total-timesteps 16 --eval-episodes 1 --eval-max-steps 5"
    result = run_script(ppo_multimodal, f"--env-id {env_id} {flags} --run-dir {tmp_path}")
    assert len(result.evaluation["returns"]) == 1


@pytest.mark.parametrize(
    ("game", "size"), [(minigames.MoveToBeacon, 24), (minigames.CollectMineralShards, 16)]
)
def test_scripted_player_beats_the_random_player(game, size):
    env = game(size)
    assert env.observation_space.contains(env.reset(seed=0)[0])
    with pytest.raises(ValueError, match="not available"):
        env.step({"function": minigames.MOVE_SCREEN, "screen": 0})
    scripted_score = minigames.evaluate_player(env, minigames.select_scripted_action, 1)
    assert scripted_score > 3 * minigames.evaluate_player(env, minigames.select_random_action, 1)


def test_distances_are_manhattan_distances_to_the_nearest_cell():
    one_hot = torch.zeros(1, 16, 12, 3)
    one_hot[0, 2, 3, 0] = one_hot[0, 0, 0, 1] = one_hot[0, 15, 11, 1] = 1
    rows, columns = np.indices((16, 12))
    distances = ppo_multimodal.compute_distances(one_hot)[0].numpy()
    single = abs(rows - 2) + abs(columns - 3)
    np.testing.assert_allclose(distances[..., 0], single - single.mean(), atol=0.01)
    nearest = np.minimum(rows + columns, 26 - rows - columns)
    np.testing.assert_allclose(distances[..., 1], nearest - nearest.mean(), atol=np.log(2))
    np.testing.assert_allclose(distances[..., 2], 0, atol=1e-4)  # the category is absent
