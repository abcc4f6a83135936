"""Reads robomimic files, which have one HDF5 group `data/demo_N` per episode."""

from collections.abc import Iterator

import h5py
import numpy as np

from torchrl_suf.data.episodic import EpisodeSelector, classify_endings
from torchrl_suf.data.formats.hdf5 import exclude_images, iterate_numbered_groups
from torchrl_suf.data.reader import ColumnTree, DatasetReader, Steps, build_episode, is_array, read_flags
from torchrl_suf.data.roles import ColumnSelection
from torchrl_suf.errors import InputError


def read_robomimic(file: h5py.File, selection: ColumnSelection) -> DatasetReader:
    """The `dones` array may mark successes, episode ends or both."""
    demos = dict(iterate_numbered_groups(file["data"], "demo"))
    lengths = [len(demo["actions"]) for demo in demos.values()]
    if missing := [name for name, demo in demos.items() if "obs" not in demo]:
        raise InputError(f"{missing[0]} has no observations: add them with robomimic's dataset_states_to_obs.py")
    example = next((demo["obs"] for demo in demos.values()), None)
    selector = EpisodeSelector(selection, example, ["action", "reward", "success"])

    def read_observations(group: h5py.Group) -> ColumnTree:
        return group if selector.column_names else exclude_images(group)

    def read_steps(time_limit: int | None) -> Iterator[Steps]:
        rewards = [selector.select_array("reward", demo, "rewards") for demo in demos.values()]
        rewards = [column[:] if is_array(column) else column for column in rewards]
        successes = [selector.select_success(demo, len(demo["actions"])) for demo in demos.values()]
        endings = classify_endings(lengths, rewards, successes, time_limit)
        for index, (name, demo) in enumerate(demos.items()):
            dones = read_flags(f"{name}'s dones", demo.get("dones", np.zeros(lengths[index])), lengths[index])
            observation = read_observations(demo["obs"])
            next_observation = read_observations(demo["next_obs"]) if "next_obs" in demo else None
            data = observation, next_observation, selector.select_action(demo), rewards[index]
            terminated = False if endings.is_truncated[index] and not dones[:-1].any() else dones
            steps = build_episode(name, *data, terminated, success=successes[index])
            may_terminate = dones[-1:].any() if "dones" in demo else "next_obs" not in demo
            yield endings.annotate_steps(steps, index, bool(may_terminate))

    return selector.build_reader(sum(lengths), read_steps)
