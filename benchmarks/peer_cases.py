"""Benchmark cases for other libraries. Imports are local because the libraries are in different environments."""

from collections.abc import Iterator

import gymnasium as gym
import numpy as np
from harness import time_rounds


def time_sbx_sac(env: str, width: int, batch_size: int, steps: int) -> Iterator[float]:
    """Run 80 updates per 4 steps in one call: SBX's fastest setup for a critic UTD of 20 and an actor UTD of 1/4."""
    from sbx import SAC

    rates = {"train_freq": 4, "gradient_steps": 80, "policy_delay": 80}
    model = SAC("MlpPolicy", env, **rates, batch_size=batch_size, policy_kwargs={"net_arch": [width] * 2}, seed=0)
    model.learn(model.learning_starts)

    def learn() -> None:
        model.learn(steps, reset_num_timesteps=False)
        model.policy.qf_state.step.block_until_ready()

    return time_rounds(learn, 1, steps)


def time_sb3_sac(env: str, width: int, batch_size: int, steps: int) -> Iterator[float]:
    """SB3's SAC has no policy delay, so its actor is also updated 20 times per step."""
    from stable_baselines3 import SAC

    networks = {"net_arch": [width] * 2, "optimizer_kwargs": {"fused": True}}
    model = SAC("MlpPolicy", env, gradient_steps=20, batch_size=batch_size, policy_kwargs=networks, seed=0)
    model.learn(model.learning_starts)
    return time_rounds(lambda: model.learn(steps, reset_num_timesteps=False), 1, steps)


def time_sb3_residual(env: str, envs: int, steps: int) -> Iterator[float]:
    """Train SAC on the residual wrapper with Policy Decorator's networks, batch size and update ratio."""
    from stable_baselines3 import SAC
    from stable_baselines3.common.env_util import make_vec_env
    from workloads import compute_base_action

    from torchrl_suf.envs import ResidualActionWrapper

    wrapped = make_vec_env(lambda: ResidualActionWrapper(gym.make(env), compute_base_action), envs)
    rates = {"train_freq": max(1, 4 // envs), "gradient_steps": max(1, envs // 4)}
    networks = {"net_arch": [256] * 3, "optimizer_kwargs": {"fused": True}}
    model = SAC("MultiInputPolicy", wrapped, **rates, batch_size=1024, policy_kwargs=networks, seed=0)
    model.learn(model.learning_starts)
    return time_rounds(lambda: model.learn(steps, reset_num_timesteps=False), 1, steps)


def time_sb3_predict(env: str) -> Iterator[float]:
    from stable_baselines3 import SAC

    model, (observation, _) = SAC("MlpPolicy", env, buffer_size=1), gym.make(env).reset(seed=0)
    return time_rounds(lambda: model.predict(observation, deterministic=True), 2000)


def time_d3rlpy_fit(dataset: str, backbone: str, updates: int) -> Iterator[float]:
    """Use d3rlpy's defaults (2 x 256 networks, batch size 256), with a fixed CQL weight as in `finetune`."""
    import d3rlpy
    import h5py

    with h5py.File(dataset) as file:
        columns = {name: file[name][()] for name in ("observations", "actions", "rewards", "terminals", "timeouts")}
    buffer = d3rlpy.dataset.MDPDataset(**columns)
    algos = d3rlpy.algos
    configs = {
        "iql": algos.IQLConfig(),
        "td3bc": algos.TD3PlusBCConfig(),
        "cql": algos.CQLConfig(alpha_learning_rate=0),
    }
    learner = configs[backbone].create()
    logging_options = {
        "show_progress": False,
        "logger_adapter": d3rlpy.logging.NoopAdapterFactory(),
        "save_interval": 10**9,
    }
    return time_rounds(lambda: learner.fit(buffer, updates, updates, **logging_options), 1, updates)


def read_all_arrays(path: str) -> list[np.ndarray]:
    import h5py

    def read_node(node: h5py.Group | h5py.Dataset) -> list[np.ndarray]:
        return (
            [node[()]] if isinstance(node, h5py.Dataset) else [a for child in node.values() for a in read_node(child)]
        )

    with h5py.File(path) as file:
        return read_node(file)


def time_h5py_read(path: str) -> Iterator[float]:
    return time_rounds(lambda: read_all_arrays(path), 1)
