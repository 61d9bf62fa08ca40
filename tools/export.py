"""Exports a trained agent to one ONNX file. Requires the `export` extra.

    python tools/export.py examples/pong --out pong.onnx

The file computes what Policy.predict does, from raw observations to the actions that env.step
takes, for any batch size. It is written only after onnxruntime has reproduced predict's results.
"""

import copy
import json
import logging
import shlex
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch
import tyro
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from plainrl.tools.saved_runs import RunOptions, load_run
from torch import Tensor, nn
from torch.distributions import Beta

from common.checkpoint import open_atomic_writer
from common.directories import format_path_argument
from common.env_config import FACTORY_ID
from common.envs.multimodal import CompositeDecoder, GridEncoder, MultimodalEncoder, get_entry
from common.envs.spaces import ActionDecoder, FrameEncoder, VectorEncoder, is_image
from common.errors import exit_on_error, import_extra, require
from common.flags import format_flag
from common.policy import ANY_FRAME, Policy
from common.runtime import configure_runtime

OPSET_VERSION = 18
STARTED = "started"
CHECK_BATCH_SIZES, CHECK_STEP_COUNT = (1, 3, 36), 5
CHECK_FRAME_SHAPES = ((120, 160, 3), (240, 320, 3), (224, 256, 3))  # for inputs of any size
PIXEL_TOLERANCE = 1  # OpenCV's resize rounds differently
VECTOR_TOLERANCE, IMAGE_TOLERANCE = 1e-4, 1e-2  # relative, for controls and the recurrent state
MAX_TIE_FRACTION = 0.02  # rounding can change the argmax of nearly equal values


@dataclass
class Options(RunOptions):
    run: tyro.conf.Positional[Path]  # a run directory or a .pt file
    out: Path  # the .onnx file to write


def flatten_named(space: Any, value: Any, name: str) -> dict[str, Any]:
    """Returns the array leaves of `value`, named like obs.key.0. `value` may be `space` itself."""
    if not isinstance(space, Dict | Tuple):
        return {} if space.dtype is None else {name: value}
    keys = space.keys() if isinstance(space, Dict) else range(len(space))
    leaves = [flatten_named(space[key], value[key], f"{name}.{key}") for key in keys]
    return {leaf_name: leaf for part in leaves for leaf_name, leaf in part.items()}


def get_observation_space(policy: Policy) -> Any:
    """The space of the file's inputs. ONNX cannot hash text, so MiniGrid's mission is features."""
    is_mission = policy.conversion and isinstance(policy.observation_space, Dict)
    return policy.conversion[1] if policy.conversion and is_mission else policy.observation_space


def get_input_spaces(policy: Policy) -> dict[str, Any]:
    space = get_observation_space(policy)
    spaces = flatten_named(space, space, "obs")
    if policy.has_masks and "obs.action_mask" not in spaces:
        spaces["action_mask"] = Box(0, 1, (sum(policy.choice_sizes),), bool)
    return spaces | get_state_spaces(policy)


def get_state_spaces(policy: Policy) -> dict[str, Any]:
    """Zeros start an episode. An encoder that pads with the first frame needs a flag to know."""
    has_flag = policy.frame_keys and type(policy.encoder) is MultimodalEncoder
    return policy.state_space.spaces | ({STARTED: Box(0, 1, (), bool)} if has_flag else {})


def compute_resize_weights(source_size: Any, size: int, is_shrinking: Tensor) -> Tensor:
    """The (size, source_size) matrix of cv2.INTER_AREA along one axis."""
    source = torch.arange(source_size).double()
    inverse_scale = size / (source[-1] + 1)
    target = torch.arange(size).double()[:, None]
    start, end = target * (1 / inverse_scale), (target + 1) * (1 / inverse_scale)
    area = (torch.minimum(end, source + 1) - torch.maximum(start, source)).relu() * inverse_scale
    # If either axis is enlarged, OpenCV interpolates between two pixels on both.
    fraction = (target + 1 - (start.floor() + 1) * inverse_scale).float().relu()
    position = torch.minimum(start.floor() + (fraction - fraction.floor()).double(), source[-1])
    return torch.where(is_shrinking, area.float(), (1 - (position - source).abs()).relu().float())


