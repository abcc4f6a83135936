"""Samplers for `MixedReplayBuffer`, whose storage holds the offline rows first."""

import torch
from torch import Tensor
from torchrl.data import Storage
from torchrl.data.replay_buffers import RandomSampler

from torchrl_suf.errors import InputError

IS_RECENT = "is_recent"


class MixedSampler(RandomSampler):
    """Samples each row from the first `offline_rows` with probability `offline_ratio`, and otherwise from the rest."""

    def __init__(self, offline_rows: int, offline_ratio: float) -> None:
        super().__init__()
        if not 0 <= offline_ratio <= 1:
            raise InputError(f"offline_ratio must be between 0 and 1, not {offline_ratio}")
        self.offline_rows = offline_rows
        self.offline_ratio = offline_ratio

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict]:
        if self.offline_rows == 0:
            return super().sample(storage, batch_size)
        offline = torch.randint(self.offline_rows, (batch_size,), generator=self._rng)
        if len(storage) == self.offline_rows:
            return offline, {}
        online = torch.randint(self.offline_rows, len(storage), (batch_size,), generator=self._rng)
        is_offline = torch.rand(batch_size, generator=self._rng) < self.get_offline_probability(len(storage))
        return offline.where(is_offline, online), {}

    def get_offline_probability(self, row_count: int) -> float:
        return self.offline_ratio


class PrefilledSampler(MixedSampler):
    """Samples as if the online buffer had been prefilled with `prefill_count` offline rows."""

    def __init__(self, offline_rows: int, offline_ratio: float, prefill_count: int) -> None:
        super().__init__(offline_rows, offline_ratio)
        self._prefill_count = min(prefill_count, offline_rows)

    def get_offline_probability(self, row_count: int) -> float:
        prefill_fraction = self._prefill_count / (self._prefill_count + row_count - self.offline_rows)
        return self.offline_ratio + (1 - self.offline_ratio) * prefill_fraction


class RecentSampler(MixedSampler):
    """Samples from all rows with probability `offline_ratio`, and otherwise from the last `recent_count` online rows.

    The choice is shared by `block_size` consecutive samples and reported under `IS_RECENT`. The probability of a recent
    row is 0 up to `min_online_rows` online rows, and increases by `1 / ramp_length` with each further row.
    """

    def __init__(
        self,
        offline_rows: int,
        offline_ratio: float,
        recent_count: int,
        *,
        min_online_rows: int = 0,
        ramp_length: int = 1,
        block_size: int = 1,
    ) -> None:
        super().__init__(offline_rows, offline_ratio)
        self._recent_count, self._block_size = recent_count, block_size
        self._min_online_rows, self._ramp_length = min_online_rows, ramp_length

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict]:
        row_count = len(storage)
        index, is_recent = torch.randint(row_count, (batch_size,)), torch.zeros(batch_size, dtype=torch.bool)
        if (probability := self.get_offline_probability(row_count)) < 1:
            is_recent = (torch.rand(batch_size // self._block_size) >= probability).repeat_interleave(self._block_size)
            recent_index = torch.randint(max(self.offline_rows, row_count - self._recent_count), row_count, index.shape)
            index = recent_index.where(is_recent, index)
        return index, {IS_RECENT: is_recent}

    def get_offline_probability(self, row_count: int) -> float:
        return max(self.offline_ratio, 1 - (row_count - self.offline_rows - self._min_online_rows) / self._ramp_length)
