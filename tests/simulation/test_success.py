"""Tests how episode success is determined for metrics, rewards and policy selection."""

import json
import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from builders import read_collected, read_metrics
from gymnasium.vector import AutoresetMode
from rigs import FAST_SETTINGS, Rig, compute_zero_action, make_dataset

from torchrl_suf import collect, decorate, evaluate, finetune, load_dataset, resume
from torchrl_suf.errors import InputError, TrainingError
from torchrl_suf.methods import Algorithm
from torchrl_suf.training.selection import ASSISTED_SCORE, PairedSelectionTest, UnpairedSelectionTest


@pytest.fixture(scope="module")
def offline_run(tmp_path_factory):
    return finetune(make_dataset(), out=tmp_path_factory.mktemp("offline"), pretrain_steps=2, **FAST_SETTINGS)


def make_scripted_env(script, key, autoreset_mode):
    """`script` lists (success, is_intervention) per step. `key` is omitted from `info` when success is false."""

    def get_info(env):
        success, is_intervention = script[env.step_index - 1]
        return ({key: True} if success else {}) | {"is_intervention": is_intervention}

    make_env = partial(Rig, length=len(script), get_info=get_info)
    return (
        make_env if autoreset_mode is None else gym.vector.SyncVectorEnv([make_env] * 2, autoreset_mode=autoreset_mode)
    )


@pytest.mark.parametrize("autoreset_mode", [None, *AutoresetMode])
def test_reported_success_follows_success_rule(autoreset_mode, offline_run):
    generator = np.random.default_rng(0)
    for _ in range(4):
        script = (generator.random((4, 2)) < [0.5, 0.1]).tolist()
        script[0][0] = True
        is_unassisted = not any(is_intervention for _, is_intervention in script)
        for key, settings, expected in [
            ("success", {}, True),
            ("is_success", {}, script[-1][0]),
            ("is_success", {"success_at": "any"}, True),
            ("solved", {"success_key": "solved", "success_at": "last"}, script[-1][0]),
        ]:
            result = evaluate(offline_run, env=make_scripted_env(script, key, autoreset_mode), episodes=2, **settings)
            assert result["success"] == (expected and is_unassisted)
            assert result.get("assisted", 0) == (not is_unassisted)


def test_last_step_success_does_not_terminate_episode(tmp_path):
    env = partial(Rig, get_info=lambda env: {"is_success": env.step_index in (3, 4)})
    run = decorate(compute_zero_action, env=env, steps=20, envs=1, eval_episodes=1, out=tmp_path, **FAST_SETTINGS)
    transitions = read_collected(run)["next"][:10]
    assert transitions["reward"].flatten().tolist() == [0, 0, 1, 1, 0, 0, 0, 0, 0, 0]
    assert not transitions["terminated"].any()
    assert run.summary["base_success"] == run.summary["collecting_success"] == 0


@pytest.mark.parametrize("seed", range(3))
def test_key_set_only_on_success_is_detected_for_any_seed(seed, tmp_path):
    env = partial(Rig, length=2, get_info=lambda env: {"success": True} if env.position > 0.6 else {})
    run = decorate(
        compute_zero_action, env=env, steps=4, envs=1, eval_episodes=1, seed=seed, out=tmp_path, **FAST_SETTINGS
    )
    assert json.loads(run.config.read_text())["reward"] == "success"
    assert all(row["success"] and row["base_success"] for row in read_metrics(run))


@pytest.mark.parametrize("command", ["evaluate", "collect", "finetune", "decorate", "physical"])
def test_missing_success_key_error_lists_info_keys(command, offline_run, tmp_path):
    settings = {"env": partial(Rig, length=2, get_info=lambda env: {"succeed": True}), "success_key": "solved"}
    training = settings | FAST_SETTINGS | {"out": tmp_path, "steps": 10}
    with pytest.raises((InputError, TrainingError), match=r'no info\["solved"\].* has succeed'):
        match command:
            case "evaluate":
                evaluate(offline_run, episodes=2, **settings)
            case "collect":
                collect("random", episodes=2, out=tmp_path, **settings)
            case "finetune":
                finetune(make_dataset(), pretrain_steps=2, eval_episodes=1, **training)
            case _:
                decorate(compute_zero_action, physical=command == "physical", **training)


def test_evaluate_inherits_success_key_from_run(tmp_path):
    env = partial(Rig, get_info=lambda env: {"solved": True, "success": False})
    run = finetune(
        make_dataset(), env=env, success_key="solved", pretrain_steps=2, steps=0, out=tmp_path, **FAST_SETTINGS
    )
    assert run.summary["initial_success"] == evaluate(run, env=env, episodes=1)["success"] == 1


