"""Serves trained agents over HTTP. Requires the `serve` extra.

    python tools/serve.py examples/pong --port 8000

POST /predict returns the action for one observation, POST /evaluate runs episodes and returns their
statistics, and GET /runs describes the served runs. The server has no authentication.
"""

import asyncio
import base64
import ipaddress
import itertools
import json
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import tyro
from plainrl.tools.saved_runs import RunOptions, load_run

from common.args import resolve_args
from common.checkpoint import get_checkpoint_path
from common.env_config import FACTORY_ID
from common.envs.spaces import serialize_space
from common.errors import Interrupted, UsageError, exit_on_error, import_extra, require
from common.flags import format_flag
from common.policy import Policy, State
from common.runtime import use_threads
from common.signals import GRACE_SECONDS

POLL_SECONDS = 0.1
MAX_SEED = 2**32 - 1


@dataclass
class Options(RunOptions):
    runs: tyro.conf.Positional[tuple[Path, ...]]  # run directories or .pt files
    host: str = "127.0.0.1"  # the address to listen on
    port: int = 8000  # 0 selects a free port
    allowed_hosts: tuple[str, ...] = ()  # names accepted in the Host header, besides localhost
    max_body_bytes: int = 4_000_000  # the limit on a request's body
    max_connections: int = 64  # with more open connections, a request gets the status 503
    request_timeout: float = 30  # seconds that a client has to send a complete request
    max_episodes: int = 100  # the limit on `episodes` in POST /evaluate
    evaluation_timeout: float = 600  # seconds after which an evaluation is stopped


class RequestError(Exception):
    def __init__(self, status_code: int, message: str) -> None:
        super().__init__(message)
        self.status_code = status_code


def require_request(condition: object, status_code: int, message: str) -> None:
    if not condition:
        raise RequestError(status_code, message)


class ServedRun(NamedTuple):
    policy: Policy
    evaluation_command: list[str]
    evaluation_error: str | None  # why the run's environment must not be made


def load_served_run(path: Path, options: Options, checkpoint_copy: Path) -> ServedRun:
    script, policy = load_run(path, options)
    # Training may replace the original, and /evaluate must use the weights that /predict uses.
    shutil.copyfile(get_checkpoint_path(path), checkpoint_copy)
    settings, error = options.get_env_settings(), None
    try:
        args = resolve_args(type(policy.args)(evaluate=str(path), device="cpu", **settings))
        require(not FACTORY_ID.fullmatch(args.env_id), "this run was trained on an env_factory")
    except UsageError as cause:
        error = f"the server was started without access to this run's environment: {cause}"
        print(f"warning: {path} is served without /evaluate: {cause}", file=sys.stderr)
    command = [sys.executable, str(script.__file__), f"--evaluate={checkpoint_copy}"]
    command += ["--device=cpu", "--num-threads=1", "--no-capture-video"]
    command += ["--precision=float32"] * hasattr(policy.args, "precision")
    for name, value in settings.items():
        command += [format_flag(name), *([value] if isinstance(value, str) else value)]
    return ServedRun(policy, command, error)


def encode_state(policy: Policy, state: State) -> str | None:
    """Base64 of the arrays' bytes. As JSON numbers, a frame stack would take milliseconds."""
    if state is None:
        return None
    return base64.b64encode(b"".join(state[name].tobytes() for name in policy.state_space)).decode()


def decode_state(policy: Policy, text: Any) -> State:
    if text is None:
        return None
    dtype = np.dtype([(name, box.dtype, box.shape) for name, box in policy.state_space.items()])
    try:
        (record,) = np.frombuffer(base64.b64decode(text, validate=True), dtype)
    except (TypeError, ValueError):
        raise UsageError("state must be null, or the state that this run last returned") from None
    return {name: record[name] for name in policy.state_space}


