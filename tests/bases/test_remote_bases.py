"""Bases that hold a connection are neither copied nor sent an invalid request, and keep their per-episode state."""

import json
import multiprocessing
import socket
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import torch
from builders import read_collected
from gymnasium.vector import SyncVectorEnv
from residual_toys import CountingPolicy, Reach
from torch import nn
from torchrl.envs import GymWrapper, SerialEnv, TransformedEnv

from torchrl_suf import decorate, evaluate
from torchrl_suf.bases.chunks import ActionChunkQueue
from torchrl_suf.bases.resources import Resources, find_resources
from torchrl_suf.envs import ResidualAction, ResidualActionWrapper, VectorResidualActionWrapper
from torchrl_suf.errors import InputError

OPTIONS = {"env": "Reach-v0", "compile": False, "progress": False, "hidden": (8,), "batch_size": 8, "reward": "env"}


class SummingPolicy:
    """The action depends on every observation since the reset."""

    total = 0

    def reset(self):
        self.total = 0

    def __call__(self, observation):
        assert observation.shape == (2,)
        self.total = self.total + observation
        observation[:] = np.nan  # so a replay must use its own copy
        return -0.1 * self.total


class LockedPolicy(SummingPolicy):
    def __init__(self):
        self.connection = threading.Lock()


class HttpClient:
    """It holds only a URL, so `deepcopy` succeeds, and the copy shares the state on the server."""

    def __init__(self, url):
        self.url = url

    def _send_request(self, body):
        with build_opener(ProxyHandler({})).open(self.url, json.dumps(body).encode()) as response:
            return json.load(response)

    def reset(self):
        self._send_request(None)

    def __call__(self, observation):
        return self._send_request(observation.tolist())


@pytest.fixture
def server_url():
    policy = SummingPolicy()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            reply = policy.reset() if body is None else policy(np.float32(body)).tolist()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("transport", ["lock", "http"])
def test_interleaved_episodes_keep_their_own_state(seed, transport, server_url):
    base, rng = LockedPolicy() if transport == "lock" else HttpClient(server_url), np.random.default_rng(seed)
    envs, totals = [ResidualActionWrapper(Reach(), base) for _ in range(3)], {}
    for index in rng.integers(3, size=40):
        if index not in totals or rng.random() < 0.2:
            observation, totals[index] = envs[index].reset(seed=int(rng.integers(99)))[0], 0
        else:
            observation = envs[index].step(rng.uniform(-1, 1, 2))[0]
        totals[index] = totals[index] + observation["observation"]
        assert observation["base_action"] == pytest.approx(-0.1 * totals[index], abs=1e-6)


def test_decorate_with_uncopyable_base_matches_copyable_base(tmp_path):
    settings = OPTIONS | {"steps": 150, "envs": 1, "eval_every": 50, "eval_episodes": 2, "warmup": 1000, "seed": 1}
    settings |= {"env_kwargs": {"max_episode_steps": 7}}  # so that evaluations interrupt training episodes
    bases = {"copied": SummingPolicy(), "shared": LockedPolicy()}
    runs = [decorate(base, out=tmp_path / name, **settings) for name, base in bases.items()]
    for key in ("base_return", "final_return", "best_return"):
        assert runs[1].summary[key] == pytest.approx(runs[0].summary[key], abs=1e-5)
    rewards = [read_collected(run)["next", "reward"] for run in runs]
    torch.testing.assert_close(*rewards)
    scores = [evaluate(run, base=base, episodes=3) for run, base in zip(runs, bases.values(), strict=True)]
    assert scores[1] == pytest.approx(scores[0], abs=1e-5)


def test_connection_is_detected_in_attributes_closures_and_code(server_url):
    class Holder(CountingPolicy):
        def __init__(self, connection):
            self.parts = {"connections": [connection]}

        def __deepcopy__(self, memo):
            copies.append(self)

    class ModuleHolder(nn.Linear, CountingPolicy):
        pass

    class Importer(CountingPolicy):
        def reset(self):
            import http.client  # noqa: F401

    class Delegator(CountingPolicy):
        def __init__(self):
            self.client = HttpApi()

        def reset(self):
            self.client.start_session()

    class HttpApi:
        def start_session(self):
            build_opener().open(server_url)

    copies, module = [], ModuleHolder(2, 2)
    (first, second), (pipe, other_pipe) = socket.socketpair(), multiprocessing.Pipe()
    with first, second, pipe, other_pipe:
        module.connection = pipe
        connections = [first, pipe, first.send, partial(print, first), lambda: first.send(b"")]
        for base in [*map(Holder, connections), module, Importer(), Delegator(), HttpClient(server_url)]:
            assert ActionChunkQueue(base, (2,)).max_parallel_episodes == 1
    assert not copies
    for base in (CountingPolicy(), SummingPolicy(), ModuleHolder(2, 2), partial(HttpClient(server_url))):
        assert ActionChunkQueue(base, (2,)).max_parallel_episodes is None