@pytest.mark.parametrize("reward", ["success", "env"])
@pytest.mark.parametrize("key", ["is_intervention", "filtered"])
def test_selection_excludes_interventions_but_not_filtered_actions(key, reward, tmp_path):
    class AssistedRig(Rig):
        def step(self, action):
            is_assisted = len(self.returns) > 10
            *result, _ = super().step(executed := np.float32([is_assisted]))
            return *result, {"success": is_assisted, key: is_assisted, "executed_action": executed}

    settings = FAST_SETTINGS | {"physical": True, "reward": reward, "steps": 60, "warmup": 0, "utd": 0.05}
    summary = decorate(compute_zero_action, env=AssistedRig(length=1), out=tmp_path, **settings).summary
    assert summary["selected_policy"] == ("start" if key == "is_intervention" else "learned")
    assert summary["final_success"] == (key != "is_intervention")


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_assisted_returns_rank_below_all_others(scale):
    start, assisted = [-3 * scale] * 10, [ASSISTED_SCORE] * 10
    assert not PairedSelectionTest(selected_score=-math.inf).should_promote(assisted, assisted, start)
    assert PairedSelectionTest(selected_score=-math.inf).should_promote(start, start, assisted)
    assert not UnpairedSelectionTest(baseline_scores=start).should_promote(assisted, False, 20, 20)
    assert UnpairedSelectionTest(baseline_scores=assisted).should_promote(start, False, 20, 20)


@pytest.mark.parametrize(("length", "steps"), [(5, 400), (50, 400)])
@pytest.mark.parametrize("method", ["auto", "suf", "pex"])
@pytest.mark.slow
def test_physical_run_selects_improved_policy_at_any_episode_length(method, length, steps, tmp_path, without_inductor):
    rates = {"critic_utd": 0.25, "actor_utd": 0.25, "actor_lr": 3e-2, "critic_lr": 3e-2, "gamma": 0.0, "tau": 0.1}
    schedule = {"pretrain_steps": 0, "steps": steps, "actor_ramp_steps": 0, "warmup_steps": 0, "batch_size": 32}
    run = finetune(
        make_dataset(),
        env=(env := Rig(length)),
        physical=True,
        method=method,
        out=tmp_path,
        **FAST_SETTINGS | rates | schedule,
    )
    summary, start_count = run.summary, int(read_metrics(run)[0]["step"]) // length
    assert (summary["selected_policy"], summary["critic_updates"]) == ("learned", steps // 4)
    assert start_count == {5: 10, 50: 4}[length] and f"the start's {start_count}" in summary["selection_reason"]
    assert summary["initial_return"] == pytest.approx(np.mean(env.returns[:start_count]), abs=1e-4)
    assert evaluate(run, env=Rig(length), episodes=2)["return"] > summary["initial_return"] + 0.3 * length


def test_physical_selection_test_runs_enough_episodes_for_significance(tmp_path):
    rates = {"critic_utd": 1, "actor_utd": 1, "actor_lr": 3e-2, "critic_lr": 3e-2, "gamma": 0.0, "actor_ramp_steps": 0}
    settings = FAST_SETTINGS | rates | {"method": "suf", "pretrain_steps": 0, "steps": 40, "eval_episodes": 1}
    assert finetune(make_dataset(), env=Rig, physical=True, out=tmp_path, **settings).summary["best_step"] == 40


def test_collect_labels_success_per_episode(tmp_path):
    def get_info(env):  # the first episode reaches the goal and then leaves it
        return {"is_success": env.step_index == 2 or (env.step_index == 3 and len(env.returns) == 2)}

    transitions = load_dataset(collect("random", env=Rig(3, get_info=get_info), episodes=2, out=tmp_path))
    assert transitions["next", "success"].flatten().tolist() == [False, False, False, False, True, True]


@pytest.mark.parametrize(("key", "expected_rewards"), [("success", [0, 1]), ("is_success", [0, 1, 0, 1])])
def test_demonstration_rewards_follow_env_success_rule(key, expected_rewards, tmp_path, monkeypatch):
    buffers, build_buffer = [], Algorithm.build_buffer
    monkeypatch.setattr(Algorithm, "build_buffer", lambda *args: buffers.append(build_buffer(*args)) or buffers[-1])
    states = np.float32([[0], [1], [2], [3]])
    log = {"obs": states, "next_obs": states + 1, "action": 0 * states, "success": [False, True, False, True]}
    env = partial(Rig, get_info=lambda env: {key: False})
    decorate(compute_zero_action, log, env=env, steps=0, eval_episodes=0, out=tmp_path, **FAST_SETTINGS)
    assert buffers[0][:]["next", "reward"].flatten().tolist() == expected_rewards


def test_resume_does_not_step_physical_env_with_missing_success_key(tmp_path):
    env, settings = (
        Rig(length=1),
        FAST_SETTINGS | {"physical": True, "reward": "success", "steps": 100, "out": tmp_path},
    )
    with pytest.raises(TrainingError, match="in 48 episodes"):
        decorate(compute_zero_action, env=env, **settings)
    with pytest.raises(TrainingError, match="in 48 episodes"):
        resume(tmp_path, env=env, base=compute_zero_action)
    assert env.events.count("s") == 48
