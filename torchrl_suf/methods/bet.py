"""Behavior Transformer (Shafiullah et al., 2022): classify the action's cluster, and regress its offset."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler

from torchrl_suf.config.settings import ImitateSettings
from torchrl_suf.errors import InputError
from torchrl_suf.methods.cloning import BehaviorCloningModel, ModelSize
from torchrl_suf.networks.transformer import HEAD_COUNT, CausalTransformer

CONTEXT_LENGTH = 20
FEATURE_COUNT = 256
FOCAL_GAMMA = 2
OFFSET_WEIGHT = 1000
WEIGHT_DECAY = 2e-4
K_MEANS_ITERATIONS = 50


class BehaviorTransformer(BehaviorCloningModel):
    sizes: ClassVar = {"small": ModelSize(3000, 64, 1e-3, 128), "paper": ModelSize(5000, 2048, 1e-4, 128)}
    history = CONTEXT_LENGTH
    action_offsets = range(1 - CONTEXT_LENGTH, 1)
    centres: Tensor

    def build_networks(self, input_size: int, output_size: int, settings: ImitateSettings) -> None:
        if not settings.width or settings.width % HEAD_COUNT:
            raise InputError(f"a Behavior Transformer's width must be a multiple of {HEAD_COUNT}, not {settings.width}")
        self.trunk = CausalTransformer(input_size, FEATURE_COUNT, settings.width, CONTEXT_LENGTH)
        self.head = nn.Linear(FEATURE_COUNT, settings.clusters * (1 + output_size))
        self.register_buffer("centres", torch.zeros(settings.clusters, output_size))

    def fit_actions(self, actions: Tensor) -> None:
        self.centres.copy_(fit_k_means(actions, len(self.centres)))

    def compute_loss(self, observations: Tensor, actions: Tensor) -> Tensor:
        with self.autocast_hidden(observations):
            features = self.trunk(observations)
        logits, offsets = self._split_head(features.float())
        nearest = (actions[..., None, :] - self.centres).square().sum(-1).argmin(-1)
        log_p = logits.log_softmax(-1).gather(-1, nearest[..., None])
        focal = -((1 - log_p.exp()) ** FOCAL_GAMMA * log_p).mean()
        return focal + OFFSET_WEIGHT * nn.functional.mse_loss(self._decode_action(nearest, offsets), actions)

    def act(self, observations: Tensor, explore: bool) -> Tensor:
        logits, offsets = self._split_head(self.trunk(observations)[:, -1:])
        return self._decode_action(logits.argmax(-1), offsets)

    def build_optimizer(self, settings: ImitateSettings) -> tuple[Optimizer, LRScheduler | None]:
        decayed = [layer.weight for layer in self.trunk.modules() if isinstance(layer, nn.Linear)]
        others = [parameter for parameter in self.parameters() if not any(parameter is weight for weight in decayed)]
        groups = [{"params": decayed, "weight_decay": WEIGHT_DECAY}, {"params": others, "weight_decay": 0.0}]
        optimizer = AdamW(groups, settings.lr or 0)
        # At the small size's learning rate and batch size, the final weights would be noisy without decay.
        return optimizer, CosineAnnealingLR(optimizer, settings.steps or 0) if settings.size == "small" else None

    def is_adaptable(self, layer: str) -> bool:
        """LoRA applies to the attention layers and the head."""
        return layer.endswith(("query_and_value", "key", "attention_out", "head"))

    def _split_head(self, features: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.head(features).unflatten(-1, (len(self.centres), -1))
        return outputs[..., 0], outputs[..., 1:]

    def _decode_action(self, cluster: Tensor, offsets: Tensor) -> Tensor:
        index = cluster[..., None, None].expand(*cluster.shape, 1, offsets.shape[-1])
        return self.centres[cluster] + offsets.gather(-2, index).squeeze(-2)


def fit_k_means(points: Tensor, count: int) -> Tensor:
    """Lloyd's algorithm from random points. An empty cluster is reinitialized at another random point."""

    def sample_points() -> Tensor:
        return points[torch.randint(len(points), (count,))]

    centres = sample_points()
    for _ in range(K_MEANS_ITERATIONS):
        members = nn.functional.one_hot(torch.cdist(points, centres).argmin(1), count).T.to(points.dtype)
        sizes = members.sum(1, keepdim=True)
        centres = (members @ points / sizes).where(sizes > 0, sample_points())
    return centres
