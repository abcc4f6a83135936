import numpy as np
import pytest
import torch
from tensordict import TensorDict

from torchrl_suf.analysis.collapse import compute_normalized_cumulative_drop
from torchrl_suf.analysis.diagnostics import compute_action_distance, compute_value_bias


@pytest.mark.parametrize(
    ("returns", "random_return", "expected"),
    [
        ([100, 120, 130], 5, 0),
        ([100, 50, 100], 5, 0.25),  # a triangular drop of 50% averages 25%
        ([100, 50, 200], 5, 0.25),  # a later gain does not offset the drop
        ([-200, -700, -200], -1200, 0.25),  # the scale is the margin over a random policy
        ([-1199, -1798.5, -1199], -1200, 0.25),  # with a negligible margin, the scale is abs(returns[0])
        ([0, -4, 0], 0, 0.5),
        ([0, 0, 0], 0, 0),
    ],
)
def test_ncd_scales_the_mean_drop(returns, random_return, expected):
    assert compute_normalized_cumulative_drop([0, 10, 20], returns, random_return) == pytest.approx(expected)


def test_ncd_equals_the_mean_over_interpolated_steps():
    steps, returns = [0, 500, 1000, 5000], [80, 20, 60, 70]
    interpolated = np.interp(np.arange(5001), steps, returns)
    assert compute_normalized_cumulative_drop(steps, returns) == pytest.approx(
        np.mean((80 - interpolated) / 80), abs=1e-4
    )


def build_episodes(lengths, terminated):
    """Every reward is 1, and the observation is the number of remaining steps."""
    remaining = torch.cat([torch.arange(length, 0, -1.0) for length in lengths]).unsqueeze(1)
    next_step = {
        "observation": remaining - 1,
        "reward": torch.ones_like(remaining),
        "terminated": (remaining == 1) & terminated,
    }
    episode_ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    return TensorDict(
        observation=remaining, action=remaining, next=next_step, episode=episode_ids, batch_size=[len(remaining)]
    )


def test_value_bias_matches_manual_computation():
    returns = np.array([1.5, 1, 1.75, 1.5, 1])
    bias = abs(2 - returns) / returns.mean()
    transitions = build_episodes([2, 3], True)
    measured = compute_value_bias(transitions, lambda s, a: torch.full((len(s),), 2.0), lambda s: s, gamma=0.5)
    assert measured == pytest.approx({"anb": bias.mean(), "snb": bias.std()})


def test_value_bias_bootstraps_at_truncation():
    def compute_bias(q):
        transitions = build_episodes([100, 60], False)
        return compute_value_bias(transitions, lambda s, a: torch.full((len(s),), q), lambda s: s, gamma=0.9)

    assert compute_bias(10.0)["anb"] == pytest.approx(0, abs=1e-5)
    assert compute_bias(15.0)["anb"] == pytest.approx(0.5, abs=0.02)


def test_action_distance_reports_mean_and_quantiles():
    transitions = TensorDict(observation=torch.zeros(2, 2), action=torch.tensor([[3.0, 4], [0, 1]]), batch_size=[2])
    metrics = compute_action_distance(transitions, lambda observation: observation)
    assert metrics["action_distance"] == 13
    assert metrics["action_distances"] == pytest.approx([1 + 0.24 * (index + 0.5) for index in range(100)], rel=1e-3)
