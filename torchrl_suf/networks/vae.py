"""A variational autoencoder for density estimation."""

import torch
from torch import Tensor, nn

from torchrl_suf.networks.mlp import MLP

LOG_STD_RANGE = (-4.0, 15.0)
KL_WEIGHT = 0.5


class VAE(nn.Module):
    """A Gaussian VAE whose loss measures how far an input is from the training distribution."""

    def __init__(self, input_size: int, latent_size: int, width: int, hidden_dtype: torch.dtype) -> None:
        super().__init__()
        self.encoder = MLP(input_size, 2 * latent_size, (width, width), hidden_dtype)
        self.decoder = MLP(latent_size, input_size, (width, width), hidden_dtype)

    def forward(self, *inputs: Tensor) -> Tensor:
        """Return the negative ELBO of each row of the concatenated `inputs`, with each term averaged over features."""
        x = torch.cat(inputs, dim=-1)
        mean, log_std = self.encoder(x).chunk(2, dim=-1)
        log_std = log_std.clamp(*LOG_STD_RANGE)
        error = (self.decoder(mean + log_std.exp() * torch.randn_like(mean)) - x).square().mean(-1)
        return error + KL_WEIGHT * ((mean.square() + (2 * log_std).exp() - 1) / 2 - log_std).mean(-1)
