"""The default network."""

from collections.abc import Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear


class MLP(nn.Module):
    """A ReLU network with mixed-precision training. The weights, the output layer and `eval()` mode use float32.

    Args:
        input_size: The number of input features.
        output_size: The number of output features.
        hidden_sizes: The widths of the hidden layers.
        hidden_dtype: The dtype in which the hidden layers compute during training.
        float32_input_layer: Whether the first layer also uses float32, to resolve small differences between inputs.
        layer_norm: Whether to apply layer normalization, without affine parameters, before each ReLU.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        hidden_sizes: Sequence[int],
        hidden_dtype: torch.dtype = torch.float32,
        float32_input_layer: bool = False,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise((input_size, *hidden_sizes)))
        self.head = nn.Linear(hidden_sizes[-1], output_size)
        self._layer_norm = layer_norm
        self._dtypes = [hidden_dtype] * len(hidden_sizes)
        self._dtypes[0] = torch.float32 if float32_input_layer else hidden_dtype

    def forward(self, x: Tensor) -> Tensor:
        for layer, dtype in zip(cast(Sequence[nn.Linear], self.hidden), self._dtypes, strict=True):
            x = linear(x.to(dtype), layer.weight.to(dtype), layer.bias.to(dtype)) if self.training else layer(x.float())
            x = (layer_norm(x, x.shape[-1:]) if self._layer_norm else x).relu()
        return self.head(x.float())


def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` supports bf16 in hardware. Emulated bf16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    cpu_flags = ("avx512_bf16", "amx_bf16", "bf16")
    return device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, cpu_flags))