def resize_frames(pixels: Tensor, new_height: int, new_width: int) -> Tensor:
    """cv2.resize with INTER_AREA on floats (N, H, W, C). H and W may be symbolic."""
    height, width = pixels.shape[1:3]
    if isinstance(height, int) and (height, width) == (new_height, new_width):
        return pixels
    is_shrinking = (torch.arange(height)[-1] + 1 >= new_height) & (
        torch.arange(width)[-1] + 1 >= new_width
    )
    rows = compute_resize_weights(height, new_height, is_shrinking).to(pixels.dtype)
    columns = compute_resize_weights(width, new_width, is_shrinking).to(pixels.dtype)
    return (rows @ pixels.permute(0, 3, 1, 2) @ columns.T).permute(0, 2, 3, 1)


def encode_frames(encoder: FrameEncoder, frame: Tensor, previous: Tensor | None) -> Tensor:
    """FrameEncoder.encode_observation, on a batch of tensors."""
    pixels = (frame[..., None] if frame.ndim == 3 else frame).float()
    if pixels.shape[3] > encoder.channels:  # OpenCV's fixed-point weights
        pixels = (pixels @ (torch.tensor([[9798], [19235], [3735]]) / 2**15) + 0.5).floor()
    pixels = resize_frames(pixels, encoder.size, encoder.size).round()
    frame = pixels.expand(-1, -1, -1, encoder.channels).to(torch.uint8)
    return frame if previous is None else torch.cat([previous[..., encoder.channels :], frame], 3)


def encode_vector(leaves: dict[str, Any], inputs: dict[str, Tensor]) -> Tensor:
    """VectorEncoder.encode_observation, on a batch of tensors."""
    parts = []
    for name, leaf in leaves.items():
        value = inputs[name]
        value = value[:, None] if value.ndim == 1 else value.flatten(1)
        if not isinstance(leaf, Box | MultiBinary):
            sizes = np.ravel(leaf.n if isinstance(leaf, Discrete) else leaf.nvec)
            columns = np.repeat(np.arange(len(sizes)), sizes)
            options = np.concatenate(list(map(np.arange, sizes))) + np.ravel(leaf.start)[columns]
            value = value.long().index_select(1, torch.tensor(columns)) == torch.tensor(options)
        parts.append(value.double())
    return torch.cat(parts, 1)


def encode_spatial(encoder: Any, value: Tensor) -> Tensor:
    """ImageEncoder's and GridEncoder's encode_observation, on a batch of tensors."""
    while value.ndim < 3:
        value = value[:, None]
    value = value.movedim((encoder.height_axis + 1, encoder.height_axis + 2), (1, 2))
    value, dtype = value[..., None].flatten(3), get_torch_dtype(encoder.agent_space)
    if isinstance(encoder, GridEncoder):
        return (value.long() - encoder.low).to(dtype)
    value = value.to(dtype if dtype.is_floating_point else torch.float32)
    if encoder.is_grayscale:
        value = value @ torch.tensor([[0.299], [0.587], [0.114]], dtype=value.dtype)
        value = value if dtype.is_floating_point else value.round()
    value = resize_frames(value, *encoder.agent_space.shape[:2])
    return value if dtype.is_floating_point else value.round().to(dtype)


def encode_multimodal(encoder: MultimodalEncoder, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """MultimodalEncoder.encode_observation, on a batch of tensors."""
    frames = {
        key: encode_spatial(part, inputs[join_path("obs", path)])
        for key, (path, part) in encoder.parts.items()
    }
    if encoder.vector_paths:
        names = [join_path("obs", path) for path in encoder.vector_paths]
        frames["vector"] = encode_vector(
            dict(zip(names, encoder.vector_encoder.space, strict=True)), inputs
        )
    for key, frame in frames.items():
        if (count := encoder.stack_sizes[key]) > 1:
            shifted = torch.cat([inputs[f"frames.{key}"][..., frame.shape[-1] :], frame], -1)
            has_started = inputs[STARTED].reshape(-1, *[1] * (frame.ndim - 1))
            dtype = torch.int32 if frame.dtype == torch.int16 else frame.dtype  # Where has no int16
            padded = torch.cat([frame] * count, -1)
            frames[key] = torch.where(has_started, shifted.to(dtype), padded.to(dtype)).to(
                frame.dtype
            )
    return frames


def join_path(name: str, path: tuple[Any, ...]) -> str:
    return ".".join(map(str, (name, *path)))


def decode_actions(decoder: Any, action: Tensor) -> list[Tensor]:
    """The decoder's decode_actions, on tensors. Returns one tensor per leaf of the action space."""
    if type(decoder) is CompositeDecoder:
        parts = [
            (part, action[:, decoder.columns[path]]) for path, part in decoder.decoders.items()
        ]
        return [decode_actions(part, columns)[0] for part, columns in parts]
    require(type(decoder) is ActionDecoder, f"cannot export the decoder {type(decoder).__name__}")
    space, offset = decoder.space, torch.tensor(np.asarray(decoder.offset))
    if isinstance(space, Box):
        action = (action * torch.tensor(decoder.scale) + offset).reshape(-1, *space.shape)
        low, high = (torch.tensor(bound).to(action.dtype) for bound in (space.low, space.high))
        action = torch.minimum(torch.maximum(action, low), high)
    else:
        action = action.long() + offset.long() if np.any(decoder.offset) else action
        action = action.reshape(-1, *space.shape)
    return [action.to(get_torch_dtype(space))]


def get_torch_dtype(space: Any) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, space.dtype)).dtype


