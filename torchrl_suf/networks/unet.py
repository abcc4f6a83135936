"""Diffusion Policy's 1-D U-Net, conditioned by FiLM."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

KERNEL_SIZE, GROUP_COUNT, STEP_EMBEDDING_SIZE = 5, 8, 64


class ConditionalUNet(nn.Module):
    """Maps noisy actions `[batch, time, action_size]`, a diffusion step and a condition to per-timestep features."""

    def __init__(self, action_size: int, condition_size: int, widths: list[int]) -> None:
        super().__init__()
        condition_size += STEP_EMBEDDING_SIZE
        outer_size, hidden_size = STEP_EMBEDDING_SIZE, 4 * STEP_EMBEDDING_SIZE
        self.step = nn.Sequential(nn.Linear(outer_size, hidden_size), nn.Mish(), nn.Linear(hidden_size, outer_size))
        self.down = nn.ModuleList(_Level(*sizes, condition_size) for sizes in pairwise([action_size, *widths]))
        self.shrink = nn.ModuleList(nn.Conv1d(width, width, 3, 2, 1) for width in widths[:-1])
        self.middle = _Level(widths[-1], widths[-1], condition_size)
        self.up = nn.ModuleList(_Level(2 * wide, narrow, condition_size) for wide, narrow in pairwise(widths[::-1]))
        self.grow = nn.ModuleList(nn.ConvTranspose1d(width, width, 4, 2, 1) for width in widths[-2::-1])
        self.last = _build_convolution(widths[0], widths[0])

    def forward(self, actions: Tensor, step: Tensor, condition: Tensor) -> Tensor:
        frequency_count = STEP_EMBEDDING_SIZE // 2
        indices = torch.arange(frequency_count, device=step.device)
        angles = step[:, None] * torch.exp(-math.log(10_000) / (frequency_count - 1) * indices)
        step_embedding = self.step(torch.cat([angles.sin(), angles.cos()], dim=1))
        condition = nn.functional.mish(torch.cat([step_embedding, condition], dim=1))
        x, skips = self.down[0](actions.transpose(1, 2), condition), []
        for downsample, level in zip(self.shrink, self.down[1:], strict=True):
            skips.append(x := level(downsample(x), condition))
        x = self.middle(x, condition)
        for level, upsample in zip(self.up, self.grow, strict=True):
            x = upsample(level(torch.cat([x, skips.pop()], dim=1), condition))
        return self.last(x).transpose(1, 2)


class _Level(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, condition_size: int) -> None:
        super().__init__()
        self.first = _FiLMBlock(in_channels, out_channels, condition_size)
        self.second = _FiLMBlock(out_channels, out_channels, condition_size)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return self.second(self.first(x, condition), condition)


class _FiLMBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, condition_size: int) -> None:
        super().__init__()
        self.before = _build_convolution(in_channels, out_channels)
        self.after = _build_convolution(out_channels, out_channels)
        self.film = nn.Linear(condition_size, 2 * out_channels)
        self.skip = nn.Identity() if in_channels == out_channels else nn.Conv1d(in_channels, out_channels, 1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, bias = self.film(condition)[..., None].chunk(2, dim=1)
        return self.after(scale * self.before(x) + bias) + self.skip(x)


class _Float32GroupNorm(nn.GroupNorm):
    """Casts its input to float32, because the CPU kernel and Inductor return different dtypes for bf16 input."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())


def _build_convolution(in_channels: int, out_channels: int) -> nn.Module:
    convolution = nn.Conv1d(in_channels, out_channels, KERNEL_SIZE, padding=KERNEL_SIZE // 2)
    return nn.Sequential(convolution, _Float32GroupNorm(GROUP_COUNT, out_channels), nn.Mish())
