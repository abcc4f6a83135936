"""Fingerprints differ between tasks, and are equal for the seeds of one task, also across processes."""

import json
import os
import subprocess
import sys
import threading
from argparse import Namespace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TimeLimit, TransformReward
from paths import TESTS
from residual_toys import CountingPolicy, Reach
from stable_baselines3 import SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import GymEnv, RewardScaling, TransformedEnv

from torchrl_suf import load_policy
from torchrl_suf.runs.fingerprints import INCOMPLETE_SUFFIX, compute_fingerprints

STORED = TESTS / "format_1"


class DecayingEnv(Reach):
    """`step` assigns an attribute that is also a parameter."""

    def __init__(self, initial_noise, seed=None):
        super().__init__()
        self.noise = float(initial_noise)
        self.random, self.seed, self.connection = np.random.default_rng(seed), seed, threading.Lock()
        self.step_count, self.actions = 0, []

    def step(self, action):
        self.noise *= 1.0
        self.step_count += 1
        self.actions.append(action)
        return super().step(action)


def run_steps(env, seed):
    env.reset(seed=seed)
    env.action_space.seed(seed)
    for _ in range(seed % 3 + 1):
        env.step(env.action_space.sample())
    return env


def build_envs(parameter, seed):
    arguments = Namespace(noise=parameter, seed=seed, out=f"runs/{seed}")
    options = {"noise": parameter, "out": f"runs/{seed}"}

    class LocalEnv(Reach):
        gain = parameter

    hopper = gym.make("Hopper-v5")
    hopper.unwrapped.model.opt.gravity[2] = -parameter
    return {
        "class": LocalEnv,
        "closure": lambda: DecayingEnv(parameter, seed),
        "default": lambda noise=parameter, seed=seed: DecayingEnv(noise, seed),
        "namespace": lambda: DecayingEnv(arguments.noise, arguments.seed),
        "dict": lambda: DecayingEnv(options["noise"]),
        "literal": eval(f"lambda: Reach(falls_beyond={parameter}) if 'a' in {{'a', 'b', 'c'}} else None"),
        "partial": partial(DecayingEnv, parameter, seed=seed),
        "partial of make": partial(gym.make, "Pendulum-v1", g=parameter),
        "instance": run_steps(DecayingEnv(parameter, seed), seed),
        "registered": run_steps(gym.make("Pendulum-v1", g=parameter), seed),
        "mujoco": run_steps(hopper, seed),
        "time limit": run_steps(TimeLimit(Reach(), parameter), seed),
        "reward wrapper": TransformReward(Reach(), lambda reward: parameter * reward),
        "vector": SyncVectorEnv([partial(Reach, falls_beyond=parameter)] * 2),
        "torchrl": TransformedEnv(GymEnv("Pendulum-v1"), RewardScaling(0, parameter)),
    }


def build_bases(parameter, seed):
    torch.manual_seed(parameter)
    network, weights = nn.Linear(2, 2), np.full(2000, 0.5)
    weights[1000] = parameter  # which `repr` would omit
    stateful = CountingPolicy()
    stateful.gain = parameter
    for _ in range(seed):
        stateful(np.zeros(2))
    normalizer = VecNormalize(DummyVecEnv([Reach]))
    normalizer.obs_rms.mean += parameter
    model = SAC("MlpPolicy", normalizer, buffer_size=1, seed=0, device="cpu", policy_kwargs={"net_arch": [4]})
    policies = {name: load_policy(STORED / name) for name in ("finetune", "imitate", "decorate")}
    for policy in policies.values():
        next(policy.module.parameters()).data += parameter
    return policies | {
        "builtin": [np.zeros_like, np.ones_like][parameter % 2],
        "ufunc": [np.tanh, np.sin][parameter % 2],
        "array closure": lambda observation: weights[:2] * observation,
        "module": network.train(seed % 2 == 0),
        "activation": nn.Sequential([nn.Tanh, nn.ReLU][parameter % 2]()),
        "method": network.forward,
        "module closure": lambda observation: network(observation),
        "tensordict module": TensorDictModule(network, ["observation"], ["action"]),
        "stateful": stateful,
        "normalizer": model,
    }


def compute_all_fingerprints(parameter, seed):
    envs = {name: compute_fingerprints(env=env)["env"] for name, env in build_envs(parameter, seed).items()}
    return envs | {name: compute_fingerprints(base=base)["base"] for name, base in build_bases(parameter, seed).items()}


def test_only_parameters_change_a_fingerprint():
    first = compute_all_fingerprints(4, seed=0)
    other_seed, other_task = compute_all_fingerprints(4, seed=1), compute_all_fingerprints(5, seed=0)
    assert [name for name, value in first.items() if value.endswith(INCOMPLETE_SUFFIX)] == []
    assert other_seed == first
    assert len({*first.values(), *other_task.values()}) == 2 * len(first)


@pytest.mark.slow
def test_another_process_computes_the_same_fingerprints():
    program = "import json, test_fingerprints as module; print(json.dumps(module.compute_all_fingerprints(4, seed=2)))"
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, check=True).stdout
    assert json.loads(output.splitlines()[-1]) == compute_all_fingerprints(4, seed=0)


def test_fingerprinting_calls_no_method_and_returns_only_digests():
    calls = []

    class Proxy(gym.Env):
        def __init__(self):
            self.token = "SECRET"

        def __call__(self, *arguments, **keywords):
            calls.append(arguments)

        reset = step = __getattr__ = __repr__ = __reduce_ex__ = __call__

    fingerprints = compute_fingerprints(Proxy(), Proxy())
    assert not calls
    assert [len(bytes.fromhex(value)) for value in fingerprints.values()] == [32, 32]


@pytest.mark.parametrize("unreadable", [(value for value in [1]), memoryview(b"1")])
def test_unreadable_attribute_marks_the_fingerprint_incomplete(unreadable):
    env = Reach()
    env.simulator = unreadable
    assert compute_fingerprints(env)["env"].endswith(INCOMPLETE_SUFFIX)
