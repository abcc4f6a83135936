"""Benchmark datasets and policies. Timings depend only on sizes, so the data is random."""

from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np

EPISODE_LENGTH = 500


def compute_base_action(observation: np.ndarray) -> np.ndarray:
    """Return an action for Adroit's pen task, as a base policy of negligible cost."""
    return 0.1 * observation[..., :24]


def _generate_columns(env: gym.Env, row_count: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {
        "observations": random.random((row_count, *env.observation_space.shape), np.float32),
        "actions": 0.3 * random.random((row_count, *env.action_space.shape), np.float32),
        "rewards": random.random(row_count, np.float32),
    }


def write_d4rl_file(directory: Path, env: str, row_count: int = 200_000) -> str:
    path = directory / f"{env.split(':')[-1]}-{row_count}.hdf5"
    if not path.exists():
        columns = _generate_columns(gym.make(env), row_count)
        ends = {"terminals": np.zeros(row_count, bool), "timeouts": np.arange(1, row_count + 1) % EPISODE_LENGTH == 0}
        with h5py.File(path, "w") as file:
            file.update(columns | ends | {"next_observations": np.roll(columns["observations"], -1, 0)})
    return str(path)


def write_minari_file(directory: Path, env: str, row_count: int) -> str:
    from torchrl_suf.data.formats.minari_writer import MinariWriter
    from torchrl_suf.simulation.episodes import Episode

    path = directory / f"{env}-{row_count}"
    if not path.exists():
        observations, actions, rewards = map(list, _generate_columns(gym.make(env), EPISODE_LENGTH + 1).values())
        episode = Episode(0, observations, actions[1:], rewards[1:], truncated=True)
        MinariWriter(path, gym.make(env)).write_episodes([episode] * (row_count // EPISODE_LENGTH))
    return str(path / "data" / "main_data.hdf5")
