"""`decorate --method auto`: a residual at each step, with or without demonstrations."""

import csv

import gymnasium as gym
import numpy as np
import pytest
import torch
from builders import read_collected
from residual_toys import BASES, HIGH, LOW, Drift, biased_reach, chunked, compute_expected_actions
from tensordict import TensorDict
from toys import collect_rollout

from torchrl_suf import decorate, load_dataset, load_policy, resume
from torchrl_suf.collectors.adaptive_timeout import AdaptiveTimeout
from torchrl_suf.collectors.demonstrations import convert_to_decisions, truncate_at_success
from torchrl_suf.config.settings import DecorateSettings
from torchrl_suf.core.spaces import Spaces
from torchrl_suf.core.storage import load_state
from torchrl_suf.errors import InputError
from torchrl_suf.inference.algorithms import build_residual_algorithm, build_residual_parts
from torchrl_suf.networks.views import get_critics


@pytest.fixture
def small(tmp_path):
    sizes = {"steps": 128, "envs": 4, "warmup": 32, "hidden": (16,), "batch_size": 16, "eval_episodes": 2}
    machine = {"compile": False, "progress": False, "device": "cpu", "precision": "fp32"}
    return {"method": "auto", "env": "Drift-v0", "out": tmp_path / "run", "lr": 1e-2, "bound": 0.3} | sizes | machine


def check_episode(rows, make_base, history):
    """The rows hold what the base and the environment give, step by step, under the rows' residuals."""
    length = int(rows["observation"][0, 0])
    actions = compute_expected_actions(length, make_base, history, rows["action"].numpy(), 0.3)
    moved = (rows["next", "observation"] - rows["observation"])[:, 1:3]
    assert moved.numpy() == pytest.approx(actions, abs=1e-3)
    summed = [1, 6] + (rows["observation"][:, 3:] + 0.3 * rows["action"]).numpy() * [2, 4]
    assert summed.clip(LOW, HIGH) == pytest.approx(actions, abs=1e-3)
    assert torch.equal(rows["next", "observation"][:-1], rows["observation"][1:])


@pytest.mark.parametrize("base_name", BASES)
def test_each_step_is_stored_with_the_base_action(base_name, small):
    make_base, history = BASES[base_name]
    run = decorate(make_base(), **small | {"lr": 1e-9}, history=history, narrow=False)
    rows = read_collected(run)
    assert len(rows) == run.summary["env_steps"] and not rows["action"][:32].any()
    assert rows["action"][64:].std() == pytest.approx(0.1, rel=0.2)
    for episode in rows["collector", "traj_ids"].unique():
        check_episode(rows[rows["collector", "traj_ids"] == episode], make_base, history)


@pytest.mark.parametrize("envs", [1, 4])
def test_noise_doubles_over_its_ramp_and_then_stays(envs, small):
    small["hyperparameters"] = {"exploration_ramp_steps": 1024}
    settings = small | {"lr": 1e-9, "utd": 1 / 32, "steps": 1600, "warmup": 64, "envs": envs}
    residuals = read_collected(decorate(BASES["single"][0](), **settings, narrow=False))["action"][64:]
    stds = [part.std().item() for part in residuals.split(256)]
    assert stds == pytest.approx([0.11, 0.135, 0.16, 0.185, 0.2, 0.2], rel=0.1)


def test_one_call_of_a_chunked_base_serves_all_sub_environments(small):
    calls = []
    settings = {"history": 2, "envs": 16, "steps": 960, "warmup": 1000, "eval_episodes": 0, "base_batched": True}
    decorate(lambda history: calls.append(len(history)) or chunked(history), **small | settings)
    assert (
        len(calls) < 70
    )  # two for each chunk: the sub-environments that continue, and those that reset. Unaligned, it is 120


def test_deployed_policy_adds_a_residual_at_each_step(small):
    run = decorate(chunked, **small, history=2, checkpoint_every=1, tau=0.5)
    weights = {name: values.numpy() for name, values in load_state(run.checkpoint)["policies"]["last"].items()}
    policy, env = load_policy(run, "last", base=chunked), Drift(7)
    frames = [env.reset()[0]] * 2
    for step in range(7):
        chunk = chunked(np.stack(frames)) if step % 3 == 0 else chunk  # noqa: F821
        state = (frames[1] - weights["scaling.observation_mean"][:3]) / weights["scaling.observation_std"][:3]
        x = np.concatenate([state, (chunk[step % 3] - [1, 6]) / [2, 4]])
        x = np.maximum(weights["actor.network.hidden.0.weight"] @ x + weights["actor.network.hidden.0.bias"], 0)
        residual = np.tanh(weights["actor.network.head.weight"] @ x + weights["actor.network.head.bias"])
        residual *= weights["scaling.action_high"]
        action = policy(frames[1])
        assert action == pytest.approx((chunk[step % 3] + 0.3 * residual * [2, 4]).clip(LOW, HIGH), abs=1e-5)
        assert abs(residual).max() > 1e-3
        frames = [frames[1], env.step(action)[0]]
    warm = load_state(min(run.collected.glob("0*")))["rows"]["observation"]  # the batch that ends the warm-up
    assert weights["scaling.observation_mean"][:3] == pytest.approx(warm[:, :3].mean(0).numpy(), rel=1e-5)


