"""Index windows around rows, clamped to episode boundaries."""

import torch
from tensordict import TensorDictBase
from torch import Tensor


def compute_episode_bounds(rows: TensorDictBase) -> TensorDictBase:
    """Returns each row's index (`row`), its episode's `first` and `last` indices, and its end flags."""
    ends = rows["next", "done"].flatten().nonzero().flatten()
    index = torch.arange(len(rows), device=ends.device)
    episode = torch.searchsorted(ends, index)
    starts = torch.cat([ends.new_zeros(1), ends + 1])
    bounds = {"row": index, "first": starts[episode], "last": ends[episode]}
    return rows.select(("next", "done"), ("next", "terminated")).update(bounds)


def get_window_indices(bounds: TensorDictBase, offsets: range) -> Tensor:
    """Returns the indices at `offsets` from each row of `bounds`, clamped to its episode's first and last rows."""
    rows = bounds["row"][:, None] + torch.arange(offsets.start, offsets.stop, device=bounds["row"].device)
    return rows.clamp(bounds["first"][:, None], bounds["last"][:, None])
