"""Cal-QL (Nakamoto et al., 2023): CQL whose penalty pushes no value below the return-to-go of the data."""

from functools import partial

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives.value.functional import reward2go

from torchrl_suf.data import MixedReplayBuffer
from torchrl_suf.data.episodes import iterate_episodes
from torchrl_suf.methods.action_adapter import ActionAdapter
from torchrl_suf.methods.algorithm import Algorithm
from torchrl_suf.methods.config import Count
from torchrl_suf.methods.cql import CQL, compute_conservative_gap
from torchrl_suf.methods.critics import compute_bellman_error, compute_target_value
from torchrl_suf.methods.sac import SAC, SACConfig, sample_actions
from torchrl_suf.trainers import Update

RETURN_TO_GO = "return_to_go"


class ReturnToGoMixin(Algorithm):
    def prepare_transitions(self, transitions: TensorDictBase) -> TensorDictBase:
        transitions = super().prepare_transitions(transitions)
        return transitions.set(RETURN_TO_GO, torch.zeros_like(transitions["next", "reward"]))

    def fit_dataset_statistics(self, buffer: MixedReplayBuffer) -> None:
        super().fit_dataset_statistics(buffer)
        for episode in iterate_episodes(buffer):
            write_returns(episode, self.config.gamma)

    def get_lower_bound(self, batch: TensorDictBase) -> Tensor:
        return batch[RETURN_TO_GO][:, 0]


class CalQL(ReturnToGoMixin, CQL):
    def __init__(self, adapter: ActionAdapter) -> None:
        super().__init__(adapter)
        self.label_episode = partial(write_returns, gamma=self.config.gamma)


class CalibratedSACConfig(SACConfig):
    pretrain_steps: int = 20_000
    offline_ratio: float = 0.0
    cql_samples: Count = 10


class CalibratedSAC(ReturnToGoMixin, SAC):
    """SAC after Cal-QL of the critics alone on the demonstrations (Yuan et al., 2025)."""

    config_class = CalibratedSACConfig
    config: CalibratedSACConfig

    def build_preparation_updates(self) -> dict[str, Update]:
        return {"critic": self.build_critic_update(self.calibrated_loss, 1, self.critic_targets)}

    def calibrated_loss(self, batch: TensorDictBase) -> Tensor:
        with torch.no_grad():
            action, _ = sample_actions(self.actor, batch["next", "observation"])
        error = compute_bellman_error(self.loss, batch, compute_target_value(self.loss, batch["next"], action))
        return error + compute_conservative_gap(self, batch, self.config.cql_samples, self.get_lower_bound(batch))


def write_returns(episode: TensorDictBase, gamma: float) -> None:
    """A truncated episode with a constant reward has failed a sparse task, so that reward continues forever."""
    rewards, next_rows = episode["next", "reward"], episode["next"]
    has_failed = gamma < 1 and not next_rows["terminated"].any() and (rewards == rewards[0]).all()
    episode[RETURN_TO_GO].copy_(rewards / (1 - gamma) if has_failed else reward2go(rewards, next_rows["done"], gamma))
