"""Converts between the environment's units and the normalized units of the networks."""

import logging
import math
from typing import Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from torchrl_suf.core.action_range import UNBOUNDED
from torchrl_suf.core.spaces import Spaces
from torchrl_suf.data.memory import split_rows, split_tensordict
from torchrl_suf.errors import InputError

logger = logging.getLogger(__name__)

ACTION_LIMIT = 0.999  # a tanh-Gaussian's log-density is not finite at the bounds
OBSERVATION_LIMIT = 10.0  # in standard deviations; beyond it, a standardized value grows logarithmically
MAX_EXCESS = 1e6  # over OBSERVATION_LIMIT; keeps the result finite if the division overflows float32
ACTION_TOLERANCE = 1e-5  # as a fraction of the range of the dataset's actions
FLOAT32 = torch.finfo(torch.float32)
MAX_OUT_OF_BOUNDS_FRACTION = 0.5


class Normalizer(nn.Module):
    """Standardizes observations, maps actions to [-1, 1] and scales rewards, with statistics that are fitted once."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.observation_mean: Tensor = nn.Buffer(torch.zeros(spaces.observation_size))
        self.observation_std: Tensor = nn.Buffer(torch.ones(spaces.observation_size))
        self.observation_limit: Tensor = nn.Buffer(torch.full((spaces.observation_size,), math.inf))
        self.action_low: Tensor = nn.Buffer(torch.tensor(spaces.action_low))
        self.action_high: Tensor = nn.Buffer(torch.tensor(spaces.action_high))
        # The environment's bounds, which a loaded action range may exceed if it was fitted without the environment.
        self.allowed_low: Tensor = nn.Buffer(torch.tensor(spaces.action_low), persistent=False)
        self.allowed_high: Tensor = nn.Buffer(torch.tensor(spaces.action_high), persistent=False)
        self.reward_scale: Tensor = nn.Buffer(torch.ones(()))
        self.register_load_state_dict_pre_hook(_add_missing_limit)

    def fit(self, rows: TensorDictBase, reward_scale: float | None = None) -> Self:
        """Fits all statistics to `rows`, whose observations and actions must be flat."""
        self.fit_action_range(rows["action"])
        self.fit_observations(rows["observation"])
        self.fit_rewards(rows, reward_scale)
        return self

    def fit_rewards(self, rows: TensorDictBase, reward_scale: float | None) -> None:
        if (rewards := rows.get(("next", "reward"), None)) is not None:
            sum_of_squares = sum(rewards[row_slice].double().square().sum() for row_slice in split_tensordict(rows))
            self.reward_scale.fill_(reward_scale or 1 / (math.sqrt(sum_of_squares / len(rows)) or 1))

    def fit_observations(self, observations: Tensor) -> None:
        """Fits the first `observations.shape[1]` columns, in place because compiled graphs reference the buffers."""
        mean, std = compute_statistics(observations)
        columns = slice(len(mean))
        self.observation_mean[columns], self.observation_std[columns] = mean, std
        self.observation_limit[columns] = OBSERVATION_LIMIT

    def fit_action_range(self, actions: Tensor) -> None:
        minimum, maximum = (extreme.clamp(self.action_low, self.action_high) for extreme in actions.aminmax(dim=0))
        tolerance = ACTION_TOLERANCE * (maximum - minimum) + 2 * FLOAT32.eps * minimum.abs().maximum(maximum.abs())
        low, high = self.action_low - tolerance, self.action_high + tolerance
        chunks = (actions[row_slice] for row_slice in split_rows(len(actions), actions[0].nbytes))
        outside_count = sum(((chunk < low) | (chunk > high)).sum() for chunk in chunks)
        fraction = int(outside_count) / actions.numel()
        if fraction > MAX_OUT_OF_BOUNDS_FRACTION:
            raise InputError(f"{fraction:.0%} of the dataset's action values lie outside the environment's bounds")
        if fraction > 0:
            logger.warning("%.3g%% of the dataset's action values are out of bounds and are clipped", 100 * fraction)
        margin = ((maximum - minimum) / 2).where(maximum > minimum, maximum.abs().where(maximum != 0, 1))
        low, high = self.action_low, self.action_high
        self.action_low = low.where(low > -UNBOUNDED, low.maximum(minimum - margin))
        self.action_high = high.where(high < UNBOUNDED, high.minimum(maximum + margin))

    def set_env_bounds(self, spaces: Spaces) -> None:
        self.allowed_low.copy_(torch.tensor(spaces.action_low))
        self.allowed_high.copy_(torch.tensor(spaces.action_high))

    def normalize_observation(self, raw: Tensor) -> Tensor:
        """Standardizes `raw`. Values beyond the limit are compressed with asinh, which preserves their order."""
        standardized = (raw - self.observation_mean) / self.observation_std
        clipped = standardized.clamp(-self.observation_limit, self.observation_limit)
        return clipped + (standardized - clipped).clamp(-MAX_EXCESS, MAX_EXCESS).asinh()

    def unregister_limit(self) -> None:
        """Replaces the buffer `observation_limit`, whose elements must be equal, with a float that is not saved."""
        (limit,) = self.observation_limit.unique().tolist()
        del self.observation_limit
        self.observation_limit = limit

    def normalize_action(self, raw: Tensor) -> Tensor:
        span = self.action_high - self.action_low
        return (2 * (raw - self.action_low) / span - 1).where(span > 0, 0)

    def denormalize_action(self, action: Tensor) -> Tensor:
        return torch.lerp(self.action_low, self.action_high, (action + 1) / 2)

    def to_env_action(self, action: Tensor) -> Tensor:
        clipped = self.denormalize_action(action).clamp(self.action_low, self.action_high)
        return clipped.clamp(self.allowed_low, self.allowed_high)

    def forward(self, rows: TensorDictBase) -> TensorDict:
        """Normalizes offline or online transitions for the losses."""
        rows = rows.to(self.reward_scale.device)
        next_step = rows["next"].select("done", "terminated")
        next_step["observation"] = self.normalize_observation(rows["next", "observation"])
        if (reward := rows.get(("next", "reward"), None)) is not None:
            next_step["reward"] = reward * self.reward_scale
        observation = self.normalize_observation(rows["observation"])
        action = self.normalize_action(rows["action"]).clamp(-ACTION_LIMIT, ACTION_LIMIT)
        return TensorDict({"observation": observation, "action": action, "next": next_step}, rows.batch_size)


def _add_missing_limit(normalizer: Normalizer, state_dict: dict[str, Tensor], prefix: str, *unused: object) -> None:
    """Format-1 weights were trained without a limit."""
    if isinstance(normalizer.observation_limit, Tensor):
        state_dict.setdefault(f"{prefix}observation_limit", torch.full_like(normalizer.observation_limit, math.inf))


def compute_statistics(observations: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each column's mean and divisor. Both scale with its unit; an all-zero column has divisor 1."""
    chunks = [observations[row_slice] for row_slice in split_rows(len(observations), observations[0].nbytes)]
    # Accumulated in place: a result kept per chunk would fragment the heap between the large temporaries.
    mean, squared_error = observations.new_zeros(2, observations.shape[1], dtype=torch.float64)
    for chunk in chunks:
        mean += chunk.sum(0, dtype=torch.float64)
    mean /= len(observations)
    for chunk in chunks:
        squared_error += (chunk - mean).square().sum(0)
    std = (squared_error / len(observations)).sqrt()
    minimum, maximum = observations.aminmax(dim=0)
    # A range of a few float32 ULPs is rounding error, which must not be amplified.
    is_constant = maximum - minimum <= 2 * FLOAT32.eps * mean.abs()
    divisor = mean.abs().where(is_constant, std).float()
    return mean.float(), divisor.where(divisor >= FLOAT32.tiny, 1)