def is_normalizer(module: Any) -> bool:
    """Compares the name, since a script may import a renamed copy of `common`."""
    return type(module).__name__ == "Normalizer"


class FrozenNormalizer(nn.Module):
    """Has `std` as a constant: the exporter would round the epsilon of Normalizer.std to 0."""

    def __init__(self, normalizer: Any) -> None:
        super().__init__()
        self.mean, self.std = nn.Buffer(normalizer.mean), nn.Buffer(normalizer.std)
        self.has_varied = nn.Buffer(normalizer.variance.sign())

    def forward(self, x: Tensor) -> Tensor:
        return (((x - self.mean) / self.std).clamp(-10, 10) * self.has_varied).float()


class PolicyGraph(nn.Module):
    """Policy.predict_batch as a function from tensors to tensors."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self.input_names = policy, list(get_input_spaces(policy))
        self.agent = copy.deepcopy(policy.agent)
        for name, module in list(self.agent.named_modules(remove_duplicate=False)):
            if is_normalizer(module):
                self.agent.set_submodule(name, FrozenNormalizer(module))

    def encode_observation(self, inputs: dict[str, Tensor]) -> Any:
        encoder: Any = self.policy.encoder
        if self.policy.conversion and "obs" in inputs:  # EnvPool's channel-first image
            inputs = inputs | {"obs": inputs["obs"].permute(0, 2, 3, 1)}
        if type(encoder) is VectorEncoder:
            return encode_vector(flatten_named(encoder.space, encoder.space, "obs"), inputs)
        if type(encoder) is MultimodalEncoder:
            return encode_multimodal(encoder, inputs)
        require(
            type(encoder) is FrameEncoder, f"cannot export the encoder {type(encoder).__name__}"
        )
        return encode_frames(encoder, inputs["obs"], inputs.get("frames"))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        policy, inputs = self.policy, dict(zip(self.input_names, tensors, strict=True))
        obs, masks = self.encode_observation(inputs), []
        if policy.has_masks:
            masks.append(inputs.get("action_mask", inputs.get("obs.action_mask")).flatten(1).bool())  # type: ignore[union-attr]
        # The copy takes the assignment to `memory`. With None, `act` would fix the batch size.
        agent: Any = copy.copy(self.agent)
        agent.memory = inputs.get("memory", torch.zeros(tensors[0].shape[0], 0))
        actions = decode_actions(policy.decoder, agent.act(obs, *masks))
        state = {name: obs if key is None else obs[key] for name, key in policy.frame_keys.items()}
        state["memory"] = agent.memory
        if STARTED in inputs:
            state[STARTED] = torch.ones_like(inputs[STARTED])
        return *actions, *(state[name] for name in get_state_spaces(policy))


def get_output_spaces(policy: Policy) -> dict[str, Any]:
    spaces = flatten_named(policy.action_space, policy.action_space, "action")
    return spaces | {f"next_{name}": space for name, space in get_state_spaces(policy).items()}


@contextmanager
def prepare_exporter() -> Iterator[None]:
    """Silences the exporter's notices, and replaces Beta.mode, which has data-dependent shapes."""

    def get_beta_mode(beta: Beta) -> Tensor:
        alpha, other = beta.concentration1 - 1, beta.concentration0 - 1
        return alpha / (alpha + other)

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        stack.enter_context(mock.patch.object(Beta, "mode", property(get_beta_mode)))
        yield