def convert_to_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: convert_to_json(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return list(map(convert_to_json, value))
    if isinstance(value, float) and not np.isfinite(value):
        return None
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def reject_string_arrays(name: str, value: Any) -> None:
    """NumPy would pad every element of such an array to the length of its longest string."""
    values = [value]
    while values:
        items = list(itertools.chain.from_iterable(x for x in values if type(x) is list))
        types = set(map(type, items))
        require(str not in types, f"{name} has a string in an array; expected numbers")
        values = [entry for x in values if type(x) is dict for entry in x.values()]
        values += items if types & {list, dict} else []


def check_headers(headers: Mapping[str, str], allowed_hosts: set[str]) -> None:
    """Refuses what a page in the user's browser can send to a local server.

    With DNS rebinding, the Host header has the page's own name; an IP address cannot be rebound.
    """
    host = headers.get("host", "").lower()
    host = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if host not in allowed_hosts:
        try:
            ipaddress.ip_address(host)
        except ValueError:
            message = f"the Host header {host[:100]!r} is not in the server's --allowed-hosts"
            raise RequestError(403, message) from None
    require_request("origin" not in headers, 403, "requests with an Origin header are refused")


async def read_body(request: Any, max_bytes: int, defaults: dict[str, Any]) -> dict[str, Any]:
    """Returns the JSON object, which may have only the keys of `defaults`."""
    # A browser sends any other content type to another origin without a CORS preflight.
    content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    require_request(
        content_type == "application/json", 415, "Content-Type must be application/json"
    )
    message = f"the body exceeds the limit of {max_bytes} bytes"
    require_request(int(request.headers.get("content-length", 0)) <= max_bytes, 413, message)
    data = bytearray()
    while True:  # a chunked body declares no length
        event = await request.receive()
        require_request(event["type"] == "http.request", 400, "the client disconnected")
        data += event.get("body", b"")
        require_request(len(data) <= max_bytes, 413, message)
        if not event.get("more_body"):
            break
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise RequestError(400, f"the body is not valid JSON ({error})") from None
    require(isinstance(body, dict), "the body must be a JSON object")
    if unknown := sorted(body.keys() - defaults.keys()):
        raise UsageError(f"unknown field {unknown[0][:100]!r}; the fields are {[*defaults]}")
    body = defaults | body
    require(type(body["deterministic"]) is bool, "deterministic must be true or false")
    return body


def run_evaluation(command: list[str], timeout: float, stop: threading.Event) -> dict[str, Any]:
    """Runs the script's --evaluate in a process, which shares neither the GIL nor the RNG."""
    deadline = time.monotonic() + timeout
    with tempfile.TemporaryDirectory() as directory:
        command = [*command, f"--run-dir={directory}"]
        # Its stderr goes to the server's log, not to the client.
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        ) as process:
            while process.poll() is None and time.monotonic() < deadline and not stop.is_set():
                stop.wait(POLL_SECONDS)
            if process.poll() is None:
                process.terminate()  # lets it close its simulators
                with suppress(subprocess.TimeoutExpired):
                    process.wait(GRACE_SECONDS)
                process.kill()
                require_request(not stop.is_set(), 503, "the evaluation was cancelled")
                raise RequestError(504, f"the evaluation exceeded the limit of {timeout:g} seconds")
        path = Path(directory, "eval.json")
        has_succeeded = process.returncode == 0 and path.exists()
        require_request(has_succeeded, 500, "the evaluation failed; see the server's log")
        return {k: v for k, v in json.loads(path.read_text()).items() if k != "checkpoint"}


def create_app(runs: dict[str, ServedRun], options: Options, is_stopping: Any) -> Any:
    """`is_stopping()` is polled during an evaluation."""
    fastapi = import_extra("fastapi")
    request_class: Any = fastapi.Request
    allowed_hosts = {name.lower() for name in ("localhost", options.host, *options.allowed_hosts)}
    evaluation_lock = asyncio.Lock()
    app = fastapi.FastAPI(openapi_url=None)  # its documentation pages load scripts from a CDN

    def create_response(content: Any, status_code: int = 200) -> Any:
        text = json.dumps(convert_to_json(content))  # ASCII, since a message may quote any input
        return fastapi.Response(text, status_code, media_type="application/json")

    @app.exception_handler(RequestError)
    @app.exception_handler(UsageError)
    async def handle_error(request: Any, error: Exception) -> Any:
        return create_response({"detail": str(error)}, getattr(error, "status_code", 422))

    def get_run(name: Any) -> ServedRun:
        if name is None and len(runs) == 1:
            (name,) = runs
        if not isinstance(name, str) or name not in runs:
            raise RequestError(422 if name is None else 404, f"run must be one of {[*runs]}")
        return runs[name]

    @app.get("/runs")
    async def describe_runs(request: request_class) -> Any:
        check_headers(request.headers, allowed_hosts)
        descriptions = {
            name: {
                "algorithm": policy.args.algorithm,
                "observation_space": serialize_space(policy.observation_space),
                "action_space": serialize_space(policy.action_space),
                "frame_skip": policy.frame_skip,
                "requires_action_mask": policy.has_masks,
                "can_evaluate": error is None,
            }
            for name, (policy, _, error) in runs.items()
        }
        limits = {"max_body_bytes": options.max_body_bytes, "max_episodes": options.max_episodes}
        return create_response({"runs": descriptions, **limits})

    @app.post("/predict")
    async def predict_action(request: request_class) -> Any:
        check_headers(request.headers, allowed_hosts)
        defaults = dict(run=None, obs=None, state=None, action_mask=None, deterministic=True)
        body = await read_body(request, options.max_body_bytes, defaults)
        policy = get_run(body["run"]).policy
        require(body["obs"] is not None, "the field obs is missing")
        for name in ("obs", "action_mask"):
            reject_string_arrays(name, body[name])
        state = decode_state(policy, body["state"])
        # On the event loop: a hand-over to a thread would take longer than the prediction.
        try:
            action, state = policy.predict(
                body["obs"], state, body["action_mask"], body["deterministic"]
            )
        except (IndexError, ValueError, RuntimeError) as error:  # a bad category, or an overflow
            cause = str(error).partition("\n")[0]
            raise UsageError(f"obs or state is out of the network's range ({cause})") from None
        return create_response({"action": action, "state": encode_state(policy, state)})

    @app.post("/evaluate")
    async def evaluate_run(request: request_class) -> Any:
        check_headers(request.headers, allowed_hosts)
        default_count = min(10, options.max_episodes)
        defaults = dict(run=None, episodes=default_count, seed=None, deterministic=True)
        body = await read_body(request, options.max_body_bytes, defaults)
        policy, command, error = get_run(body["run"])
        episodes, seed = (
            body["episodes"],
            policy.args.seed if body["seed"] is None else body["seed"],
        )
        require(
            type(episodes) is int and 1 <= episodes <= options.max_episodes,
            f"episodes must be an integer from 1 to the limit of {options.max_episodes}",
        )
        require(
            type(seed) is int and 0 <= seed <= MAX_SEED,
            f"seed must be an integer from 0 to {MAX_SEED}",
        )
        require_request(error is None, 403, str(error))
        require_request(not evaluation_lock.locked(), 429, "another evaluation is in progress")
        command = [*command, f"--eval-episodes={episodes}", f"--seed={seed}"]
        if hasattr(policy.args, "greedy"):  # its default differs between scripts
            command.append("--greedy" if body["deterministic"] else "--no-greedy")
        async with evaluation_lock:
            stop = threading.Event()
            task = asyncio.create_task(
                asyncio.to_thread(run_evaluation, command, options.evaluation_timeout, stop)
            )
            try:
                while not (task.done() or is_stopping() or await request.is_disconnected()):
                    await asyncio.wait([task], timeout=POLL_SECONDS)
            finally:
                stop.set()
            return create_response(await task)

    return app


