"""Times predict, the ONNX file and the server. Requires the `bench`, `export` and `serve` extras.

    python tools/benchmark_policy.py

Stable-Baselines3 (SB3) has the same network, and every side gets one observation at a time on one
thread. The sides alternate, and the speed-up is the median of the ratios within each round. Run
nothing else meanwhile.
"""

import contextlib
import copy
import http.client
import io
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np
import psutil
import torch
import tyro
from gymnasium.spaces import Box
from plainrl.tools.export import export_policy

import ppo_atari
import ppo_control
from common.errors import exit_on_error, import_extra, require
from common.policy import Policy, load_policy

EPISODE_LENGTH = 50  # of the sequence of requests that each client repeats


@dataclass
class Options:
    parts: tuple[Literal["vector", "atari", "server"], ...] = ("vector", "atari", "server")
    rounds: int = 30  # of 100 calls per side
    clients: int = 16  # concurrent connections to the server
    seconds: float = 60  # of load on the server


def train_run(script: Any, directory: Path, **settings: Any) -> Policy:
    """One update: the speed does not depend on the weights."""
    settings |= dict(num_envs=8, num_steps=16, total_timesteps=128, eval_episodes=0, device="cpu")
    with contextlib.redirect_stdout(io.StringIO()):
        script.train(script.Args(run_dir=str(directory), **settings))
    return load_policy(directory, script.Agent)


