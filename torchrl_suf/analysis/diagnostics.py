"""The SUF paper's diagnostics: the critic's value bias, and the distance of the policy's actions from the dataset's."""

from collections.abc import Callable
from functools import partial

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_suf.data import MixedReplayBuffer

SAMPLE_COUNT = 1000
MAX_RECENT_TRANSITIONS = 50_000  # bounds the cost of an evaluation in a long run
MAX_BOOTSTRAP_WEIGHT = 0.05

type PolicyFunction = Callable[[Tensor], Tensor]
type QFunction = Callable[[Tensor, Tensor], Tensor]
type Diagnostics = dict[str, float | list[float]]


def compute_action_distance(transitions: TensorDictBase, act: PolicyFunction) -> Diagnostics:
    """Return the mean and 100 quantiles of the squared distance between the policy's and the stored actions."""
    distances = (act(transitions["observation"]) - transitions["action"]).square().sum(-1).cpu()
    quantiles = distances.quantile(torch.linspace(0.005, 0.995, 100))
    return {"action_distance": distances.mean().item(), "action_distances": [float(f"{x:.4g}") for x in quantiles]}


def compute_value_bias(
    transitions: TensorDictBase, q_value: QFunction, act: PolicyFunction, gamma: float
) -> Diagnostics:
    """Return `anb` and `snb`: the mean and standard deviation of |Q - G| / |mean G|, for discounted returns G.

    G bootstraps from the critic at the end of a truncated or unfinished episode, so only the transitions with a small
    bootstrap weight are sampled. The result is empty if the mean of G is 0.

    Args:
        transitions: Episodes, each contiguous and in time order.
        q_value: Maps observations and actions to Q-values.
        act: Maps observations to actions.
        gamma: The discount factor.
    """
    is_last = torch.ones(len(transitions), dtype=torch.bool, device=transitions.device)
    is_last[:-1] = transitions["episode"].diff() != 0
    is_truncated = is_last & ~transitions["next", "terminated"].squeeze(-1)
    rewards = transitions["next", "reward"].squeeze(-1).clone()
    if is_truncated.any():
        final_observations = transitions["next", "observation"][is_truncated]
        rewards[is_truncated] += gamma * q_value(final_observations, act(final_observations))
    returns = _compute_discounted_sums(rewards, is_last, gamma)
    bootstrap_weights = _compute_discounted_sums(gamma * is_truncated, is_last, gamma)
    max_weight = max(MAX_BOOTSTRAP_WEIGHT, bootstrap_weights.kthvalue(max(1, len(transitions) // 4)).values.item())
    usable_indices = (bootstrap_weights <= max_weight).nonzero().squeeze(-1)
    indices = usable_indices[torch.randperm(len(usable_indices))[:SAMPLE_COUNT]]
    if (mean_return := returns[indices].mean()) == 0:
        return {}
    q_values = q_value(transitions["observation"][indices], transitions["action"][indices])
    bias = ((q_values - returns[indices]) / mean_return).abs()
    return {"anb": bias.mean().item(), "snb": bias.std(correction=0).item()}


def _compute_discounted_sums(values: Tensor, is_last: Tensor, gamma: float) -> Tensor:
    sums, running_sum = [], 0.0
    for value, is_episode_end in zip(reversed(values.tolist()), reversed(is_last.tolist()), strict=True):
        running_sum = value if is_episode_end else value + gamma * running_sum
        sums.append(running_sum)
    return torch.tensor(sums[::-1], device=values.device)


def compute_diagnostics(
    buffer: MixedReplayBuffer, act: Callable[..., Tensor], q_value: QFunction, gamma: float
) -> Diagnostics:
    """Return the action distance on the offline transitions of `buffer`, and the value bias on its online ones.

    Args:
        buffer: The replay buffer.
        act: Maps observations and the keyword `explore` to actions.
        q_value: Maps observations and actions to Q-values.
        gamma: The discount factor.
    """
    metrics: Diagnostics = {}
    if buffer.offline_rows:
        transitions = buffer[torch.randint(buffer.offline_rows, (SAMPLE_COUNT,))]
        metrics |= compute_action_distance(transitions, partial(act, explore=False))
    if buffer.online_rows:
        transitions = buffer[buffer.online_index(MAX_RECENT_TRANSITIONS)]
        metrics |= compute_value_bias(transitions, q_value, partial(act, explore=True), gamma)
    return metrics
