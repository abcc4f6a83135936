"""Dataset loading, and a replay buffer that mixes offline and online data."""

from torchrl_suf.data.loading import load_dataset
from torchrl_suf.data.replay import MixedReplayBuffer

__all__ = ["MixedReplayBuffer", "load_dataset"]
