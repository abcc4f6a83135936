"""Every later release must open the run directories of format version 1. Never regenerate these fixtures."""

import json
import shutil

import numpy as np
import pytest
import torch
from builders import read_metrics
from paths import TESTS

from torchrl_suf import finetune, load_dataset, load_policy, resume
from torchrl_suf.errors import InputError

STORED = TESTS / "format_1"
EXPECTED = json.loads((STORED / "expected.json").read_text())
METHOD_RESULTS = json.loads((STORED / "methods/expected.json").read_text())


@pytest.mark.parametrize("which", ["best", "last"])
@pytest.mark.parametrize("command", ["finetune", "imitate", "decorate", "decorate_auto"])
def test_stored_policies_reproduce_their_actions(command, which):
    action = load_policy(STORED / command, which)(np.float32(EXPECTED["observation"]))
    assert action == pytest.approx(EXPECTED[command][which], abs=1e-5)


@pytest.mark.parametrize(
    ("command", "steps", "expected_counts"),
    [
        ("finetune", 20, {"critic_updates": 20, "actor_updates": 5}),
        ("decorate", 20, {"env_steps": 20, "critic_updates": 4}),
        ("decorate_auto", 20, {"env_steps": 20, "critic_updates": 8}),
        ("imitate", None, {"imitation_updates": 8}),
    ],
)
def test_stored_runs_resume(command, steps, expected_counts, tmp_path):
    run = resume(shutil.copytree(STORED / command, tmp_path / "run"), steps=steps)
    assert expected_counts.items() <= run.summary.items()
    assert (run.path / "metrics.csv").read_text().startswith((STORED / command / "metrics.csv").read_text())


def test_stored_pretraining_and_transitions_load(tmp_path):
    assert load_dataset(STORED / "finetune")["next", "reward"].sum() == pytest.approx(EXPECTED["collected_reward"])
    run = finetune(pretrained=STORED / "finetune", out=tmp_path, steps=0, eval_episodes=1)
    stored_return = json.loads((STORED / "finetune/summary.json").read_text())["initial_return"]
    assert run.summary["initial_return"] == pytest.approx(stored_return, rel=1e-4)


@pytest.mark.parametrize("name", sorted(METHOD_RESULTS.keys() - {"observation"}))
def test_every_method_loads_and_resumes_with_the_recorded_results(name, tmp_path, monkeypatch):
    """The expected values are those of 0.1.0, which recorded the runs with a narrow VAE to keep them small."""
    monkeypatch.setattr("torchrl_suf.methods.sung.SUNGConfig.vae_width", 8)
    expected, directory = METHOD_RESULTS[name], shutil.copytree(STORED / "methods" / name, tmp_path / "run")

    def compute_action(which):
        policy = load_policy(directory, which)
        torch.manual_seed(0)
        return policy(np.float32(METHOD_RESULTS["observation"]))

    for which in ("best", "last"):
        assert compute_action(which) == pytest.approx(expected[which], abs=1e-5)
    run = resume(directory, steps=expected["steps"])
    assert compute_action("last") == pytest.approx(expected["resumed"], abs=2e-3)
    assert float(read_metrics(run)[-1]["critic_loss"]) == pytest.approx(expected["critic_loss"], rel=1e-2)


def test_unknown_config_key_is_rejected(tmp_path):
    config = shutil.copytree(STORED / "finetune", tmp_path / "run") / "config.json"
    config.write_text(config.read_text().replace('"batch_size"', '"minibatch_size"'))
    with pytest.raises(InputError, match="does not know: minibatch_size"):
        load_policy(config.parent)


def test_run_without_a_time_limit_resumes_with_the_format_1_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("torchrl_suf.commands.resume.FORMAT_1_TIME_LIMIT", 17)
    config = shutil.copytree(STORED / "finetune", tmp_path / "run") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"env_kwargs": {"max_episode_steps": -1}}))
    assert read_metrics(resume(config.parent, steps=20))[-1]["episode_length"] == "17.0"
