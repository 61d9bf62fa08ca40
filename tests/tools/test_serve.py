"""A real server process on a free loopback port, and a real client."""

import json
import shlex
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from support.helpers import ROOT, TIMEOUT_SECONDS, has_exited, launch_script, wait_until
from support.saved_policies import (
    CASES,
    PPO,
    BlockingReset,
    collect_actions,
    get_case_run,
    load_case_policy,
    train_briefly,
)

import ppo_control
import sac_continuous
from common.errors import UsageError
from common.policy import load_policy
from common.runtime import derive_seed
from tools import serve

httpx = pytest.importorskip("httpx")
pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

OBS = [105, 0, 5]
JSON_TYPE = {"Content-Type": "application/json"}
# These runs were trained on an env_factory, so the server cannot evaluate them.
FACTORY_CASES = ["ppo_nested", "ppo_atari", "a3c", "multimodal"]


def get_blocking_flags(directory):
    env_kwargs = shlex.quote(json.dumps({"directory": str(directory)}))
    return f"--env-id support.saved_policies:BlockingReset --env-kwargs {env_kwargs}"


@contextmanager
def start_server(flags, directory):
    """Yields the process and a client."""
    with launch_script(str(ROOT / "tools/serve.py"), f"{flags} --port 0", cwd=directory) as process:
        try:
            lines = []
            while not (line := process.stdout.readline()).startswith("serving"):
                assert line, "".join(lines)
                lines.append(line)
            url = line.split()[-1]
            assert url.startswith("http://127.0.0.1:")
            with httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False) as client:
                yield process, client
        finally:
            process.terminate()
            output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
    assert process.returncode == 128 + signal.SIGTERM and "Traceback" not in output, output


@pytest.fixture(scope="module")
def sac_run(tmp_path_factory):
    """SAC is the script whose --greedy is true by default."""
    directory = tmp_path_factory.mktemp("serve_sac")
    flags = f"{get_blocking_flags(directory)} {CASES['sac'].flags}"
    return train_briefly(sac_continuous, flags, directory / "sac")


@pytest.fixture(scope="module")
def server(tmp_path_factory, sac_run):
    directory = tmp_path_factory.mktemp("serve")
    flags = f"{get_blocking_flags(directory)} {PPO} --memory"
    runs = [train_briefly(ppo_control, flags, directory / "recurrent"), sac_run]
    runs += [get_case_run(name, tmp_path_factory) for name in FACTORY_CASES]
    policy = load_policy(runs[0], ppo_control.Agent)
    flags = f"{shlex.join(map(str, runs))} --max-body-bytes 200000 --max-episodes 5"
    with start_server(flags, directory) as (_, client):
        (runs[0] / "checkpoint.pt").unlink()  # the server keeps what it loaded
        yield SimpleNamespace(client=client, policy=policy, directory=directory)


def request_action(client, run, obs, state, mask=None):
    body = serve.convert_to_json(dict(run=run, obs=obs, state=state, action_mask=mask))
    result = client.post("/predict", json=body).raise_for_status().json()
    if isinstance(action := result["action"], dict):
        return action | {"force": np.float32(action["force"])}, result["state"]
    return np.array(action)[()], result["state"]


@pytest.mark.slow
@pytest.mark.parametrize("name", FACTORY_CASES)
def test_the_server_takes_the_actions_of_predict(name, server, tmp_path_factory):
    predict, env = partial(request_action, server.client, f"policy_{name}"), CASES[name].make_env()
    expected = collect_actions(load_case_policy(name, tmp_path_factory).predict, env, seed=0)
    np.testing.assert_array_equal(collect_actions(predict, env, seed=0), expected)


@pytest.mark.slow
def test_concurrent_clients_get_the_actions_that_they_get_alone(server):
    def compute_actions(predict, seed):
        state, actions = None, []
        for obs in np.random.default_rng(seed).normal(OBS, [3, 1e-3, 0], (10, 3)):
            action, state = predict(obs, state)
            actions.append(action)
        return actions

    predict = partial(request_action, server.client, "recurrent")
    with ThreadPoolExecutor(16) as pool:
        actual = list(pool.map(partial(compute_actions, predict), range(16)))
    expected = [compute_actions(server.policy.predict, seed) for seed in range(16)]
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
def test_sampling_is_on_request(server):
    body = {"run": "recurrent", "obs": OBS, "deterministic": False}
    assert len({server.client.post("/predict", json=body).text for _ in range(8)}) > 1