def get_run_names(paths: tuple[Path, ...]) -> list[str]:
    """A run is named after its directory, and a checkpoint file after its directory and itself."""
    paths = tuple(path.resolve() for path in paths)
    names = [path.name if path.is_dir() else f"{path.parent.name}/{path.name}" for path in paths]
    for name in names:
        require(names.count(name) == 1, f"two runs are named {name}; rename one")
    return names


def open_listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        raise UsageError(f"cannot listen on --host {host} --port {port} ({error})") from None
    # Connections inherit this. Without it, each response waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def create_http_protocol(request_timeout: float) -> type[asyncio.Protocol]:
    """Uvicorn's own timeout covers only the idle time between requests."""
    import h11
    from uvicorn.protocols.http.h11_impl import H11Protocol

    class TimeoutProtocol(H11Protocol):
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self.request_timer = self.loop.call_later(request_timeout, self.abort_if_incomplete)

        def on_response_complete(self) -> None:
            self.request_timer.cancel()
            self.request_timer = self.loop.call_later(request_timeout, self.abort_if_incomplete)
            super().on_response_complete()

        def connection_lost(self, error: Exception | None) -> None:
            self.request_timer.cancel()
            super().connection_lost(error)

        def abort_if_incomplete(self) -> None:
            if self.conn.their_state in (h11.IDLE, h11.SEND_BODY):
                self.transport.abort()

    return TimeoutProtocol


def main(options: Options) -> None:
    import_extra("fastapi")
    uvicorn = import_extra("uvicorn")
    require(options.runs, "name at least one run")
    require(options.host, "--host must be an address, such as 127.0.0.1")
    limits = ("max_body_bytes", "max_connections", "max_episodes")
    for name in (*limits, "request_timeout", "evaluation_timeout"):
        require(getattr(options, name) > 0, f"{format_flag(name)} must be above 0")
    has_one_run = len(options.runs) == 1
    for name in options.get_env_settings():
        require(has_one_run, f"{format_flag(name)} applies to one run; serve that run separately")
    with use_threads(1), tempfile.TemporaryDirectory() as directory:
        runs = {
            name: load_served_run(path, options, Path(directory, f"{index}.pt"))
            for index, (name, path) in enumerate(
                zip(get_run_names(options.runs), options.runs, strict=True)
            )
        }
        app = create_app(runs, options, lambda: server.should_exit)
        config = uvicorn.Config(
            app,
            log_level="warning",
            ws="none",
            lifespan="off",
            timeout_graceful_shutdown=5,
            http=create_http_protocol(options.request_timeout),
            limit_concurrency=options.max_connections + 1,  # uvicorn's bound is exclusive
        )
        server: Any = uvicorn.Server(config)
        with open_listener(options.host, options.port) as listener:
            address, port = listener.getsockname()[:2]
            if not ipaddress.ip_address(address).is_loopback:
                print(
                    f"warning: anyone who can reach {address} can use this server", file=sys.stderr
                )
            address = f"[{address}]" if ":" in address else address
            print(f"serving {', '.join(runs)} on http://{address}:{port}", flush=True)
            server.run([listener])


def raise_interrupted(signal_number: int, frame: Any) -> None:
    raise Interrupted(signal_number)


def run_cli() -> None:
    # Uvicorn raises the signal again after its shutdown; the default action would skip cleanup.
    signal.signal(signal.SIGTERM, raise_interrupted)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    cv2.setNumThreads(1)  # frames are too small to gain from threads
    with exit_on_error():
        main(tyro.cli(Options, description=__doc__))


if __name__ == "__main__":
    run_cli()