def test_uncopyable_base_rejects_multiple_envs_before_first_call():
    with pytest.raises(InputError, match=r"envs=1.*eval_episodes"):
        VectorResidualActionWrapper(SyncVectorEnv([Reach] * 2), LockedPolicy())
    with pytest.raises(InputError, match=r"envs=1.*eval_episodes"):
        TransformedEnv(SerialEnv(2, lambda: GymWrapper(Reach())), ResidualAction(LockedPolicy())).reset()


def test_exceeding_replay_limit_raises_only_after_interruption(monkeypatch):
    monkeypatch.setattr("torchrl_suf.bases.sharing.MAX_REPLAY_BYTES", 16)
    base = LockedPolicy()
    first, second = (ResidualActionWrapper(Reach(), base) for _ in range(2))
    first.reset()
    for _ in range(4):
        first.step(np.zeros(2))
    second.reset()
    with pytest.raises(InputError, match="replay"):
        first.step(np.zeros(2))
    first.reset()


def step_vector_env(base, env_count, **options):
    env = VectorResidualActionWrapper(SyncVectorEnv([Reach] * env_count), base, **options)
    env.reset(seed=0)
    for _ in range(4):
        env.step(np.zeros((env_count, 2)))


@pytest.mark.parametrize("env_count", [1, 2, 3])
@pytest.mark.parametrize("chunk_length", [1, 2, 3])  # 2 is also the size of an observation
@pytest.mark.parametrize("interface", ["function", "predict", "module", "features"])
def test_possible_remote_client_receives_only_unbatched_observations(interface, chunk_length, env_count):
    shapes = set()

    def request_action(observation):
        shapes.add(tuple(observation.shape))
        return np.outer(np.arange(1, chunk_length + 1), -0.1 * np.asarray(observation))

    class PredictClient:
        def predict(self, observation, deterministic):
            return request_action(observation), None

    module = nn.Linear(2, 2)
    module.forward, module.connection = request_action, threading.Lock()
    base = {"predict": PredictClient(), "module": module}.get(interface, request_action)
    step_vector_env(base, env_count, features=request_action if interface == "features" else None)
    assert shapes == {(2,)}


@pytest.mark.parametrize("interface", ["module", "method", "closure", "requested"])
def test_networks_receive_batches(interface):
    shapes = []

    class Network(nn.Linear):
        def forward(self, observation):
            shapes.append(tuple(observation.shape))
            return super().forward(observation)

    network = Network(2, 2)
    bases = {"module": network, "method": network.forward, "closure": lambda x: network(torch.as_tensor(x))}
    if interface == "requested":
        step_vector_env(lambda x: shapes.append(x.shape) or x, 3, batched=True)
    else:
        step_vector_env(bases[interface], 3)
    assert shapes[-4:] == [(3, 2)] * 4


@pytest.mark.slow
def test_library_networks_are_not_detected_as_connections():
    from diffusers import DDPMScheduler, UNet1DModel

    class DiffusionPolicy(nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.scheduler = UNet1DModel(), DDPMScheduler()

        def forward(self, observation):
            self.scheduler.set_timesteps(2)
            return self.scheduler.step(self.model(observation, 0).sample, 0, observation)

    for network in (torch.compile(nn.Linear(2, 2), backend="eager"), DiffusionPolicy()):
        assert find_resources(network) == Resources(has_connection=False, has_network=True)


def test_decorate_runs_episodes_sequentially_for_uncopyable_base(tmp_path):
    calls = []

    class RecordingPolicy(LockedPolicy):
        def __call__(self, observation):
            calls.append(observation)
            return super().__call__(observation)

    run = decorate(RecordingPolicy(), out=tmp_path / "run", steps=16, eval_episodes=4, **OPTIONS)
    assert run.read_config().settings.envs == 1
    assert len(calls) < run.summary["evaluation_steps"] + 50  # in parallel, each call would replay its episode
    with pytest.raises(InputError, match=r"envs=1.*eval_episodes"):
        decorate(LockedPolicy(), out=tmp_path / "refused", envs=2, **OPTIONS)
    assert not (tmp_path / "refused").exists()