def export_policy(policy: Policy) -> bytes:
    """Returns the content of the ONNX file."""
    onnx, optimizer = import_extra("onnx"), import_extra("onnxscript").optimizer
    examples, dynamic_shapes, batch = [], [], torch.export.Dim("N")
    for space in get_input_spaces(policy).values():
        example = sample_observation(space, np.random.default_rng(0), CHECK_FRAME_SHAPES[0])
        examples.append(torch.from_numpy(np.array([example, example], space.dtype)))
        sides = {1: torch.export.Dim("H"), 2: torch.export.Dim("W")} if space is ANY_FRAME else {}
        dynamic_shapes.append({0: batch, **sides})
    graph, shapes = PolicyGraph(policy).eval(), (tuple(dynamic_shapes),)
    with configure_runtime(policy.args), prepare_exporter(), torch.no_grad():
        graph(*examples)  # raises a UsageError that the exporter would wrap
        program: Any = torch.onnx.export(
            torch.export.export(graph, tuple(examples), dynamic_shapes=shapes, strict=False),
            input_names=graph.input_names,
            output_names=list(get_output_spaces(policy)),
            dynamic_shapes=shapes,
            opset_version=OPSET_VERSION,
            optimize=False,  # its rewrite rules remove an epsilon of 1e-8 or less, as if it were 0
            verbose=False,
        )
        optimizer.fold_constants(program.model)
        optimizer.remove_unused_nodes(program.model)
    model = program.model_proto
    # These hold stack traces, with the paths of this machine.
    for part in (
        model.graph,
        *model.graph.node,
        *model.graph.input,
        *model.graph.output,
        *model.graph.value_info,
        *model.graph.initializer,
    ):
        del part.metadata_props[:]
    metadata = {"algorithm": policy.args.algorithm, "frame_skip": json.dumps(policy.frame_skip)}
    onnx.helper.set_model_props(model, metadata)
    onnx.checker.check_model(model, full_check=True)
    return model.SerializeToString()


