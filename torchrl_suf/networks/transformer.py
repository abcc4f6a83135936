"""The Behavior Transformer's trunk: a small causal GPT."""

import math

import torch
from torch import Tensor, nn

LAYER_COUNT, HEAD_COUNT, DROPOUT_RATE, WEIGHT_STD = 4, 4, 0.1, 0.02


class CausalTransformer(nn.Module):
    """A GPT over `context_length` observations. Dropout stays active at inference, as in the reference code."""

    def __init__(self, input_size: int, output_size: int, width: int, context_length: int) -> None:
        super().__init__()
        self.embed = nn.Linear(input_size, width)
        self.positions = nn.Parameter(WEIGHT_STD * torch.randn(context_length, width))
        self.blocks = nn.Sequential(*(_TransformerBlock(width) for _ in range(LAYER_COUNT)))
        self.norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, output_size, bias=False)
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear):
                divisor = math.sqrt(2 * LAYER_COUNT) if name.endswith("out") else 1
                nn.init.normal_(layer.weight, std=WEIGHT_STD / divisor)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(self, observations: Tensor) -> Tensor:
        return self.project(self.norm(self.blocks(_apply_dropout(self.embed(observations) + self.positions))))


class _TransformerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.query_and_value = nn.Linear(width, 2 * width)
        self.key = nn.Linear(width, width, bias=False)  # a key bias cancels in softmax, so its gradient is noise
        self.attention_out = nn.Linear(width, width)
        self.feed_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU())
        self.feed_out = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        normalized = self.norm(x)
        projections = (*self.query_and_value(normalized).chunk(2, dim=-1), self.key(normalized))
        query, value, key = (projection.unflatten(-1, (HEAD_COUNT, -1)).transpose(1, 2) for projection in projections)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, dropout_p=DROPOUT_RATE, is_causal=True)
        x = x + _apply_dropout(self.attention_out(attended.transpose(1, 2).flatten(2)))
        return x + _apply_dropout(self.feed_out(self.feed_in(x)))


def _apply_dropout(x: Tensor) -> Tensor:
    return nn.functional.dropout(x, DROPOUT_RATE)