@pytest.mark.slow
def test_an_evaluation_samples_on_request(server, sac_run):
    def request_return(deterministic):
        body = dict(run="sac", episodes=1, seed=7, deterministic=deterministic)
        return server.client.post("/evaluate", json=body).raise_for_status().json()["mean"]

    policy, env = load_policy(sac_run, sac_continuous.Agent), BlockingReset(sac_run.parent)
    expected = pytest.approx(collect_actions(policy.predict, env, derive_seed(7))[:, 0].sum(), 1e-5)
    assert request_return(deterministic=True) == expected
    assert request_return(deterministic=False) != expected


@pytest.mark.slow
def test_the_run_list_says_which_runs_require_a_mask(server):
    runs = server.client.get("/runs").json()["runs"]
    names = {name for name, run in runs.items() if run["requires_action_mask"]}
    assert names == {"policy_ppo_nested", "policy_ppo_atari", "policy_multimodal"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo_atari", "multimodal"])
def test_a_masked_policy_refuses_a_request_without_a_mask(name, server):
    obs, _ = CASES[name].make_env().reset(seed=0)
    obs = obs.get("screen", obs)  # without its action_mask entry
    body = serve.convert_to_json(dict(run=f"policy_{name}", obs=obs))
    response = server.client.post("/predict", json=body)
    assert response.status_code == 422 and "trained with action masks" in response.json()["detail"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "fields", "status_code", "message"),
    [
        ("/predict", {"obs": [1, 2]}, 422, "shape (2,); expected (3,)"),
        ("/predict", {"obs": [1, 2, np.nan]}, 422, "NaN"),
        ("/predict", {"obs": [1, 2, None]}, 422, "dtype object"),
        ("/predict", {"obs": ["a" * 200, *"b" * 200]}, 422, "obs has a string in an array"),
        ("/predict", {"obs": {"a": [{"b": [[1], ["c"]]}]}}, 422, "obs has a string in an array"),
        ("/predict", {"obs": OBS, "action_mask": [1, "a"]}, 422, "action_mask has a string"),
        ("/predict", {}, 422, "obs is missing"),
        ("/predict", {"obs": OBS, "state": "AAAA"}, 422, "state must be"),
        ("/predict", {"obs": OBS, "state": [1]}, 422, "state must be"),
        ("/predict", {"obs": OBS, "state": "/" * 340 + "/w=="}, 422, "NaN"),
        ("/predict", {"obs": OBS, "deterministic": "no"}, 422, "true or false"),
        ("/predict", {"obs": [0] * 100_000}, 413, "limit of 200000 bytes"),
        ("/predict", {"obs": OBS, "run": None}, 422, "run must be one of"),
        ("/predict", {"obs": OBS, "run": "./recurrent"}, 404, "run must be one of"),
        ("/evaluate", {"episodes": 6}, 422, "limit of 5"),
        ("/evaluate", {"episodes": 0}, 422, "limit of 5"),
        ("/evaluate", {"seed": "1 --render"}, 422, "seed must be an integer"),
        ("/evaluate", {"env_id": "CartPole-v1"}, 422, "unknown field 'env_id'"),
        ("/evaluate", {"run": "policy_a3c"}, 403, "env_factory"),
    ],
)
def test_an_invalid_request_gets_a_4xx_with_its_cause(server, path, fields, status_code, message):
    content = json.dumps({"run": "recurrent"} | fields)
    response = server.client.post(path, content=content, headers=JSON_TYPE)
    assert response.status_code == status_code and message in response.json()["detail"]


@pytest.mark.slow
def test_malformed_and_chunked_bodies_are_refused(server):
    for content, status_code in [
        ("{", 400),
        ("[" * 100_000, 400),
        ("[]", 422),
        (iter([b" " * 70_000] * 3), 413),
    ]:
        response = server.client.post("/predict", content=content, headers=JSON_TYPE)
        assert response.status_code == status_code