def sample_observation(space: Any, rng: np.random.Generator, frame_shape: tuple[int, ...]) -> Any:
    if isinstance(space, Dict):
        return {key: sample_observation(part, rng, frame_shape) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(sample_observation(part, rng, frame_shape) for part in space)
    if space is ANY_FRAME or is_image(space):  # blocks, since resizing would average noise away
        height, width, *channels = space.shape or frame_shape
        blocks = rng.integers(
            256, size=(height // 7 + 1, width // 7 + 1, *channels), dtype=np.uint8
        )
        return blocks.repeat(7, 0).repeat(7, 1)[:height, :width]
    if space.dtype is None:
        return None
    if space.dtype.kind == "f":
        return rng.normal(size=space.shape).clip(space.low, space.high).astype(space.dtype)
    space = copy.copy(space)
    space.seed(int(rng.integers(2**31)))
    return space.sample()


def sample_inputs(policy: Policy, rng: np.random.Generator, frame_shape: Any) -> tuple[Any, Any]:
    """Returns a random observation, and a random mask if the run has masks."""
    space, mask = policy.observation_space, None
    obs = sample_observation(space, rng, frame_shape)
    normalizer: Any = getattr(policy.agent, "normalizer", None)
    if is_normalizer(normalizer) and isinstance(space, Box) and space.dtype.kind == "f":
        # Values in the range of the training data are not clipped to a constant.
        values = normalizer.mean.numpy() + normalizer.std.numpy() * rng.normal(size=obs.size)
        obs = values.reshape(space.shape).astype(space.dtype)
    for path, encoder in getattr(policy.encoder, "parts", {}).values():
        if isinstance(encoder, GridEncoder) and encoder.space.dtype.kind == "f":
            np.rint(entry := get_entry(obs, path), out=entry)  # categories in a float Box
    if policy.has_masks:
        mask = np.concatenate([rng.permutation(n) <= rng.integers(n) for n in policy.choice_sizes])
        if isinstance(obs, dict) and isinstance(obs.get("action_mask"), np.ndarray):
            obs["action_mask"] = mask.reshape(space["action_mask"].shape).astype(
                space["action_mask"].dtype
            )
    return obs, mask


def is_close(policy: Policy, name: str, space: Any, actual: Any, expected: Any) -> bool:
    """Compares one row of an output with the result of predict."""
    if (actual.shape, actual.dtype) != (np.shape(expected), np.asarray(expected).dtype):
        return False
    error = np.abs(actual.astype(float) - expected)
    if space.dtype.kind != "f":
        return bool(
            (
                error <= PIXEL_TOLERANCE * (name.startswith("next_") and space.dtype == np.uint8)
            ).all()
        )
    tolerance = IMAGE_TOLERANCE if hasattr(policy.args, "screen_size") else VECTOR_TOLERANCE
    scale = np.abs(ActionDecoder(space).scale.reshape(space.shape))
    scale = scale if space.is_bounded() else scale + np.abs(expected)
    return bool((error <= tolerance * scale + np.abs(np.spacing(expected))).all())


def check_model(policy: Policy, content: bytes) -> int:
    """Raises unless onnxruntime agrees with predict. Returns the number of observations tried."""
    onnxruntime = import_extra("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    rng, space = np.random.default_rng(0), get_observation_space(policy)
    input_spaces, output_spaces = get_input_spaces(policy), get_output_spaces(policy)
    zeros = {name: np.zeros(box.shape, box.dtype) for name, box in get_state_spaces(policy).items()}
    mismatch_counts: Counter[str] = Counter()
    for batch_size, frame_shape in zip(CHECK_BATCH_SIZES, CHECK_FRAME_SHAPES, strict=True):
        states: list[Any] = [None] * batch_size
        for _ in range(CHECK_STEP_COUNT):
            input_rows, expected_rows = [], []
            for index, state in enumerate(states):
                obs, mask = sample_inputs(policy, rng, frame_shape)
                action, states[index] = policy.predict(obs, state, mask)
                state = zeros if state is None else state | {STARTED: np.True_}
                if policy.conversion and space is not policy.observation_space:
                    obs = policy.conversion[0](obs)
                input_rows.append(flatten_named(space, obs, "obs") | {"action_mask": mask} | state)
                next_state = {
                    f"next_{name}": value
                    for name, value in ((states[index] or {}) | {STARTED: np.True_}).items()
                }
                expected_rows.append(
                    flatten_named(policy.action_space, action, "action") | next_state
                )
            feeds = {name: np.array([row[name] for row in input_rows]) for name in input_spaces}
            for name, output in zip(
                output_spaces, session.run([*output_spaces], feeds), strict=True
            ):
                for actual, row in zip(output, expected_rows, strict=True):
                    mismatch_counts[name] += not is_close(
                        policy, name, output_spaces[name], actual, row[name]
                    )
    row_count = sum(CHECK_BATCH_SIZES) * CHECK_STEP_COUNT
    for name, count in mismatch_counts.items():
        is_choice = name.startswith("action") and output_spaces[name].dtype.kind != "f"
        require(
            count <= is_choice * MAX_TIE_FRACTION * row_count,
            f"the ONNX output {name} differs from predict on {count} of {row_count} "
            "observations; no file was written",
        )
    return row_count


def format_evaluation_command(script: ModuleType, policy: Policy, options: Options) -> str:
    """The command that scores the file's policy. A run's eval.json may be of sampled actions."""
    path = Path(str(script.__file__))
    path = Path(path.name) if path.parent == Path.cwd() else path
    command = [
        "python",
        format_path_argument(path),
        "--evaluate",
        format_path_argument(options.run),
    ]
    command += ["--greedy"] * hasattr(policy.args, "greedy")
    command += ["--precision", "float32"] * hasattr(policy.args, "precision")
    for name, value in options.get_env_settings().items():
        command += [format_flag(name), *(value if isinstance(value, tuple) else [value])]
    return shlex.join(command)


def main(options: Options) -> None:
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module)
    require(options.out.suffix == ".onnx", f"--out must end in .onnx, not {options.out}")
    require(options.out.parent.is_dir(), f"the directory of --out {options.out} does not exist")
    require(not options.out.is_dir(), f"--out {options.out} is a directory")
    script, policy = load_run(options.run, options)
    content = export_policy(policy)
    row_count = check_model(policy, content)
    with open_atomic_writer(options.out) as file:
        file.write(content)
    print(f"wrote {options.out}; onnxruntime agrees with predict on {row_count} observations")
    for kind, spaces in (
        ("input", get_input_spaces(policy)),
        ("output", get_output_spaces(policy)),
    ):
        for name, space in spaces.items():
            shape = ("N", *(("H", "W", 3) if space is ANY_FRAME else space.shape))
            print(f"{kind:6} {name}: {space.dtype} [{', '.join(map(str, shape))}]")
    command = format_evaluation_command(script, policy, options)
    if FACTORY_ID.fullmatch(policy.args.env_id):  # the command line cannot open this run
        greedy = ", greedy=True" * hasattr(policy.args, "greedy")
        command = f"train(Args(evaluate={str(options.run)!r}{greedy}), env_factory)"
    print(f"the file takes greedy actions; score that policy with: {command}")


def run_cli() -> None:
    with exit_on_error():
        main(tyro.cli(Options, description=__doc__))


if __name__ == "__main__":
    run_cli()
