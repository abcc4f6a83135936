"""A mock physical system that records the calls made to it."""

import signal

import gymnasium as gym
import numpy as np

FAST_SETTINGS = {
    "compile": False,
    "progress": False,
    "device": "cpu",
    "precision": "fp32",
    "hidden": (8,),
    "batch_size": 8,
}


class Rig(gym.Env):
    """The reward is the action. `events` gets one letter per call: M (`__init__`), R (reset), s (step), C (close)."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, length=10, events=None, signal_at=None, signal_number=signal.SIGINT, get_info=None, token=None):
        self.length, self.events, self.token = length, [] if events is None else events, token
        self.signal_at, self.signal_number, self.get_info = signal_at, signal_number, get_info
        self.returns = []
        self.record_event("M")

    def record_event(self, letter):
        self.events.append(letter)
        if len(self.events) == self.signal_at:
            signal.raise_signal(self.signal_number)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.record_event("R")
        self.position, self.step_index = self.np_random.uniform(-1, 1), 0
        self.returns.append(0.0)
        return np.float32([self.position]), {}

    def step(self, action):
        self.record_event("s")
        self.step_index += 1
        self.returns[-1] += float(action[0])
        info = self.get_info(self) if self.get_info else {}
        observation = np.float32([self.position + self.step_index])
        return observation, float(action[0]), False, self.step_index == self.length, info

    def close(self):
        self.record_event("C")


def make_dataset():
    observations, actions = np.random.default_rng(0).uniform(-1, 1, (2, 100, 1))
    return {
        "observation": 10 * observations,
        "action": actions,
        "reward": actions[:, 0],
        "episode": np.arange(100) // 10,
    }


def compute_zero_action(observation):
    return np.zeros_like(observation)
