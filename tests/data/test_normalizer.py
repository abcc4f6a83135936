import gymnasium as gym
import numpy as np
import pytest
import torch
from builders import make_transitions

from torchrl_suf.core.spaces import Spaces
from torchrl_suf.data import MixedReplayBuffer
from torchrl_suf.data.normalizer import Normalizer
from torchrl_suf.errors import InputError


def fit_normalizer(rows, low, high, **kwargs):
    return Normalizer(Spaces.from_env(gym.make("Target-v0", low=low, high=high))).fit(rows, **kwargs)


def test_offline_and_online_rows_are_normalized_identically():
    rows = make_transitions()
    rows["action"] = rows["action"] * torch.tensor([2, 0.5]) + torch.tensor([3, -1])
    buffer = MixedReplayBuffer(rows, 64, prepare=fit_normalizer(rows, (1, -1.5), (5, -0.5)))
    buffer.extend(rows)
    offline, online = buffer[:64].exclude("episode"), buffer[64:].exclude("episode")
    assert (offline == online).all()
    observation, reward = rows["observation"].numpy(), rows["next", "reward"].numpy()
    expected = (rows["next", "observation"].numpy() - observation.mean(0)) / observation.std(0)
    np.testing.assert_allclose(online["next", "observation"], expected, atol=1e-5)
    np.testing.assert_allclose(online["next", "reward"], reward / np.sqrt(np.mean(reward**2)), atol=1e-5)
    np.testing.assert_allclose(online["action"], (rows["action"].numpy() - [3, -1]) / [2, 0.5], atol=1e-5)


def test_actions_at_or_beyond_bounds_are_clipped_and_logged(caplog):
    rows = make_transitions(4)
    rows["action"] = torch.tensor([[-2, 2], [2.5, 0], [0, 0], [1, 1.0]])
    actions = fit_normalizer(rows, (-2, -2), (2, 2))(rows)["action"]
    torch.testing.assert_close(actions[:2], torch.tensor([[-0.999, 0.999], [0.999, 0]]))
    assert "12.5% of the dataset's action values" in caplog.text


def test_mostly_out_of_bounds_actions_are_rejected():
    with pytest.raises(InputError, match="outside the environment's bounds"):
        fit_normalizer(make_transitions(), (5, 5), (6, 6))


def test_infinite_bound_is_fitted_and_zero_width_dimension_is_preserved():
    rows = make_transitions(2)
    rows["action"] = torch.tensor([[10.0, 3], [14, 3]])
    normalizer = fit_normalizer(rows, (0, 3), (np.inf, 3))
    assert normalizer.to_env_action(torch.tensor([[-1.0, -1], [1, 1]])).tolist() == [[0, 3], [16, 3]]
    assert normalizer(rows)["action"].tolist() == [[0.25, 0], [0.75, 0]]


def test_constant_column_is_scaled_by_its_value_unless_zero():
    rows = make_transitions()
    rows["observation"][:], rows["next", "reward"][:] = torch.tensor([0.3, 0]), 0
    rows["observation"][0, 0] += 3e-8  # one float32 ULP
    normalizer = fit_normalizer(rows, (-1, -1), (1, 1))
    assert normalizer.normalize_observation(torch.tensor([0.9, 0.5])).tolist() == pytest.approx([2, 0.5])
    assert normalizer.reward_scale == 1


def test_float64_bounds_are_not_crossed_by_rounding():
    env = gym.make("Target-v0")
    env.unwrapped.action_space = gym.spaces.Box(-0.1, 0.3, (2, 1), np.float64)  # both round outwards in float32
    spaces = Spaces.from_env(env)
    assert env.action_space.contains(
        spaces.unflatten_action(Normalizer(spaces).to_env_action(torch.tensor([-1.0, 1])).numpy())
    )


def fit_observations(observations):
    observations = torch.as_tensor(observations).float()
    normalizer = Normalizer(Spaces([observations.shape[1]], [1], "float32", [-1.0], [1.0]))
    normalizer.fit_observations(observations)
    return normalizer


@pytest.mark.parametrize("seed", range(5))
def test_standardization_is_invariant_to_column_units(seed):
    generator = np.random.default_rng(seed)
    observations, units = generator.normal(1, 1, (200, 6)), 10 ** generator.uniform(-25, 25, 6)
    observations[:, 0] = 0.3
    shifted = observations + generator.normal(0, 100, (200, 6))
    expected = fit_observations(observations).normalize_observation(torch.tensor(shifted).float())
    actual = fit_observations(observations * units).normalize_observation(torch.tensor(shifted * units).float())
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_column_with_large_offset_is_standardized(monkeypatch):
    monkeypatch.setattr("torchrl_suf.data.memory.CHUNK_BYTES", 1000)
    observations = np.float32(1e6 + np.random.default_rng(0).uniform(-1, 1, (5000, 1)))
    expected = (observations - observations.mean(dtype=float)) / observations.std(dtype=float)
    actual = fit_observations(observations).normalize_observation(torch.tensor(observations))
    np.testing.assert_allclose(actual, expected, atol=0.06)  # half a float32 ULP of the mean


def test_outliers_of_nearly_constant_column_are_bounded_and_monotonic():
    normalizer = fit_observations([[-1e-20], [1e-20]])
    actual = normalizer.normalize_observation(torch.tensor([[5e-20], [1e-18], [1e-16], [1.0], [-1e30]])).flatten()
    excess = np.array([90, 9990, 1e6])
    expected = 10 + np.log(excess + np.sqrt(excess**2 + 1))
    assert actual.tolist() == pytest.approx([5, *expected, -expected[-1]])


def test_unfitted_and_format_1_scaling_have_no_limit():
    normalizer, observation = fit_observations([[-1], [1]]), torch.tensor([1e7])
    normalizer.load_state_dict(
        {key: value for key, value in normalizer.state_dict().items() if key != "observation_limit"}
    )
    assert normalizer.normalize_observation(observation) == 1e7
    assert Normalizer(Spaces([1], [1], "float32", [-1.0], [1.0])).normalize_observation(observation) == 1e7


@pytest.mark.parametrize("unit", [1e-7, 1, 1e5])
def test_out_of_bounds_actions_are_detected_in_any_unit(unit, caplog):
    rows = make_transitions(4)
    rows["action"] = unit * torch.tensor([[-1, 1 + 2e-6], [1.01, 0], [0, 0], [0.5, -1]])
    fit_normalizer(rows, (-unit, -unit), (unit, unit))
    assert "12.5% of the dataset's action values" in caplog.text
