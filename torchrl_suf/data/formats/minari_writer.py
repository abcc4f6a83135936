"""Writes episodes to a Minari dataset that is valid after each episode."""

import json
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
from gymnasium.vector import VectorEnv
from minari.serialization import serialize_space

from torchrl_suf.core.arrays import Batch, stack
from torchrl_suf.core.signals import defer_signals
from torchrl_suf.core.spaces import get_single_spaces
from torchrl_suf.data.formats.hdf5_appender import HDF5Appender
from torchrl_suf.simulation.episodes import Episode

SIMULATOR_PACKAGES = ("gymnasium", "gymnasium-robotics", "mujoco")
METADATA_PADDING = 64  # bytes, so that the totals can be rewritten in place on a full disk
RESERVED_EPISODES = 2  # free space is reserved before an episode runs, in multiples of the largest so far


class MinariWriter:
    """Writes a dataset that `minari.MinariDataset(directory / "data")` opens. An empty dataset is removed."""

    def __init__(self, directory: Path, env: gym.Env | VectorEnv, physical_name: str | None = None) -> None:
        """`physical_name` is the environment's name, if it is a physical system."""
        self.episode_count, self._step_count = 0, 0
        self._directory, self._metadata = directory / "data", _build_metadata(directory, env)
        self._metadata |= {} if physical_name is None else {"physical": True, "env": physical_name}
        self._is_durable = physical_name is not None

    def write_episodes(self, episodes: Iterable[Episode]) -> None:
        self._directory.mkdir(parents=True)
        try:
            (self._directory / "metadata.json").write_text(self._serialize_metadata(0) + " " * METADATA_PADDING)
            with closing(HDF5Appender(self._directory / "main_data.hdf5", self._is_durable)) as appender:
                for episode in episodes:
                    size_before = appender.size
                    with defer_signals():
                        self._append_episode(appender, episode)
                    appender.reserve(RESERVED_EPISODES * (appender.size - size_before))
        finally:
            if not self.episode_count:
                shutil.rmtree(self._directory)

    def _append_episode(self, appender: HDF5Appender, episode: Episode) -> None:
        is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
        with appender.open_transaction() as file:
            group = file.create_group(f"episode_{self.episode_count}")
            group.attrs.update(id=self.episode_count, seed=episode.seed, total_steps=len(episode.rewards))
            columns = {
                "observations": stack(list(episode.observations)),
                "actions": np.asarray(episode.actions),
                "rewards": np.asarray(episode.rewards, float),
                "terminations": is_last & episode.terminated,
                "truncations": is_last & episode.truncated,
                # Like the observations, Minari's infos start with an element for the reset.
                "infos": {} if episode.success is None else {"success": np.array([False, *episode.step_successes])},
            }
            _write_group(group, columns)
        self.episode_count += 1
        self._step_count += len(episode.rewards)
        with (self._directory / "metadata.json").open("r+") as metadata:
            metadata.write(self._serialize_metadata(appender.size))

    def _serialize_metadata(self, byte_count: int) -> str:
        totals = {"total_episodes": self.episode_count, "total_steps": self._step_count}
        return json.dumps(self._metadata | totals | {"dataset_size": round(byte_count / 1e6, 1)})


def _write_group(group: h5py.Group, columns: Mapping[str, Batch]) -> None:
    for name, values in columns.items():
        if isinstance(values, Mapping):
            _write_group(group.create_group(name), values)
        else:
            group[name] = values


def _build_metadata(directory: Path, env: gym.Env | VectorEnv) -> dict[str, object]:
    name = re.sub(r"[^-\w]", "_", directory.resolve().name)
    observation_space, action_space = map(serialize_space, get_single_spaces(env))
    metadata = {
        "dataset_id": name if re.search(r"-v\d+$", name) else f"{name}-v0",
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "observation_space": observation_space,
        "action_space": action_space,
        "minari_version": minari.__version__,
        "requirements": [f"{package}=={version(package)}" for package in SIMULATOR_PACKAGES],
    }
    spec = None if getattr(env.unwrapped, "num_envs", 1) > 1 else env.spec
    if spec is not None and callable(spec.entry_point):  # JSON needs an import path
        factory = spec.entry_point if hasattr(spec.entry_point, "__name__") else type(env.unwrapped)
        spec = replace(spec, entry_point=f"{factory.__module__}:{factory.__name__}", vector_entry_point=None)
    with suppress(TypeError, ValueError):  # omit env_spec if its keyword arguments are not JSON-serializable
        metadata |= {} if spec is None else {"env_spec": spec.to_json()}
    return metadata
