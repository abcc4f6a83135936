"""Assembles n-step transitions from one-step transitions at sampling time."""

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_suf.data.memory import split_tensordict
from torchrl_suf.data.transitions import REWARD


class NStepIndex:
    """Tracks the successor index of each stored row. The latest row of an episode is its own successor."""

    def __init__(self, storage: TensorDictBase, offline_rows: int, step_count: int, gamma: float) -> None:
        self.open_episodes: dict[int, int] = {}  # episode id -> storage index of its latest row
        self._storage = storage
        self._step_count, self._gamma = step_count, gamma
        self._successors = torch.arange(len(storage), device=storage[REWARD].device)
        current, following = storage[: max(0, offline_rows - 1)], storage[1:offline_rows]
        for row_slice in split_tensordict(current):  # a dataset may be shuffled or have gaps
            self._successors[: len(current)][row_slice] += _is_successor(current[row_slice], following[row_slice])

    def link_rows(self, index: Tensor, episode_ids: Tensor, done: Tensor) -> None:
        """Links the newly written rows at `index` to their predecessors."""
        new_indices = index.tolist()
        successors = dict(zip(new_indices, new_indices, strict=True))
        latest_rows = {episode: row for episode, row in self.open_episodes.items() if row not in successors}
        for row, episode, is_last in zip(new_indices, episode_ids.tolist(), done.flatten().tolist(), strict=True):
            successors[latest_rows.pop(episode, row)] = row
            if not is_last:
                latest_rows[episode] = row
        self.open_episodes = latest_rows
        changed_rows, successor = self._successors.new_tensor([list(successors), list(successors.values())])
        self._successors[changed_rows] = successor

    def gather(self, index: Tensor) -> dict[NestedKey, Tensor]:
        """Returns transitions with discounted reward sums. TorchRL's losses raise gamma to `steps_to_next_obs`."""
        path = [index.to(self._successors.device)]
        for _ in range(self._step_count - 1):
            path.append(self._successors.index_select(0, path[-1]))
        rows = torch.stack(path)
        has_advanced = rows.diff(dim=0, prepend=rows[:1] - 1) != 0
        discounts = self._gamma ** torch.arange(self._step_count, device=rows.device)[:, None]
        rewards = self._storage[REWARD].view(-1).take(rows)
        columns: dict[NestedKey, Tensor] = {
            key: column.index_select(0, path[-1 if key[0] == "next" else 0])
            for key, column in self._storage.items(True, True)
            if isinstance(column, Tensor)
        }
        columns[REWARD] = (rewards * discounts * has_advanced).sum(0).view_as(columns[REWARD])
        return columns | {"steps_to_next_obs": has_advanced.sum(0).view_as(columns[REWARD])}


def _is_successor(rows: TensorDictBase, following: TensorDictBase) -> Tensor:
    continues = ~rows["next", "done"].view(-1)
    for key, values in following.select("observation").items(True, True):
        continues &= (rows["next"][key] == values).reshape(len(rows), -1).all(1)
    return continues