class StepCounterEnv(gym.Env):
    """It shows the step's number. Every other episode succeeds, at step 4, and the rest last until the time limit."""

    action_space = gym.spaces.Box(-2, 2, (3,), np.float32)
    observation_space = gym.spaces.Box(0, 99, (1,), np.float32)
    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes, self.steps = self.episodes + 1, 0
        return np.float32([0]), {}

    def step(self, action):
        self.steps += 1
        has_succeeded = self.episodes % 2 == 0 and self.steps == 4
        return np.float32([self.steps]), 0.0, False, self.steps == 20, {"success": has_succeeded}


def alternate_action(observation):
    """By 0, 0.1 and 0.5 of half the range while it can still succeed, and wildly after that."""
    return np.float32([0, 0.2, 1] if observation[0] < 4 else [2, 2, 2]) * (-1) ** int(observation[0])


def decorate_step_counter(small, **settings):
    return decorate(
        alternate_action, **small | {"env": StepCounterEnv, "envs": 1, "eval_episodes": 0, "lr": 1e-9} | settings
    )


@pytest.mark.parametrize("envs", [1, 4])
@pytest.mark.slow
def test_bound_per_dimension_follows_the_action_std_of_successes(envs, small):
    run = decorate_step_counter(small, envs=envs, warmup=128, steps=1200)
    fractions = np.array([1 / 5, 1.5 * 0.1 / 0.3, 1])
    assert load_policy(run, "last", base=alternate_action).module.scaling.action_high.numpy() == pytest.approx(
        fractions
    )
    assert read_collected(run)["action"][192:].std(0).numpy() == pytest.approx(0.1 * fractions, rel=0.1)


def test_critics_read_the_executed_action(small):
    run = decorate_step_counter(small, steps=0)
    method, adapter = build_residual_algorithm(run.read_config(), alternate_action)
    adapter.normalizer.action_high.copy_(torch.tensor([0.2, 0.5, 1]))
    seen = []
    method.loss.qvalue_network.module.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    get_critics(method.loss)[0](torch.tensor([[7, 0.1, 0.1, 0.1]]), torch.tensor([[1.0, -1, 1]]))
    assert seen[0][0].tolist() == pytest.approx([7, 0.16, -0.05, 0.4, 1, -1, 1])


@pytest.mark.parametrize(
    ("settings", "late_failure"),
    [
        ({}, 6),
        ({"patience": 3}, 12),
        ({"patience": 0}, 20),
        ({"reward": "env"}, 20),
        ({"physical": True, "reward": "success"}, 20),
        ({"method": "policy-decorator"}, 20),
    ],
)
def test_slow_episode_is_truncated_as_a_failure_after_the_warmup(settings, late_failure, small):
    run = decorate_step_counter(small, warmup=200, steps=400, **settings)
    rows = read_collected(run)
    ends = rows[rows["next", "done"].flatten()]
    failures = ends[~ends["next", "success"].flatten()]
    lengths = failures["next", "observation"][:, 0].tolist()
    assert lengths[:8] == [20] * 8 and lengths[-4:-1] == [late_failure] * 3
    assert not failures["next", "terminated"].any()
    with run.metrics_file.open() as file:
        assert float(list(csv.DictReader(file))[-1]["collecting_success"]) == pytest.approx(0.5, abs=0.05)


def test_patience_requires_the_success_reward(small):
    with pytest.raises(InputError, match=r"--patience .* needs --reward success"):
        decorate_step_counter(small, patience=2, reward="env")


def test_timeout_needs_five_successes_and_drops_old_ones():
    timeout, lengths = AdaptiveTimeout(2, warmup_decisions=0), np.array([10, 19, 20, 59, 60])

    def get_truncated_lengths():
        return lengths[timeout.update_and_check(lengths, np.zeros(5, bool))].tolist()

    timeout.update_and_check(np.full(4, 30), np.ones(4, bool))
    assert get_truncated_lengths() == []
    timeout.update_and_check(np.full(50, 30), np.ones(50, bool))
    assert get_truncated_lengths() == [60]
    timeout.update_and_check(np.full(95, 10), np.ones(95, bool))
    saved, timeout = timeout.state_dict(), AdaptiveTimeout(2, warmup_decisions=1000)
    timeout.load_state_dict(saved)
    assert get_truncated_lengths() == [20, 59, 60]


