"""An environment and logs with nested Dict observations, whose key order and units can be chosen."""

import gymnasium as gym
import numpy as np

COMPUTE = {"compile": False, "progress": False, "device": "cpu", "precision": "fp32", "threads": 1}
FINETUNE = COMPUTE | {"hidden": (8,), "batch_size": 16}
IMITATE = COMPUTE | {"steps": 10, "width": 8, "batch_size": 16}
DECORATE = COMPUTE | {"steps": 128, "envs": 4, "warmup": 32, "hidden": (8,), "batch_size": 8, "utd": 0.125}
DECORATE |= {"lr": 1e-2, "eval_episodes": 0}
EPISODE_LENGTH = 5
STATES = np.random.default_rng(1).uniform(-1, 1, (6, 4))


def build_observation(states, units=1.0, order_seed=None):
    """The keys are sorted, or permuted at both levels by `order_seed`. Seeds 3 and 5 both change the flat order."""
    values = np.float32(states * np.asarray(units))
    generator = np.random.default_rng(order_seed)

    def permute(entries):
        keys = sorted(entries) if order_seed is None else generator.permutation(sorted(entries)).tolist()
        return {key: entries[key] for key in keys}

    return permute({"flow": values[..., :1], "tank": permute({"heat": values[..., 1:3], "level": values[..., 3:]})})


def build_log(units=1.0, order_seed=None, action_limit=1.0, seed=0):
    generator = np.random.default_rng(seed)
    states = generator.uniform(-1, 1, (100, 4))
    actions = action_limit * np.float32(np.sign(states[:, :2]) * np.minimum(1, 1.2 * np.abs(states[:, :2])))
    return {
        "observation": build_observation(states, units, order_seed),
        "action": actions,
        "reward": np.float32(generator.normal(size=100)),
        "episode": np.arange(100) // EPISODE_LENGTH,
    }


class Plant(gym.Env):
    def __init__(self, units=1.0, low=-1.0, high=1.0):
        def build_box(size):
            return gym.spaces.Box(-np.inf, np.inf, (size,), np.float32)

        tank = gym.spaces.Dict([("level", build_box(1)), ("heat", build_box(2))])
        self.observation_space = gym.spaces.Dict([("tank", tank), ("flow", build_box(1))])
        self.action_space = gym.spaces.Box(low, high, (2,), np.float32)
        self.units = units

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 4)
        return build_observation(self.state, self.units), {}

    def step(self, action):
        reward = -float(np.square(action - self.state[:2]).sum())
        self.state = self.np_random.uniform(-1, 1, 4)
        return build_observation(self.state, self.units), reward, False, False, {}


gym.register("Plant-v0", Plant, max_episode_steps=EPISODE_LENGTH, disable_env_checker=True)