@pytest.mark.slow
@pytest.mark.parametrize(
    ("headers", "status_code"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "localhost.example:8000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ],
)
def test_requests_that_a_web_page_could_send_are_refused(server, headers, status_code):
    content = json.dumps({"run": "recurrent", "obs": OBS})
    response = server.client.post("/predict", content=content, headers=JSON_TYPE | headers)
    assert response.status_code == status_code
    if status_code != 200:
        assert (
            server.client.post("/evaluate", headers=JSON_TYPE | headers).status_code == status_code
        )
    assert server.client.get("/runs", headers=headers).status_code == (
        403 if status_code == 403 else 200
    )


@pytest.mark.slow
def test_an_evaluation_does_not_block_predictions(server):
    (server.directory / "block").touch()
    evaluate = partial(
        server.client.post, "/evaluate", json=dict(run="recurrent", episodes=2, seed=7)
    )
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(evaluate)
        try:
            wait_until(lambda: (server.directory / "blocked").exists() or future.done())
            request_action(server.client, "recurrent", OBS, None)
            assert evaluate().status_code == 429
        finally:
            (server.directory / "block").unlink()
    result, env = future.result().raise_for_status().json(), BlockingReset(server.directory)
    episodes = [collect_actions(server.policy.predict, env, derive_seed(7) + i) for i in range(2)]
    assert result["returns"] == pytest.approx([actions[:, 0].sum() for actions in episodes], 1e-5)
    assert "checkpoint" not in result


@pytest.mark.parametrize(("timeout", "status_code"), [(0.2, 504), (TIMEOUT_SECONDS, 503)])
def test_a_stopped_evaluation_leaves_no_process(timeout, status_code):
    stop, children = threading.Event(), set(psutil.Process().children())
    if status_code == 503:
        stop.set()
    with pytest.raises(serve.RequestError) as error:
        serve.run_evaluation([sys.executable, "-c", "import time; time.sleep(600)"], timeout, stop)
    assert error.value.status_code == status_code
    assert all(map(has_exited, set(psutil.Process().children()) - children))


@pytest.mark.slow
def test_connections_are_limited_and_stalled_ones_are_closed(sac_run):
    headers = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    partial_requests = [
        b"",
        headers,
        headers + b"Content-Length: 9\r\n\r\n{",
        headers + b"Content-Length: 2\r\n\r\n{}" + headers + b"Content-Length: 9\r\n\r\n{",
    ]
    flags = f"{sac_run} --max-connections 4 --request-timeout 2"
    with start_server(flags, sac_run) as (_, client), ExitStack() as stack:
        address, streams = ("127.0.0.1", client.base_url.port), []
        for request in partial_requests:
            connection = stack.enter_context(socket.create_connection(address, timeout=20))
            connection.sendall(request)
            streams.append(stack.enter_context(connection.makefile("rb")))
        assert client.get("/runs").status_code == 503
        for stream in streams:
            stream.read()  # raises TimeoutError unless the server closes the connection
        assert client.get("/runs").status_code == 200


@pytest.mark.slow
def test_sighup_during_an_evaluation_leaves_no_process_or_file(sac_run, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    block_path = sac_run.parent / "block"
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(1))
        process, client = stack.enter_context(start_server(f"{sac_run} --request-timeout 1", ROOT))
        block_path.touch()
        stack.callback(block_path.unlink)
        future = pool.submit(client.post, "/evaluate", json={})
        wait_until(lambda: (sac_run.parent / "blocked").exists() or future.done())
        time.sleep(1)  # --request-timeout must not apply to the evaluation
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGHUP)
        assert future.result().status_code == 503
        process.wait(TIMEOUT_SECONDS)
        assert children and all(map(has_exited, children))
    assert not list(tmp_path.glob("tmp*"))


@pytest.mark.slow
def test_a_foreign_format_1_run_needs_its_flags(tmp_path):
    path = ROOT / "tests/fixtures/format1/ppo_control"
    with pytest.raises(UsageError, match="not signed with your key"):
        serve.main(serve.Options((path,)))
    options = serve.Options((path,), env_kwargs='{"g": 9.0}')
    run = serve.load_served_run(path, options, tmp_path / "copy.pt")
    assert run.evaluation_error is None and '{"g": 9.0}' in run.evaluation_command
    with pytest.raises(UsageError, match="two runs are named"):
        serve.main(serve.Options((path, Path(path))))
