"""Episode-level access to a replay buffer, for methods that compute labels from complete episodes."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_suf.data.replay import EPISODE, MixedReplayBuffer

EpisodeLabeler = Callable[[TensorDictBase], None]


def iterate_episodes(buffer: MixedReplayBuffer) -> Iterator[TensorDictBase]:
    """Yields a view of each offline episode."""
    transitions = buffer.storage[: buffer.offline_rows]
    yield from transitions.split(transitions[EPISODE].bincount().tolist())


class WholeEpisodeBuffer(MixedReplayBuffer):
    """Stores online transitions only after their episode has ended and `label` has modified it in place."""

    def __init__(self, offline: TensorDictBase, capacity: int, *, label: EpisodeLabeler, **kwargs: Any) -> None:
        super().__init__(offline, capacity, **kwargs)
        self._label = label
        self._pending_episodes: dict[int, list[TensorDictBase]] = defaultdict(list)

    def _extend(self, data: TensorDictBase, **kwargs: object) -> Tensor:
        episode_ids, indices = data[EPISODE], [torch.zeros(0, dtype=torch.long)]
        for episode_id in episode_ids.unique().tolist():
            self._pending_episodes[episode_id].append(data[episode_ids == episode_id])
        for episode_id in episode_ids[data["next", "done"].flatten().cpu()].tolist():
            episode = TensorDictBase.cat(self._pending_episodes.pop(episode_id))
            self._label(episode)
            indices.append(super()._extend(episode, **kwargs))
        return torch.cat(indices)
