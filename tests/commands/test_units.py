"""Rescaling single observation columns changes no result."""

import numpy as np
import onnxruntime
import pytest
from entry_toys import DECORATE, FINETUNE, IMITATE, STATES, build_log, build_observation

from torchrl_suf import decorate, export, finetune, imitate, load_policy

# Powers of two, from about 1e-9 to 1e6, so that rescaling adds no rounding error for training to amplify.
UNITS = [2.0**-20, 256.0, 2.0**-30, 2.0**20]


def train_run(method, units, directory):
    log, env = build_log(units), {"env": "Plant-v0", "env_kwargs": {"units": units}}
    if method == "finetune":
        settings = {"pretrain_steps": 10, "steps": 20, "actor_ramp_steps": 0, "actor_lr": 1e-2, "eval_episodes": 0}
        return finetune(log, out=directory, **env, **settings, **FINETUNE)
    base = imitate(log, out=directory / "base", **IMITATE)
    if method == "imitate":
        return base
    dataset = () if method == "auto" else log
    return decorate(base, dataset, method=method, out=directory / "run", **env, **DECORATE)


def compute_actions(run, units, which="last"):
    return load_policy(run, which)(build_observation(STATES, units))


@pytest.mark.parametrize("method", ["imitate", "finetune", "auto", "fish", "rot"])
@pytest.mark.slow
def test_training_does_not_depend_on_units(method, tmp_path):
    reference = train_run(method, 1.0, tmp_path / "reference")
    rescaled = train_run(method, UNITS, tmp_path / "rescaled")
    expected = compute_actions(reference, 1.0)
    assert compute_actions(rescaled, UNITS) == pytest.approx(expected, abs=1e-6)
    if method != "imitate":
        assert np.abs(expected - compute_actions(reference, 1.0, "best")).max() > 1e-5  # training changed the policy


@pytest.mark.parametrize("unit", [1e-9, 300])
def test_torch_numpy_and_onnx_agree_in_and_out_of_distribution(unit, tmp_path):
    values = np.random.default_rng(0).uniform(0, 2, (100, 1))
    log = {"observation": unit * values, "action": values, "episode": np.arange(100) // 10}
    run = imitate(log, out=tmp_path, **IMITATE)
    observations, policy = np.float32(unit * np.array([[0.2], [1.5], [30], [-1e9]])), load_policy(run)
    expected = policy(observations)
    assert len(np.unique(expected)) > 2
    policy.reset()
    assert np.stack([policy(observation) for observation in observations]) == pytest.approx(expected, abs=1e-5)
    (actions,) = onnxruntime.InferenceSession(export(run) / "policy.onnx").run(None, {"observation": observations})
    assert actions == pytest.approx(expected, abs=1e-5)
