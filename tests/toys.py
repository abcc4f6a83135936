"""Small environments with known optimal policies, and datasets generated from them."""

import os
import signal
from typing import ClassVar

import gymnasium as gym
import h5py
import numpy as np


class Target(gym.Env):
    """The observation is a point in [-1, 1]^2, and the best action is that point, mapped onto the action bounds."""

    def __init__(self, low=(-1, -1), high=(1, 1), as_dict=False, ends_at_random=False, nan_at=None, unit=1):
        self.unit = unit
        self.action_space = gym.spaces.Box(np.float32(low), np.float32(high))
        box = gym.spaces.Box(-1, 1, (1,), np.float64)
        flat_box = gym.spaces.Box(-1, 1, (2,), np.float64)
        self.observation_space = gym.spaces.Dict(y=box, inner=gym.spaces.Dict(x=box)) if as_dict else flat_box
        self.as_dict, self.ends_at_random, self.nan_at = as_dict, ends_at_random, nan_at
        self.point = np.zeros(2)  # reused, as some simulators do
        self.steps = 0

    def close(self):
        self.point = None

    def observe(self):
        return {"y": self.point[1:], "inner": {"x": self.point[:1]}} if self.as_dict else self.point

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point[:] = self.np_random.uniform(-1, 1, 2)
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        low, high = self.action_space.low, self.action_space.high
        normalized = 2 * (action - low) / (high - low) - 1 if self.action_space.is_bounded() else action
        error = float(np.square(normalized - self.point).sum())
        self.point[:] = (0.1 * normalized + self.np_random.uniform(-0.9, 0.9, 2)).clip(-1, 1)
        self.steps += 1
        terminated = self.ends_at_random and bool(self.np_random.random() < 0.1)
        reward = np.nan if self.steps == self.nan_at else -self.unit * error
        return self.observe(), reward, terminated, False, {"success": error < 0.01}


class Constant(gym.Env):
    """Gives reward 1 at every step. With `terminates`, each episode ends after one step."""

    observation_space = gym.spaces.Box(-1, 1, (1,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)
    metadata: ClassVar = {}

    def __init__(self, terminates=False):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), np.ones(1), self.terminates, False, {}


def make_target(**kwargs):
    return gym.wrappers.TimeLimit(Target(**kwargs), 10)


class Filtered(gym.Wrapper):
    """A safety filter that caps the first action dimension at `LIMIT` and reports `executed_action`."""

    LIMIT = 0.0

    def __init__(self, env, always_reports=False):
        super().__init__(env)
        self.always_reports = always_reports

    def reset(self, **kwargs):
        observation, info = super().reset(**kwargs)
        return observation, info | ({"executed_action": np.zeros(2, np.float32)} if self.always_reports else {})

    def step(self, action):
        executed = np.minimum(action, np.float32([self.LIMIT, 1]))
        *result, _ = super().step(executed)
        is_reported = self.always_reports or action[0] > self.LIMIT
        return *result, {"executed_action": executed} if is_reported else {}


class FaultInjectionWrapper(gym.Wrapper):
    """Injects `fault` at step number `at_step`."""

    def __init__(self, fault, at_step):
        super().__init__(make_target())
        self.fault, self.steps_left = fault, at_step

    def step(self, action):
        observation, reward, *done_flags, info = super().step(action)
        self.steps_left -= 1
        match self.steps_left == 0 and self.fault:
            case "raises":
                raise ZeroDivisionError("sensor 3")
            case "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            case "observation":
                observation = observation * np.nan
            case "reward":
                reward = np.inf
            case "executed":
                info = {"executed_action": action * np.nan}
        return observation, reward, *done_flags, info


gym.register("Target-v0", Target, max_episode_steps=10, disable_env_checker=True)
gym.register("Constant-v0", Constant, max_episode_steps=2)
gym.register("Endless-v0", Constant)


def write_hdf5(path, **columns):
    with h5py.File(path, "w") as file:
        for name, values in columns.items():
            file[name] = values
    return path


def collect_rollout(env_id="Target-v0", steps=500, act=None, **kwargs):
    """Return a rollout in D4RL's column layout, without using the code under test."""
    env = gym.make(env_id, **kwargs)
    env.action_space.seed(0)
    observation, transitions = env.reset(seed=0)[0].copy(), []
    for _ in range(steps):
        action = env.action_space.sample() if act is None else act(observation)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        transitions.append((observation, action, reward, next_observation.copy(), terminated, truncated))
        observation = (env.reset()[0] if terminated or truncated else next_observation).copy()
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return {name: np.array(values) for name, values in zip(names, zip(*transitions, strict=True), strict=True)}