def create_session(policy: Policy) -> Any:
    onnxruntime = import_extra("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(export_policy(policy), options)


def compare_calls(work: str, calls: dict[str, Callable[[], Any]], round_count: int) -> None:
    """Prints each side's time, and its speed-up over every side whose name starts with SB3."""
    seconds = np.zeros((round_count + 1, len(calls), 100))
    for index in np.ndindex(seconds.shape):
        call = list(calls.values())[index[1]]
        start_time = time.perf_counter()
        call()
        seconds[index] = time.perf_counter() - start_time
    medians = dict(zip(calls, np.median(seconds[1:], axis=2).T, strict=True))  # round 0 compiles
    peers = [name for name in calls if name.startswith("SB3")]
    for name, times in medians.items():
        ratios = [f"{np.median(medians[peer] / times):.2f}x {peer}" for peer in peers]
        speedups = "" if name in peers else ", ".join(ratios)
        print(f"| {work} | {name} | {np.median(times) * 1e6:.1f} us | {speedups} |", flush=True)


def benchmark_vector(directory: Path, round_count: int) -> None:
    from stable_baselines3.common.policies import ActorCriticPolicy

    for env_id in ("CartPole-v1", "Pendulum-v1"):
        policy = train_run(ppo_control, directory / env_id, env_id=env_id)
        peer = ActorCriticPolicy(policy.observation_space, policy.action_space, lambda _: 0)
        compiled = load_policy(directory / env_id, ppo_control.Agent, trace=True)
        obs = np.full(policy.observation_space.shape, 0.1, np.float32)
        calls: dict[str, Any] = {
            "SB3": partial(peer.predict, obs, deterministic=True),
            "predict": partial(policy.predict, obs),
            "predict, trace=True": partial(compiled.predict, obs),
            "ONNX": partial(create_session(policy).run, ["action"], {"obs": obs[None]}),
        }
        compare_calls(env_id, calls, round_count)


def benchmark_atari(directory: Path, preset: str, round_count: int) -> None:
    from stable_baselines3.common.policies import ActorCriticCnnPolicy
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    policy = train_run(ppo_atari, directory / preset, preset=preset, precision="float32")

    class SameEncoder(BaseFeaturesExtractor):
        def __init__(self, space: Box) -> None:
            super().__init__(space, policy.agent.actor.in_features)
            self.layers = copy.deepcopy(policy.agent.encoder).to(
                memory_format=torch.contiguous_format
            )

        def forward(self, observations: torch.Tensor) -> torch.Tensor:
            return self.layers(observations)

    size, network = policy.args.screen_size, policy.args.network
    stack = np.zeros((4, size, size), np.uint8)
    kwargs: Any = (
        {} if network == "nature" else dict(features_extractor_class=SameEncoder, net_arch=[])
    )
    space = Box(0, 255, stack.shape, np.uint8)
    peer = ActorCriticCnnPolicy(space, policy.action_space, lambda _: 0, **kwargs)
    screen = np.random.default_rng(0).integers(256, size=(210, 160), dtype=np.uint8)

    def predict_from_screen() -> None:
        """Includes the work of SB3's WarpFrame and VecFrameStack, as our predict does."""
        frames = np.roll(stack, -1, axis=0)
        frames[-1] = cv2.resize(screen, (size, size), interpolation=cv2.INTER_AREA)
        peer.predict(frames, deterministic=True)

    compiled = load_policy(directory / preset, ppo_atari.Agent, trace=True)
    state: Any = policy.predict(screen)[1]
    inputs = {"obs": screen[None], "frames": state["frames"][None]}
    calls: dict[str, Any] = {
        "SB3": partial(peer.predict, stack, deterministic=True),
        "SB3 with resizing": predict_from_screen,
        "predict": partial(policy.predict, screen, state),
        "predict, trace=True": partial(compiled.predict, screen, state),
        "ONNX": partial(create_session(policy).run, None, inputs),
    }
    compare_calls(f"Pong, {network} network", calls, round_count)


def run_client(port: int, seed: int, deadline: float) -> tuple[list[Any], list[float]]:
    """Repeats one episode until `deadline`. Returns each repetition's actions, and latencies."""
    observations = np.random.default_rng(seed).uniform(-1, 1, (EPISODE_LENGTH, 3)).tolist()
    episodes: list[Any] = []
    latencies = []
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as client:
        while not episodes or time.monotonic() < deadline:
            state, actions = None, []
            for obs in observations:
                start_time, body = time.perf_counter(), json.dumps({"obs": obs, "state": state})
                client.request(
                    "POST", "/predict", body.encode(), {"Content-Type": "application/json"}
                )
                response = client.getresponse()
                result = json.load(response)
                latencies.append(time.perf_counter() - start_time)
                require(response.status == 200, f"the server returned {response.status} {result}")
                state = result["state"]
                actions.append(result["action"])
            episodes.append(actions)
    return episodes, latencies


def benchmark_server(directory: Path, client_count: int, seconds: float) -> None:
    """The agent is recurrent, so a state that leaked between clients would change the actions."""
    train_run(ppo_control, directory / "served", env_id="Pendulum-v1", memory=True)
    command = [sys.executable, Path(__file__).with_name("serve.py"), directory / "served"]
    with subprocess.Popen([*map(str, command), "--port=0"], stdout=subprocess.PIPE) as server:
        try:
            line = server.stdout.readline() if server.stdout else b""
            require(line, "the server did not start")
            port, process = int(line.rpartition(b":")[2]), psutil.Process(server.pid)
            expected = [run_client(port, seed, 0)[0][0] for seed in range(client_count)]
            start_time, megabytes = time.monotonic(), []
            with ThreadPoolExecutor(client_count) as pool:
                futures = [
                    pool.submit(run_client, port, seed, start_time + seconds)
                    for seed in range(client_count)
                ]
                for _ in range(6):
                    time.sleep(seconds / 6)
                    megabytes.append(f"{process.memory_info().rss / 1e6:.1f}")
                episodes, latencies = zip(*(future.result() for future in futures), strict=True)
            elapsed = time.monotonic() - start_time
        finally:
            server.terminate()
    for actions, repetitions in zip(expected, episodes, strict=True):
        require(all(r == actions for r in repetitions), "a client got other actions than alone")
    milliseconds = 1e3 * np.concatenate(latencies)
    print(
        f"server: {client_count} clients, {len(milliseconds):,} requests in {elapsed:.0f} s, no "
        f"error, the same actions as alone; {len(milliseconds) / elapsed:,.0f} per second, median "
        f"{np.median(milliseconds):.1f} ms, 99th percentile {np.percentile(milliseconds, 99):.1f} "
        f"ms; resident MB over time: {' '.join(megabytes)}"
    )


def main(options: Options) -> None:
    require(
        min(options.rounds, options.clients, options.seconds) > 0,
        "--rounds, --clients and --seconds must be above 0",
    )
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as directory:
        if {"vector", "atari"} & {*options.parts}:
            import_extra("sb3_contrib")
            print("| Work | Side | Time | Speed-up |\n|---|---|---|---|")
        if "vector" in options.parts:
            benchmark_vector(Path(directory), options.rounds)
        for preset in ("fast", "paper") if "atari" in options.parts else ():
            benchmark_atari(Path(directory), preset, options.rounds)
        if "server" in options.parts:
            benchmark_server(Path(directory), options.clients, options.seconds)


def run_cli() -> None:
    with exit_on_error():
        main(tyro.cli(Options, description=__doc__))


if __name__ == "__main__":
    run_cli()
