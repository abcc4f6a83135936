"""A replay buffer that holds a fixed offline dataset followed by online data."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer, RoundRobinWriter, TensorStorage

from torchrl_suf.core.private_api import set_buffer_counts
from torchrl_suf.data.memory import map_rows
from torchrl_suf.data.n_steps import NStepIndex
from torchrl_suf.data.samplers import MixedSampler
from torchrl_suf.errors import InputError

EPISODE = "episode"
METADATA_KEYS = (EPISODE, "index", ("next", "success"))  # keys that collector batches lack


class _OnlineWriter(RoundRobinWriter):
    """A round-robin writer that wraps around to the first online row, so that offline rows are never evicted."""

    def __init__(self, offline_rows: int, capacity: int) -> None:
        super().__init__()
        self.offline_rows = offline_rows
        self.capacity = capacity

    def get_indices(self, start: int, stop: int) -> Tensor:
        """Returns the storage indices of the online rows with write counts in [`start`, `stop`)."""
        return self.offline_rows + torch.arange(start, stop) % self.capacity

    def extend(self, data: TensorDictBase) -> Tensor:
        self._write_count += len(data)
        newest = data[-self.capacity :] if len(data) > self.capacity else data
        index = self.get_indices(self._write_count - len(newest), self._write_count)
        self._storage.set(index, newest)
        return index


class MixedReplayBuffer(ReplayBuffer):
    """A replay buffer that samples each row from `offline` with probability `offline_ratio`.

    Until there is online data, all samples are offline. `offline` determines the keys and dtypes: online batches must
    have its keys, and their other keys are dropped. Each row also gets an `"episode"` id.

    Args:
        offline: Transitions in episode order, as `load_dataset` returns them.
        capacity: The maximum number of online rows. The oldest are evicted first.
        offline_ratio: The probability of sampling an offline row, from 0 to 1.
        batch_size: The number of rows in a sample.
        prepare: Applied once to all offline and online rows, in chunks, for example to normalize them or add keys.
        n_steps: The number of steps that a sampled transition spans, or fewer at the end of an episode.
        gamma: The discount factor for n-step rewards.
        device: The storage device.
        sampler: Replaces the default sampler, so that `offline_ratio` does not affect sampling.
        **kwargs: Passed to `ReplayBuffer`, such as `transform`.
    """

    def __init__(
        self,
        offline: TensorDictBase,
        capacity: int,
        *,
        offline_ratio: float = 0.5,
        batch_size: int = 256,
        prepare: Callable[[TensorDictBase], TensorDictBase] = lambda rows: rows,
        n_steps: int = 1,
        gamma: float | None = None,
        device: torch.device | str = "cpu",
        sampler: MixedSampler | None = None,
        **kwargs: object,
    ) -> None:
        if (offline.batch_size.numel() == 0 and offline_ratio > 0) or capacity < 1:
            raise InputError("MixedReplayBuffer needs capacity >= 1, and offline rows unless offline_ratio is 0")
        if ("next", "terminated") not in offline.keys(True) or ("next", "done") not in offline.keys(True):
            raise InputError("the offline data needs ('next', 'done') and ('next', 'terminated')")
        if n_steps < 1 or (n_steps > 1 and gamma is None):
            raise InputError(f"n_steps must be at least 1, and needs gamma if above 1; got {n_steps=}, {gamma=}")

        def prepare_offline(rows: TensorDictBase) -> TensorDictBase:
            return prepare(rows).set(EPISODE, torch.zeros(len(rows), dtype=torch.long))

        count = offline.batch_size.numel()
        stored = map_rows(prepare_offline, offline.reshape(count).exclude(*METADATA_KEYS), capacity, device)
        storage, sampler = TensorStorage(stored, device=device), sampler or MixedSampler(count, offline_ratio)
        writer = _OnlineWriter(count, capacity)
        super().__init__(storage=storage, sampler=sampler, writer=writer, batch_size=batch_size, **kwargs)
        self.offline_rows = count
        set_buffer_counts(self, count, 0)
        self._prepare, self._transitions = prepare, stored
        self._dtypes = {key: value.dtype for key, value in stored.exclude(EPISODE).items(True, True)}
        episode_ids = stored[EPISODE][:count]
        episode_ids[1:] = stored["next", "done"].reshape(-1)[: max(0, count - 1)]
        self._next_episode = int(episode_ids.cumsum_(0)[-1]) + 1 if count else 0
        self._open_episodes: dict[int, int] = {}
        self._n_steps = NStepIndex(stored, count, n_steps, gamma or 0) if n_steps > 1 else None

    @property
    def online_rows(self) -> int:
        return len(self) - self.offline_rows

    def extend(self, data: TensorDictBase) -> Tensor:
        """Add online rows: a collector's batch, of shape `[time]` or `[environments, time]`."""
        if 0 in data.shape:
            return torch.zeros(0, dtype=torch.long)
        rows = self._prepare((data if data.ndim == 1 else data.reshape(-1)).copy())
        if missing := [key for key in self._dtypes if rows.get(key, None) is None]:
            raise InputError(f"the online data lacks {missing}, which the offline data has")
        stored = TensorDict({key: rows[key].to(dtype) for key, dtype in self._dtypes.items()}, [len(rows)])
        stored[EPISODE] = self._assign_episode_ids(data)
        return self._extend(stored)

    def _extend(self, data: TensorDictBase, **kwargs: object) -> Tensor:
        index = super()._extend(data, **kwargs)
        if self._n_steps is not None:
            self._n_steps.link_rows(index, data[EPISODE][-len(index) :], data["next", "done"][-len(index) :])
        return index

    def _sample(self, batch_size: int) -> tuple[TensorDictBase, dict]:
        if self._n_steps is None:
            return super()._sample(batch_size)
        with self._replay_lock, self._write_lock:
            index, info = self.sampler.sample(self.storage, batch_size)
            rows = TensorDict(self.gather(index), [batch_size], self.storage.device)
        return self.transform(rows), info | {"index": index}

    def add(self, data: TensorDictBase) -> Tensor:
        return self.extend(data.unsqueeze(-1))[0]

    def gather(self, index: Tensor) -> dict[NestedKey, Tensor]:
        """Returns the transitions at `index` as a flat dict. Several times faster than `buffer[index]`."""
        if self._n_steps is not None:
            return self._n_steps.gather(index)
        columns = self._transitions.items(True, True)
        return {key: leaf.index_select(0, index.to(leaf.device)) for key, leaf in columns if isinstance(leaf, Tensor)}

    def online_index(self, latest: int | None = None) -> Tensor:
        """Returns the storage indices of the online rows, or of the `latest` ones, grouped by episode."""
        index = self._get_chronological_index(latest)
        return index[self.storage[:][EPISODE][index].cpu().argsort(stable=True)]

    def _get_chronological_index(self, latest: int | None = None) -> Tensor:
        count = min(self.online_rows, latest or self.online_rows)
        return self.writer.get_indices(self.write_count - count, self.write_count)

    def _assign_episode_ids(self, data: TensorDictBase) -> Tensor:
        streams = data.get(("collector", "traj_ids"), None)
        if streams is None:
            streams = torch.arange(data.numel()) // data.shape[-1]
        episode_ids = []
        for stream, done in zip(streams.flatten().tolist(), data["next", "done"].flatten().tolist(), strict=True):
            if stream not in self._open_episodes:
                self._open_episodes[stream] = self._next_episode
                self._next_episode += 1
            episode_ids.append(self._open_episodes.pop(stream) if done else self._open_episodes[stream])
        return torch.tensor(episode_ids)

    def state_dict(self) -> dict[str, Any]:
        """Returns the online rows and counters only. Load the result into a buffer built from the same dataset."""
        return {
            "online": self.storage[self._get_chronological_index()].to_dict(),
            "write_count": self.write_count,
            "next_episode": self._next_episode,
            "open_episodes": list(self._open_episodes.items()),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        online = TensorDict(state_dict["online"], [len(state_dict["online"][EPISODE])])
        self.empty()
        if len(online) >= min(self.writer.capacity, state_dict["write_count"]):  # or else the capacity has increased
            set_buffer_counts(self, self.offline_rows, state_dict["write_count"] - len(online))
        if len(online):
            self._extend(online)
        self._next_episode = state_dict["next_episode"]
        self._open_episodes = dict(state_dict["open_episodes"])

    def empty(self, empty_write_count: bool = True) -> None:
        """Removes the online rows and keeps the offline rows."""
        set_buffer_counts(self, self.offline_rows, 0)
        self._open_episodes = {}
        if self._n_steps is not None:
            self._n_steps.open_episodes.clear()
