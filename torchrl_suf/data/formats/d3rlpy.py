"""Reads d3rlpy 2 files, whose arrays are named by column and episode, as in `actions_3`."""

from collections.abc import Iterator
from itertools import count, takewhile

import h5py
import numpy as np

from torchrl_suf.data.episodic import EpisodeSelector, classify_endings
from torchrl_suf.data.reader import ColumnTree, DatasetReader, Steps, build_episode
from torchrl_suf.data.roles import ColumnSelection


def read_d3rlpy(file: h5py.File, selection: ColumnSelection) -> DatasetReader:
    episodes = range(int(file["num_episodes"][()]))
    lengths = [len(file[f"actions_{index}"]) for index in episodes]
    selector = EpisodeSelector(selection, _get_observations(file, 0))

    def read_steps(time_limit: int | None) -> Iterator[Steps]:
        rewards = [np.asarray(file[f"rewards_{index}"]) for index in episodes]
        endings = classify_endings(lengths, rewards, [], time_limit)
        for index in episodes:
            observation, terminated = _get_observations(file, index), file[f"terminated_{index}"][()]
            steps = build_episode(index, observation, None, file[f"actions_{index}"], rewards[index], terminated)
            yield endings.annotate_steps(steps, index, may_terminate=False)

    return selector.build_reader(sum(lengths), read_steps)


def _get_observations(file: h5py.File, episode: int) -> ColumnTree:
    """Returns the episode's observations. A tuple observation becomes a dict keyed by index."""
    name = f"observations_{episode}"
    if name in file:
        return file[name]
    return {str(part): file[f"{name}_{part}"] for part in takewhile(lambda part: f"{name}_{part}" in file, count())}
