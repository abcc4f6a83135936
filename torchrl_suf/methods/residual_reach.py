"""`decorate --method auto`: `ReachLoss` on a residual at each step."""

from typing import Literal

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_suf.data import MixedReplayBuffer
from torchrl_suf.methods.config import Count, Fraction, Positive, ResidualConfig, StepCount, WarmupAction
from torchrl_suf.methods.reach import ReachTD3
from torchrl_suf.methods.residual_adapters import NarrowedBoundAdapter
from torchrl_suf.methods.td3 import TD3Config


class ResidualReachConfig(TD3Config, ResidualConfig):
    """Noise and reach are fractions of each action dimension's bound."""

    hidden: tuple[int, ...] = (128, 128)
    layer_norm: Literal["none", "critics", "all"] = "critics"
    batch_size: int = 128
    n_steps: Count = 5
    gamma: float = 0.99
    critic_lr: float = 3e-4
    actor_lr: Positive = 1e-4
    tau: float = 0.02
    actor_tau_scale: Positive = 0.25
    critic_utd: float = 0.5
    actor_utd: Positive = 0.25
    warmup_steps: int = 5000
    warmup_action: WarmupAction = "zero"
    bound: tuple[float, ...] | None = (0.5,)
    horizon: int | None = 0
    patience: float = 1.5
    success_reward: Literal["step_penalty", "bonus"] = "bonus"
    success_reward_scale: Positive = 5.0

    narrow: bool = True
    bound_in_stds: Positive = 1.5  # the narrowed bound, in standard deviations of the base's action
    min_bound_fraction: Fraction = 0.2
    final_exploration_std: Positive = 0.2
    exploration_ramp_steps: StepCount = 60_000
    initial_reach: Positive = 0.1
    max_reach: Positive = 2.0
    reach_doubling_steps: StepCount = 10_000


class ResidualReach(ReachTD3):
    config_class = ResidualReachConfig
    config: ResidualReachConfig
    adapter: NarrowedBoundAdapter

    def __init__(self, adapter: NarrowedBoundAdapter) -> None:
        adapter.normalizer = adapter.build_normalizer()
        super().__init__(adapter)
        self.loss.reach.fill_(self.config.initial_reach)
        self.checkpoint_module = nn.ModuleDict({"reach": self.loss, "scaling": adapter.normalizer})

    def critic_loss(self, batch: TensorDictBase) -> Tensor:
        return super().critic_loss(self._normalize_batch(batch))

    def actor_loss(self, batch: TensorDictBase) -> Tensor:
        self.loss.grow(self.config.reach_doubling_steps * self.config.actor_utd, self.config.max_reach)
        return super().actor_loss(self._normalize_batch(batch))

    def observe_frames(self, buffer: MixedReplayBuffer, previous_count: int, count: int) -> None:
        config = self.config
        # Noise lowers the success rate, so it rises only as the residual learns to compensate.
        noise_range = (config.exploration_std, config.final_exploration_std)
        noise = np.interp(count - config.warmup_steps, (0, config.exploration_ramp_steps), noise_range)
        for weights in (self.loss.actor_network_params, self.loss.target_actor_network_params):
            weights["module", "noise"].fill_(noise)
        if previous_count <= config.warmup_steps < count:
            self._fit_normalizer(buffer[:])

    def _fit_normalizer(self, rows: TensorDictBase) -> None:
        config, adapter, normalizer = self.config, self.adapter, self.adapter.normalizer
        normalizer.fit_observations(adapter.get_state(rows["observation"]))  # the base's action is already scaled
        normalizer.fit_rewards(rows, config.success_reward_scale if config.reward == "success" else None)
        if config.narrow:
            # After a failure the base's actions may be erratic, so successful episodes are preferred.
            is_successful = torch.isin(rows["episode"], rows["episode"][rows["next", "reward"].flatten() > 0])
            rows = rows[is_successful] if config.reward == "success" and is_successful.any() else rows
            std = rows["observation"][:, -adapter.action_size :].std(0, correction=0)
            fractions = (config.bound_in_stds * std / adapter.bound).nan_to_num().clamp(config.min_bound_fraction, 1)
            normalizer.action_low.copy_(-normalizer.action_high.copy_(fractions))

    def _normalize_batch(self, batch: TensorDictBase) -> TensorDictBase:
        """Applied at each update, because the first transitions are stored before the normalizer is fitted."""
        rows, normalizer = batch.copy(), self.adapter.normalizer
        for key in ("observation", ("next", "observation")):
            rows[key] = normalizer.normalize_observation(batch[key])
        rows["action"] = normalizer.normalize_action(batch["action"])
        return rows.set(("next", "reward"), batch["next", "reward"] * normalizer.reward_scale)