@pytest.mark.parametrize("with_dataset", [False, True])
def test_resumed_run_equals_an_uninterrupted_one(with_dataset, small, tmp_path):
    small |= {"history": 2, "dataset": collect_rollout("Drift-v0", 40) if with_dataset else (), "checkpoint_every": 1}
    whole = decorate(chunked, **small | {"steps": 200})
    first_batch = len(load_state(sorted(whole.collected.glob("0*"))[0])["rows"]["action"])
    part = resume(
        decorate(chunked, **small | {"steps": first_batch, "out": tmp_path / "part"}), steps=200, base=chunked
    )
    torch.testing.assert_close(*(load_state(run.checkpoint)["phase"]["loss"] for run in (whole, part)), rtol=0, atol=0)


def test_auto_corrects_a_biased_base_from_sparse_reward(small, either_backend):
    small["hyperparameters"] = {"reach_doubling_steps": 200, "exploration_ramp_steps": 1200}
    settings = {"env": "Reach-v0", "envs": None, "steps": 2400, "warmup": 600, "hidden": (32, 32), "batch_size": 128}
    run = decorate(biased_reach, **small | settings | {"bound": 1, "tau": 0.1, "eval_episodes": 32, "compile": True})
    assert set(run.summary["update_modes"].values()) == {"compiled"}
    assert run.summary["base_success"] < 0.5 and run.summary["best_success"] > 0.9


@pytest.mark.parametrize("base_name", BASES)
def test_demonstrations_are_converted_to_residuals(base_name, monkeypatch):
    monkeypatch.setattr("torchrl_suf.collectors.demonstrations.MAX_PARALLEL_EPISODES", 3)
    make_base, history = BASES[base_name]
    settings = DecorateSettings(base="", out="", method="auto", bound=(0.3,), history=history)
    spaces = Spaces([3], [2], "float32", LOW.tolist(), HIGH.tolist())
    transitions = load_dataset(collect_rollout("Drift-v0", 60))
    rows = convert_to_decisions(transitions, *build_residual_parts(settings, spaces, make_base()))
    assert torch.equal(rows["observation"][:, :3], transitions["observation"]) and rows["action"].abs().max() > 1
    base = [1, 6] + rows["observation"][:, 3:].numpy() * [2, 4]
    assert base + 0.3 * rows["action"].numpy() * [2, 4] == pytest.approx(transitions["action"].numpy(), abs=1e-4)
    first = int(transitions["next", "done"].flatten().nonzero()[0]) + 1
    frames = transitions["observation"][[0, 0]].numpy()
    assert base[0] == pytest.approx(np.reshape(make_base()(frames if history else frames[0]), (-1, 2))[0], abs=1e-5)
    frames = transitions["observation"][[first, first]].numpy()
    assert base[first] == pytest.approx(np.reshape(make_base()(frames if history else frames[0]), (-1, 2))[0], abs=1e-5)


@pytest.mark.parametrize(
    ("rewards", "kept", "successes"),
    [([0, 9, 9, 0, 0, 0, 9, 0], [0, 1, 3, 4, 5, 6], [1, 6]), ([1, 2, 3, 1, 2, 3, 1, 2], list(range(8)), [2, 5, 7])],
)
def test_success_step_of_a_demonstration(rewards, kept, successes):
    done = torch.tensor([0, 0, 1, 0, 0, 1, 0, 1]).bool()[:, None]
    after = {"reward": torch.tensor(rewards).float()[:, None], "done": done, "terminated": torch.zeros_like(done)}
    rows = truncate_at_success(TensorDict(row=torch.arange(8), next=after, batch_size=[8]))
    assert rows["row"].tolist() == kept
    for name in ("success", "terminated"):
        assert rows["row"][rows["next", name].flatten()].tolist() == successes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "policy-decorator"}, "learns from no dataset"),
        ({"env": gym.make("Drift-v0"), "dataset": collect_rollout(steps=9), "envs": 1}, "observations have shape"),
        ({"dataset": {k: v for k, v in collect_rollout("Drift-v0", 20).items() if k != "rewards"}}, "needs rewards"),
    ],
)
def test_mismatched_demonstrations_are_refused(settings, message, small):
    with pytest.raises(InputError, match=message):
        decorate(chunked, **small | {"history": 2, "dataset": collect_rollout("Drift-v0", 20)} | settings)
    assert not small["out"].exists()
