"""Policy selection replaces the initial policy only with a significantly better one."""

import csv
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from residual_toys import biased_reach
from toys import collect_rollout, write_hdf5

from torchrl_suf import decorate, finetune, load_policy
from torchrl_suf.analysis import significance
from torchrl_suf.analysis.significance import compute_paired_p_value, compute_unpaired_p_value
from torchrl_suf.core.seeds import Stream, derive_seed
from torchrl_suf.training.selection import PairedSelectionTest, UnpairedSelectionTest

OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (5, 2))


@pytest.mark.parametrize(("wins", "losses", "ties"), [(3, 0, 0), (8, 2, 40), (5, 5, 0), (0, 0, 9)])
def test_paired_p_value_equals_the_sign_test_on_binary_scores(wins, losses, ties):
    candidate, baseline = [1] * wins + [0] * losses + [1] * ties, [0] * wins + [1] * losses + [1] * ties
    exact = sum(math.comb(wins + losses, k) for k in range(wins, wins + losses + 1)) / 2 ** (wins + losses)
    assert compute_paired_p_value(candidate, baseline) == pytest.approx(exact, abs=0.015)


@pytest.mark.parametrize("shift", [0, -1e6])
def test_unpaired_p_value_equals_the_exact_permutation_test(shift):
    candidate, baseline = np.array([5.1, 6.2, 7.3]) + shift, np.array([0.1, 0.2]) + shift
    assert compute_unpaired_p_value(candidate, baseline) == pytest.approx(1 / math.comb(5, 2), abs=0.01)
    assert compute_unpaired_p_value(baseline, candidate) == 1


def run_paired_selection(rng, gain):
    test = PairedSelectionTest()
    test.set_baseline(rng.normal(size=10))
    for _ in range(30):
        evaluation = rng.normal(gain, size=10)
        is_candidate = test.is_candidate(evaluation)
        if is_candidate and test.should_promote(evaluation, rng.normal(gain, size=20), rng.normal(size=20)):
            return True
    return False


def run_unpaired_selection(rng, gain):
    test = UnpairedSelectionTest()
    return any(test.should_promote([rng.normal(gain * (step > 10))], step <= 10, step, 200) for step in range(1, 201))


@pytest.mark.parametrize("run_selection", [run_paired_selection, run_unpaired_selection])
def test_repeated_testing_bounds_false_positives_and_detects_a_gain(run_selection, monkeypatch):
    monkeypatch.setattr(significance, "PERMUTATION_COUNT", 199)
    rng = np.random.default_rng(0)
    assert np.mean([run_selection(rng, gain=0) for _ in range(200)]) <= 0.1
    assert np.mean([run_selection(rng, gain=2) for _ in range(30)]) >= 0.9


def compute_mean_return(policy, seeds):
    env, totals = gym.make("Target-v0"), []
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        totals.append(0)
        for _ in range(10):
            observation, reward, *_ = env.step(policy(observation))
            totals[-1] += reward
    return np.mean(totals)


@pytest.mark.parametrize("eval_episodes", [3, 0])
@pytest.mark.parametrize("improves", [True, False])
@pytest.mark.slow
def test_only_a_better_policy_replaces_the_initial_policy(improves, eval_episodes, quick, tmp_path, without_inductor):
    columns = collect_rollout(steps=2000)
    columns["rewards"] *= 1 if improves else -1
    settings = quick | {"dataset": write_hdf5(tmp_path / "d.h5", **columns), "backbone": "td3bc", "pretrain_steps": 0}
    learning = {"gamma": 0, "offline_ratio": 1, "critic_lr": 1e-2, "actor_lr": 3e-3, "actor_ramp_steps": 0}
    budget = {"warmup_steps": 90, "steps": 400, "actor_utd": 1, "eval_every": 100, "compile": True, "batch_size": 64}
    baseline = load_policy(finetune(**settings | {"steps": 0, "out": tmp_path / "start"}))
    run = finetune(**settings | learning | budget | {"eval_episodes": eval_episodes})
    best, last = load_policy(run), load_policy(run, "last")
    assert (compute_mean_return(last, range(20)) > compute_mean_return(baseline, range(20))) == improves
    assert (run.summary["best_step"] > 0) == improves
    if improves:
        assert compute_mean_return(best, range(20)) > compute_mean_return(baseline, range(20)) + 3
    else:
        assert (best(OBSERVATIONS) == baseline(OBSERVATIONS)).all()
    if eval_episodes:
        report_seeds = [derive_seed(0, Stream.REPORT, 0, i) for i in range(20)]
        assert run.summary["best_return"] == pytest.approx(compute_mean_return(best, report_seeds), rel=1e-4)
    else:
        assert "best_return" not in run.summary


@pytest.mark.parametrize(
    ("test_class", "stored"),
    [
        (PairedSelectionTest, {"start": [1.0], "kept": 2.0, "held": 3, "failed": 4}),
        (
            UnpairedSelectionTest,
            {"start": [1.0], "latest": [2.0], "since": 3, "kept": 4.0, "start_steps": 5, "tested_episodes": 6},
        ),
    ],
)
def test_checkpoint_keys_map_to_the_same_fields(test_class, stored):
    test = test_class(*stored.values())
    assert test.state_dict() == stored
    for state, expected in ((stored, test), ({}, test_class())):
        restored = test_class()
        restored.load_state_dict(state)
        assert restored == expected


def test_failed_trial_rejects_an_outlier_evaluation():
    test = PairedSelectionTest()
    test.set_baseline([0, 0, 0, 0])
    assert test.is_candidate(outlier := [9, 9, 9, 9])
    assert not test.should_promote(outlier, [1, -1] * 10, [0] * 20)
    assert test.significance_level == pytest.approx(0.1 / 6)


@pytest.mark.parametrize("method", ["auto", "policy-decorator"])
def test_best_policy_equals_the_base_when_the_residual_is_worse(method, tmp_path):
    def compute_optimal_action(observation):
        return torch.as_tensor(observation).float()

    settings = {"steps": 128, "warmup": 0, "lr": 0.1, "hidden": (8,), "batch_size": 8, "compile": False, "envs": 2}
    run = decorate(compute_optimal_action, env="Target-v0", method=method, reward="env", out=tmp_path, **settings)
    base_actions = OBSERVATIONS.astype(np.float32)
    assert (load_policy(run, base=compute_optimal_action)(OBSERVATIONS) == base_actions).all()
    assert (load_policy(run, "last", base=compute_optimal_action)(OBSERVATIONS) != base_actions).any()


def test_first_online_evaluation_uses_only_the_pretrained_policy(quick):
    run = finetune(**quick | {"method": "pex", "steps": 0, "eval_episodes": 4})
    with run.metrics_file.open() as file:
        *_, pretrained, first = csv.DictReader(file)
    assert (pretrained["phase"], first["phase"]) == ("pretrain", "online")
    assert run.summary["initial_return"] == pytest.approx(float(pretrained["return"]))


def test_first_evaluation_excludes_the_untrained_residual(tmp_path):
    settings = {"method": "residual-rl", "env": "Reach-v0", "reward": "env", "hidden": (8,), "eval_episodes": 4}
    summary = decorate(biased_reach, **settings, steps=16, out=tmp_path, compile=False, progress=False).summary
    assert summary["initial_return"] == pytest.approx(summary["base_return"])
    assert summary["final_return"] != pytest.approx(summary["base_return"])
