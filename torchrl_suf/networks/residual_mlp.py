"""DAWN's critic network."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

EXPANSION_FACTOR = 4


class ResidualMLP(nn.Module):
    """A linear layer, `depth` post-norm residual blocks and a linear head, with PyTorch's default initialization.

    During training, the matmuls of the blocks use `hidden_dtype`. All other operations use float32.
    """

    def __init__(
        self, input_size: int, output_size: int, width: int, depth: int, hidden_dtype: torch.dtype, layer_norm: bool
    ) -> None:
        super().__init__()
        self.projection = nn.Linear(input_size, width)
        self.blocks = nn.Sequential(*(_ResidualBlock(width, hidden_dtype, layer_norm) for _ in range(depth)))
        self.head = nn.Linear(width, output_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.projection(x)))


class _ResidualBlock(nn.Module):
    def __init__(self, width: int, hidden_dtype: torch.dtype, layer_norm: bool) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, EXPANSION_FACTOR * width), nn.Linear(EXPANSION_FACTOR * width, width)
        self.norm = nn.LayerNorm(width) if layer_norm else nn.Identity()
        self._hidden_dtype = hidden_dtype

    def forward(self, x: Tensor) -> Tensor:
        dtype = self._hidden_dtype if self.training else torch.float32
        expanded = linear(x.to(dtype), self.up.weight.to(dtype), self.up.bias.to(dtype)).relu()
        return self.norm(x + linear(expanded, self.down.weight.to(dtype), self.down.bias.to(dtype)))
