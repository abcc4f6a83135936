"""Diffusion Policy (Chi et al., 2023): denoise an action sequence, and execute its first chunk."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchrl_suf.config.settings import ImitateSettings
from torchrl_suf.errors import InputError, import_extra
from torchrl_suf.methods.cloning import BehaviorCloningModel, ModelSize
from torchrl_suf.networks.unet import GROUP_COUNT, ConditionalUNet

HISTORY, PREDICTION_HORIZON, CHUNK_LENGTH = 2, 16, 4
CHUNK_SLICE = slice(HISTORY - 1, HISTORY - 1 + CHUNK_LENGTH)
TRAINING_TIMESTEPS, SAMPLING_STEPS = 100, 4
BETA_SCHEDULE = "squaredcos_cap_v2"
WARMUP_UPDATES = 500


class DiffusionPolicy(BehaviorCloningModel):
    sizes: ClassVar = {"small": ModelSize(10_000, 64, 1e-3, 48), "paper": ModelSize(200_000, 1024, 1e-4, 64)}
    history = HISTORY
    action_offsets = range(1 - HISTORY, 1 - HISTORY + PREDICTION_HORIZON)
    acts_with_average = True

    def build_networks(self, input_size: int, output_size: int, settings: ImitateSettings) -> None:
        schedulers = import_extra("diffusers.schedulers.scheduling_ddim", "Diffusion Policy", "diffusion")
        if not settings.width or settings.width % GROUP_COUNT:
            raise InputError(f"a Diffusion Policy's width must be a multiple of {GROUP_COUNT}, not {settings.width}")
        widths = [settings.width * factor for factor in (1, 2, 4)]
        self.unet = ConditionalUNet(output_size, HISTORY * input_size, widths)
        self.head = nn.Linear(settings.width, output_size)
        self._scheduler = schedulers.DDIMScheduler(TRAINING_TIMESTEPS, beta_schedule=BETA_SCHEDULE, clip_sample=True)
        self._scheduler.set_timesteps(SAMPLING_STEPS)
        self._timesteps = self._scheduler.timesteps.tolist()  # Python integers, on which a trace can branch

    def compute_loss(self, observations: Tensor, actions: Tensor) -> Tensor:
        noise = torch.randn_like(actions)
        level = torch.randint(TRAINING_TIMESTEPS, (len(actions),), device=actions.device)
        noisy = self._scheduler.add_noise(actions, noise, level)
        with self.autocast_hidden(actions):
            features = self.unet(noisy, level, observations.flatten(1))
        return nn.functional.mse_loss(self.head(features.float()), noise)

    def compute_executed_loss(self, observations: Tensor, executed: Tensor) -> Tensor:
        """The loss on the `executed` chunk, padded to the prediction horizon with the model's own prediction."""
        with torch.no_grad():
            actions = self._predict(observations)
            actions[:, CHUNK_SLICE] = executed
        return self.compute_loss(observations, actions)

    def act(self, observations: Tensor, explore: bool) -> Tensor:
        return self._predict(observations)[:, CHUNK_SLICE]

    def _predict(self, observations: Tensor) -> Tensor:
        actions = observations.new_empty(observations.shape[0], PREDICTION_HORIZON, self.head.out_features).normal_()
        for level in self._timesteps:
            levels = torch.full(actions.shape[:1], level, device=actions.device)
            features = self.unet(actions, levels, observations.flatten(1))
            actions = self._scheduler.step(self.head(features), level, actions).prev_sample
        return actions

    def build_optimizer(self, settings: ImitateSettings) -> tuple[Optimizer, LRScheduler]:
        from diffusers.optimization import get_cosine_schedule_with_warmup

        steps = settings.steps or 0
        optimizer = AdamW(self.parameters(), settings.lr or 0, betas=(0.95, 0.999), weight_decay=1e-6)
        return optimizer, get_cosine_schedule_with_warmup(optimizer, min(WARMUP_UPDATES, steps // 10), steps)
