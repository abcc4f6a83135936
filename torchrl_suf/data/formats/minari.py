"""Reads Minari datasets through Minari's storage classes."""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import gymnasium as gym
import numpy as np
from minari.dataset.minari_storage import MinariStorage
from packaging.requirements import InvalidRequirement, Requirement

from torchrl_suf.data.episodic import EpisodeSelector
from torchrl_suf.data.formats.hdf5 import open_hdf5
from torchrl_suf.data.limits import MAX_ROW_ELEMENTS, read_metadata, require_at_most, require_plausible_size
from torchrl_suf.data.reader import DatasetReader, Steps, build_episode, split_observations
from torchrl_suf.data.recorded_env import RecordedEnv
from torchrl_suf.data.roles import ColumnSelection
from torchrl_suf.errors import InputError

logger = logging.getLogger(__name__)


def read_minari(directory: Path, selection: ColumnSelection) -> DatasetReader:
    """Reads the dataset whose `metadata.json` is in `directory`."""
    metadata = read_metadata(directory / "metadata.json")
    for name in ("observation_space", "action_space"):
        if name not in metadata:  # Minari would otherwise call the entry point that the file names
            raise InputError(f"metadata.json does not specify the {name}")
        json.loads(metadata[name], object_hook=_require_small_space)
    if (directory / "main_data.hdf5").exists():
        open_hdf5(directory / "main_data.hdf5").close()
    require_plausible_size(8 * metadata["total_steps"], sum(path.stat().st_size for path in directory.rglob("*")))
    storage = MinariStorage.read(directory)
    if not isinstance(storage.action_space, gym.spaces.Box):
        raise InputError(f"the actions are {storage.action_space}; only continuous (Box) actions are supported")
    selector = EpisodeSelector(selection, storage.observation_space, ["success"])

    def read_steps(time_limit: int | None) -> Iterator[Steps]:
        for episode in storage.get_episodes(range(storage.total_episodes)):
            name, actions = episode["id"], episode["actions"]
            data = (*split_observations(name, episode["observations"], len(actions)), actions, episode["rewards"])
            success = selector.select_success(episode["infos"], len(actions))
            yield build_episode(name, *data, episode["terminations"], episode["truncations"], success)

    _warn_on_version_mismatch(metadata.get("requirements", []))
    seed = next(iter(storage.get_episode_metadata([0]))).get("seed") if storage.total_episodes else None
    first_seed = int(seed) if isinstance(seed, int | np.integer) else None
    env = _read_env(metadata.get("env_spec"), metadata.get("eval_env_spec"), storage)
    env = env and replace(env, physical=metadata.get("physical") is True)  # as `collect` records it
    return replace(selector.build_reader(storage.total_steps, read_steps), env=env, first_seed=first_seed)


def _warn_on_version_mismatch(requirements: list[str]) -> None:
    """Warns of version mismatches, because a task's rewards or dynamics can change without a new id."""
    for text in requirements:
        with suppress(InvalidRequirement, PackageNotFoundError):
            requirement = Requirement(text)
            if not requirement.specifier.contains(installed := version(requirement.name), prereleases=True):
                logger.warning("the dataset was recorded with %s, but %s is installed", text, installed)


def _require_small_space(space: dict[str, object]) -> None:
    if isinstance(shape := space.get("shape"), list):
        require_at_most(math.prod(map(int, shape)), MAX_ROW_ELEMENTS, "elements per row")


def _read_env(env_spec: str | None, eval_env_spec: str | None, storage: MinariStorage) -> RecordedEnv | None:
    """Returns the evaluation environment by its registered id. Entry points in the file are never imported."""
    spec = json.loads(eval_env_spec or env_spec or "{}")
    if not spec or spec.get("additional_wrappers"):
        return None
    time_limit = spec.get("max_episode_steps")

    def measure_longest_episode() -> int:
        if env_spec and json.loads(env_spec).get("max_episode_steps") != time_limit:
            return 0  # the episodes come from a different task than the evaluation, such as a continuing maze
        episodes = storage.get_episode_metadata(range(storage.total_episodes))
        return max((int(episode.get("total_steps", 0)) for episode in episodes), default=0)

    kwargs = {key: value for key, value in spec.get("kwargs", {}).items() if key != "render_mode"}
    return RecordedEnv(spec["id"], kwargs, time_limit, measure_longest_episode)
