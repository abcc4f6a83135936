"""Actors that map standardized observations to actions in [-1, 1]."""

import torch
from torch import Tensor, nn

LOG_STD_RANGE = (-5.0, 2.0)
RESIDUAL_LOG_STD_RANGE = (-20.0, 2.0)
EXPLORATION_STD = 0.1


class GaussianActor(nn.Module):
    """A tanh-Gaussian actor. `network` outputs the mean and the log standard deviation, concatenated."""

    outputs_per_action = 2

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation before tanh."""
        loc, log_std = self.network(observation).chunk(2, dim=-1)
        return loc, log_std.clamp(*LOG_STD_RANGE).exp()

    def act(self, observation: Tensor, explore: bool) -> Tensor:
        """Return a sampled action if `explore` is true, and otherwise the tanh of the mean."""
        if not explore:
            return self.network(observation).chunk(2, dim=-1)[0].tanh()
        loc, scale = self(observation)
        return (loc + scale * torch.randn_like(loc)).tanh()


class GaussianHead(nn.Module):
    """The network of a `GaussianActor` whose standard deviation does not depend on the state."""

    def __init__(self, mean: nn.Module, log_std: Tensor) -> None:
        super().__init__()
        self.mean, self.log_std = mean, nn.Parameter(log_std)

    def forward(self, observations: Tensor) -> Tensor:
        mean = self.mean(observations)
        return torch.cat([mean, self.log_std.expand_as(mean)], dim=-1)


class DeterministicActor(nn.Module):
    """An actor that applies tanh to `network`, and explores with Gaussian noise of standard deviation `noise`."""

    outputs_per_action = 1
    noise: Tensor

    def __init__(self, network: nn.Module, noise: float = EXPLORATION_STD) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("noise", torch.tensor(noise))

    def forward(self, observation: Tensor, *critic_inputs: Tensor) -> Tensor:
        return self.network(observation).tanh()

    def act(self, observation: Tensor, explore: bool) -> Tensor:
        """Return the action, with exploration noise if `explore` is true."""
        action = self(observation)
        return (action + self.noise * torch.randn_like(action)).clamp(-1, 1) if explore else action


class GaussianMean(DeterministicActor):
    """A deterministic actor on the network of a `GaussianActor`, which ignores the standard deviation outputs."""

    outputs_per_action = 2

    def forward(self, observation: Tensor, *critic_inputs: Tensor) -> Tensor:
        return self.network(observation).chunk(2, dim=-1)[0].tanh()


class ResidualActor(GaussianActor):
    """A Gaussian actor with an initial log standard deviation of -9, so that untrained residuals are nearly zero."""

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        loc, raw_log_std = self.network(observation).chunk(2, dim=-1)
        low, high = RESIDUAL_LOG_STD_RANGE
        return loc, (low + (high - low) * (raw_log_std.tanh() + 1) / 2).exp()


Actor = GaussianActor | DeterministicActor


def sample_categorical(logits: Tensor) -> Tensor:
    """Sample an index along the first dimension from `softmax(logits)`, using the Gumbel-max trick."""
    return (logits - torch.rand_like(logits).log().neg().log()).argmax(0)
