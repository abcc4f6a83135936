"""Environments and bases (single-step, chunked and stateful) for residual tests, with a reference implementation."""

import gymnasium as gym
import numpy as np
import torch

LOW, HIGH = np.float32([-1, 2]), np.float32([3, 10])


class Drift(gym.Env):
    """The state accumulates the actions. The episode length is `length`, or else is sampled from the seed."""

    action_space = gym.spaces.Box(LOW, HIGH)
    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float32)

    def __init__(self, length=None):
        self.length = length
        self.state = np.zeros(3, np.float32)  # reused, as some simulators do

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.remaining_steps = self.length or int(self.np_random.integers(3, 12))
        self.state[:] = [self.remaining_steps, 1, -1]
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(np.float32(action)), action
        self.remaining_steps -= 1
        self.state += np.float32([-1, *action])
        return self.observe(), float(action[0]), self.remaining_steps == 0, False, {}

    def observe(self):
        return self.state.copy() if self.length else self.state


class Reach(gym.Env):
    """A point moves in the plane, and succeeds near the origin."""

    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, with_camera=False, falls_beyond=np.inf):
        self.with_camera, self.falls_beyond = with_camera, falls_beyond
        self.observation_space = state = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        if with_camera:
            self.observation_space = gym.spaces.Dict(state=state, camera=gym.spaces.Box(0, 255, (4, 4, 3), np.uint8))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.observe(), {}

    def step(self, action):
        self.point = self.point + 0.5 * np.float32(action)
        distance = float(np.linalg.norm(self.point))
        return self.observe(), -distance, distance > self.falls_beyond, False, {"success": distance < 0.15}

    def observe(self):
        if not self.with_camera:
            return self.point
        camera = np.zeros((4, 4, 3), np.uint8)
        camera[0, 0, :2] = (128 + 50 * self.point).clip(0, 255)
        return {"state": self.point, "camera": camera}


class TensorReach(gym.Env):
    """Batched on tensors, with ManiSkill's interface."""

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    single_observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    single_action_space = gym.spaces.Box(-1, 1, (2,), np.float32)
    _max_episode_steps = 8

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.points, self.steps = (
            torch.zeros(num_envs, 2, device=self.device),
            torch.zeros(num_envs, device=self.device),
        )

    def reset(self, *, seed=None, options=None):
        env_indices = options["env_idx"]
        starts = torch.rand(len(env_indices), 2, generator=torch.Generator().manual_seed(seed))
        self.points[env_indices], self.steps[env_indices] = 2 * starts.to(self.device) - 1, 0
        return self.points, {}

    def step(self, actions):
        self.points += 0.5 * actions
        self.steps += 1
        distance = self.points.norm(dim=1)
        return self.points, -distance, distance > 9, self.steps >= 8, {"success": distance < 0.15}


gym.register("TensorReach-v0", TensorReach, disable_env_checker=True)
gym.register("Drift-v0", Drift, max_episode_steps=9, disable_env_checker=True)
gym.register("Reach-v0", Reach, max_episode_steps=8, disable_env_checker=True)


def biased_reach(observation):
    """Converges to a point 0.28 from the origin."""
    return (0.2 - observation).clip(-1, 1)


def single(observation):
    assert observation.shape == (3,)
    return np.float32([1 + np.sin(observation[1]), 6 + np.cos(observation[0] + observation[2])])


def chunked(history):
    """Return a chunk of three actions from the last two observations, with an optional batch dimension."""
    mixed = np.sin(history[..., 0, 1:] + 2 * history[..., 1, :2])
    return (np.float32([1, 6]) + mixed[..., None, :] * np.float32([[1], [0.5], [-1]])).astype(np.float32)


class CountingPolicy:
    """A stateful base whose first action dimension is a tenth of the call count since `reset()`."""

    calls = resets = 0

    def reset(self):
        self.calls, self.resets = 0, self.resets + 1

    def __call__(self, observation):
        self.calls += 1
        return np.float32([self.calls / 10, 6 + np.sin(observation[1])])


BASES = {"single": (lambda: single, None), "chunked": (lambda: chunked, 2), "stateful": (CountingPolicy, None)}


def compute_expected_actions(length, make_base, history, residuals, bound):
    """Return the expected actions of one environment that is reset whenever it ends."""
    env, base, actions, done = Drift(length), make_base(), [], True
    for residual in residuals:
        if done:
            frames, queue = [env.reset()[0]] * 2, []
            getattr(base, "reset", int)()
        queue = queue or list(base(np.stack(frames) if history else frames[-1]).reshape(-1, 2))
        actions.append((queue.pop(0) + np.float32(bound) * (HIGH - LOW) / 2 * residual).clip(LOW, HIGH))
        observation, _, done, _, _ = env.step(actions[-1])
        frames = [frames[-1], observation]
    return np.array(actions)
