import json
import math
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from builders import build_residual, read_collected, read_metrics
from residual_toys import HIGH, LOW, CountingPolicy, biased_reach, chunked, single
from tensordict import TensorDict
from torch import nn

from torchrl_suf import decorate, evaluate, finetune, load_policy, policy_decorator, resume
from torchrl_suf.cli import main
from torchrl_suf.core.storage import load_state
from torchrl_suf.errors import InputError
from torchrl_suf.simulation.env_factory import EnvConfig
from torchrl_suf.simulation.task_presets import get_task_preset
from torchrl_suf.trainers import Update


@pytest.fixture
def fast_settings(tmp_path):
    return {
        "method": "policy-decorator",
        "env": "Reach-v0",
        "out": tmp_path / "decorated",
        "steps": 128,
        "envs": 4,
        "warmup": 32,
        "horizon": 100,
        "hidden": (16,),
        "batch_size": 16,
        "lr": 1e-2,
        "eval_every": 64,
        "eval_episodes": 3,
        "compile": False,
        "progress": False,
        "device": "cpu",
        "precision": "fp32",
    }


def read_sorted_transitions(run):
    transitions = read_collected(run)
    transitions["episode"] = transitions["collector", "traj_ids"]
    return transitions[transitions["episode"].argsort(stable=True)]


def build_method(**hyperparameters):
    return build_residual("policy-decorator", state_size=3, bound=(0.3, 0.1), hidden=(8, 8), **hyperparameters)


def forward_manually(parameters, x, member=slice(None)):
    layers = {".".join(key[-3:]): value[member] for key, value in parameters.items(True, True)}
    for index in range(2):
        x = (x @ layers[f"hidden.{index}.weight"].T + layers[f"hidden.{index}.bias"]).relu()
    return x @ layers["network.head.weight"].T + layers["network.head.bias"]


def test_critic_actor_and_temperature_losses_match_their_formulas():
    method = build_method(initial_temperature=0.5)
    loss, bound = method.loss, torch.tensor([0.3, 0.1])
    with torch.no_grad():
        for tensor in (
            *loss.actor_network_params.values(True, True),
            *loss.target_qvalue_network_params.values(True, True),
        ):
            tensor.add_(0.1 * torch.randn_like(tensor))
        method.actor.network.head.bias[2:] = 0.7  # a standard deviation that float32 can resolve
        loss.qvalue_network_params["module", "network", "head", "weight"].mul_(100)

    def sample_inputs():
        return {"observation": torch.randn(32, 3), "base_action": 2 * torch.randn(32, 2)}

    end_flags = torch.rand(2, 32, 1) < 0.3
    next_step = sample_inputs() | {"reward": -torch.rand(32, 1), "terminated": end_flags[0], "done": end_flags.any(0)}
    batch = TensorDict(sample_inputs() | {"action": 2 * torch.rand(32, 2) - 1, "next": next_step}, [32])

    def sample_residual(step):
        loc, raw_log_std = forward_manually(loss.actor_network_params, step["observation"]).chunk(2, -1)
        log_std = -20 + 11 * (raw_log_std.tanh() + 1)
        noise = torch.randn(32, 2, generator=torch.Generator().manual_seed(1))
        residual = (loc + log_std.exp() * noise).tanh()
        density = -noise.square() / 2 - log_std - math.log(2 * math.pi) / 2 - (1 - residual.square()).log()
        return residual, density.sum(1, keepdim=True)

    def compute_q_values(parameters, step, residual):
        inputs = torch.cat([step["observation"], step["base_action"] + bound * residual], 1)
        return torch.stack([forward_manually(parameters, inputs, member) for member in range(2)])

    residual, log_prob = sample_residual(batch["next"])
    soft_value = compute_q_values(loss.target_qvalue_network_params, batch["next"], residual).amin(0) - 0.5 * log_prob
    target = next_step["reward"] + 0.97 * ~end_flags[0] * soft_value
    residual, log_prob = sample_residual(batch)
    expected = {
        "critic": (compute_q_values(loss.qvalue_network_params, batch, batch["action"]) - target)
        .square()
        .mean((1, 2))
        .sum(),
        "actor": (0.5 * log_prob - compute_q_values(loss.qvalue_network_params, batch, residual).amin(0)).mean(),
        "temperature": -math.log(0.5) * (log_prob - 2).mean(),
    }
    for name, update in method.build_online_updates().items():
        update.optimizer.param_groups[0]["lr"] = 0
        torch.manual_seed(1)
        actual = update.apply_gradient_step(batch.clone())[0].item()
        assert actual == pytest.approx(expected[name].item(), rel=1e-3), name


def test_an_untrained_residual_is_nearly_zero_even_when_sampled():
    actor = build_method().actor
    assert actor(torch.randn(100, 3))[1].log().detach() == pytest.approx(torch.full((100, 2), -9), abs=0.3)
    assert actor.act(torch.randn(100, 3), explore=True).abs().max() < 0.02


def test_stacked_networks_have_separate_gradient_clipping():
    weights, biases = nn.Parameter(torch.zeros(2, 1, 2)), nn.Parameter(torch.zeros(2, 1))
    gradients = torch.tensor([[[20.0, 20]], [[0.1, 0.2]]]), torch.tensor([[10.0], [0.2]])

    def loss(batch):
        return (weights * gradients[0]).sum() + (biases * gradients[1]).sum()

    Update(loss, torch.optim.SGD([weights, biases], lr=1), max_grad_norm=3, stacked=True).apply_gradient_step(
        TensorDict()
    )
    assert torch.cat([weights[:, 0], biases], 1).detach() == pytest.approx(-torch.tensor([[2, 2, 1], [0.1, 0.2, 0.2]]))


def test_buffer_stores_each_decision_as_executed(fast_settings):
    settings = {"env": "Drift-v0", "steps": None, "decisions": 200, "history": 2, "bound": [0.3, 0.1], "horizon": 200}
    run = decorate(chunked, **fast_settings | settings | {"warmup": 160})
    transitions, steps = read_sorted_transitions(run), 0
    for episode in transitions["episode"].unique():
        decisions = transitions[transitions["episode"] == episode]
        env = gym.make("Drift-v0", length=int(decisions["observation"][0, 0]))
        frames = [env.reset()[0]] * 2
        for transition in decisions:
            base, reward = chunked(np.stack(frames)), 0
            assert transition["base_action"] == pytest.approx(((base - [1, 6]) / [2, 4]).ravel(), abs=1e-4)
            for action in base + transition["action"].reshape(3, 2).numpy() * np.float32([0.6, 0.4]):
                observation, step_reward, terminated, truncated, _ = env.step(action.clip(LOW, HIGH))
                frames, reward, steps = [frames[1], observation], reward + step_reward, steps + 1
                if terminated or truncated:
                    break
            next_step = transition["next"]
            assert next_step["observation"] == pytest.approx(observation, abs=1e-4)
            assert next_step["base_action"] == pytest.approx(
                ((chunked(np.stack(frames)) - [1, 6]) / [2, 4]).ravel(), abs=1e-4
            )
            assert next_step["reward"].item() == pytest.approx(reward, abs=1e-4)
            assert (next_step["terminated"].item(), next_step["done"].item()) == (terminated, terminated or truncated)
    assert (transitions["action"] == 0).all(1).float().mean() == pytest.approx(0.5, abs=0.1)
    counts = {name: run.summary[name] for name in ("env_steps", "decisions", "critic_updates", "actor_updates")}
    assert counts == {"env_steps": steps, "decisions": 200, "critic_updates": 10, "actor_updates": 10}


def test_steps_count_env_steps_regardless_of_chunk_length(fast_settings):
    summary = decorate(chunked, **fast_settings | {"env": "Drift-v0", "history": 2, "steps": 300}).summary
    assert 300 <= summary["env_steps"] < 300 + 4 * 3 and summary["decisions"] < 140


def test_success_terminates_and_early_failure_gets_the_discounted_penalty(fast_settings):
    settings = {"env_kwargs": {"falls_beyond": 1.0}, "bound": 1, "horizon": 0, "warmup": 1000, "steps": 1000}
    next_step = read_sorted_transitions(decorate(biased_reach, **fast_settings | settings))["next"]
    distance = next_step["observation"].norm(dim=1)
    reward, terminated = next_step["reward"][:, 0], next_step["terminated"][:, 0]
    is_success, is_failure = distance < 0.15, distance > 1
    assert is_success.any() and is_failure.any() and (terminated == is_success | is_failure).all()
    assert reward == pytest.approx(torch.where(is_success, 0, torch.where(is_failure, -1 / (1 - 0.97), -1)), rel=1e-5)


@pytest.mark.parametrize("env", ["Reach-v0", pytest.param("TensorReach-v0", marks=pytest.mark.slow)])
def test_residual_corrects_a_biased_base_from_sparse_reward(fast_settings, env):
    settings = {"env": env, "env_kwargs": {"num_envs": 16} if "Tensor" in env else {}, "envs": None, "bound": 0.3}
    settings |= {"steps": 2400, "warmup": 800, "horizon": 200, "hidden": (32, 32), "batch_size": 128, "lr": 3e-3}
    settings |= {"initial_temperature": 0.02, "eval_every": 1200, "eval_episodes": 32}
    run = decorate(biased_reach, **fast_settings | settings)
    assert run.summary["base_success"] < 0.5 and run.summary["final_success"] > 0.9
    assert run.summary["collecting_success"] == float(read_metrics(run)[-1]["collecting_success"]) > 0.3
    assert evaluate(run, base=biased_reach, episodes=32)["success"] > 0.9


def test_a_batched_environment_keeps_its_tensors_on_its_device(fast_settings):
    devices = set()

    def base(observations):
        action = torch.clamp(0.2 - observations, -1, 1)
        devices.add(observations.device.type)
        return action

    run = decorate(base, **fast_settings | {"env": "TensorReach-v0", "env_kwargs": {"num_envs": 8}, "envs": None})
    transitions = read_sorted_transitions(run)
    executed = (biased_reach(transitions["observation"]) + 0.1 * transitions["action"]).clamp(-1, 1)
    torch.testing.assert_close(transitions["next", "observation"], transitions["observation"] + 0.5 * executed)
    assert devices == {gym.make("TensorReach-v0", num_envs=2).unwrapped.device.type}


class StochasticBase(nn.Module):
    def forward(self, history):
        return torch.tensor(chunked(history.numpy())) + 0.1 * torch.randn(*history.shape[:-2], 3, 2)


@pytest.mark.parametrize(("make_base", "history"), [(CountingPolicy, None), (StochasticBase, 2)])
def test_resumed_run_equals_uninterrupted_run(fast_settings, tmp_path, make_base, history):
    fast_settings |= {"env": "Drift-v0", "history": history, "steps": None}
    uninterrupted = decorate(make_base(), **fast_settings | {"decisions": 192})
    resumed = decorate(make_base(), **fast_settings | {"decisions": 64, "out": tmp_path / "resumed"})
    resume(resumed, steps=192, base=make_base())
    weights = (load_state(run.checkpoint)["phase"]["loss"] for run in (uninterrupted, resumed))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert read_metrics(uninterrupted) == read_metrics(resumed)


def test_compiled_equals_eager(fast_settings, tmp_path, either_backend):
    eager = decorate(biased_reach, **fast_settings | {"steps": 64, "lr": 1e-3})
    compiled = decorate(
        biased_reach, **fast_settings | {"steps": 64, "lr": 1e-3, "compile": True, "out": tmp_path / "compiled"}
    )
    assert list(compiled.summary["update_modes"].values()) == ["compiled"] * 3
    weights = (load_state(run.checkpoint)["phase"]["loss"] for run in (eager, compiled))
    torch.testing.assert_close(*weights, atol=2e-4, rtol=0)


def test_the_deployed_policy_is_the_base_plus_one_residual_per_chunk(fast_settings):
    run = decorate(chunked, **fast_settings | {"env": "Drift-v0", "history": 2, "bound": [0.3, 0.1]})
    weights = load_state(run.checkpoint)["policies"]["last"]
    first, head = (
        [weights[f"actor.network.{name}.{parameter}"].numpy() for parameter in ("weight", "bias")]
        for name in ("hidden.0", "head")
    )

    @policy_decorator(run, "last")
    def policy(history):
        """The docstring of the base."""
        return chunked(history)

    env = gym.make("Drift-v0", length=7)
    for _ in range(2):
        policy.reset()
        frames = [env.reset()[0]] * 2
        for step in range(7):
            if step % 3 == 0:
                residual = np.tanh(head[0] @ np.maximum(first[0] @ frames[1] + first[1], 0) + head[1])[:6].reshape(3, 2)
                expected = (chunked(np.stack(frames)) + residual * [0.6, 0.4]).clip(LOW, HIGH)
            action = policy(frames[1])
            assert action == pytest.approx(expected[step % 3], abs=1e-5) and action.dtype == np.float32
            frames = [frames[1], env.step(action)[0]]
    assert np.abs(residual).max() > 0.05 and policy.__doc__ == "The docstring of the base."
    with pytest.raises(InputError, match="pass it again"):
        load_policy(run)
    with pytest.raises(InputError, match="gave 3 actions at a time"):
        load_policy(run, base=lambda history: np.float32([1, 6]))(frames[1])


def test_deployed_policy_resets_individual_envs(fast_settings):
    run = decorate(chunked, **fast_settings | {"env": "Drift-v0", "history": 2})
    observations = np.random.default_rng(0).normal(size=(8, 2, 3)).astype(np.float32)
    batched_policy, *single_policies = (load_policy(run, "last", base=chunked) for _ in range(3))
    for step, pair in enumerate(observations):
        if step == 4:
            batched_policy.reset([False, True])
            single_policies[1].reset()
        expected = np.stack([single_policies[0](pair[0]), single_policies[1](pair[1])])
        assert batched_policy(pair) == pytest.approx(expected, abs=1e-5)


class ImageBase:
    def __call__(self, observation):
        return biased_reach(self.encode(observation)[..., :2])

    def encode(self, observation):
        return (observation["camera"][..., 0, 0, :] - 128.0) / 50


@pytest.mark.parametrize(
    ("settings", "input_size"),
    [({}, 2), ({"features": "encode"}, 3), ({"features": "encode", "residual_keys": ["state"]}, 5)],
)
def test_the_base_reads_images_while_the_residual_reads_state_or_features(fast_settings, settings, input_size):
    run = decorate(ImageBase(), **fast_settings | settings | {"env_kwargs": {"with_camera": True}})
    transitions = read_sorted_transitions(run)
    assert transitions["observation"].shape[1] == input_size
    assert transitions["base_action"] == pytest.approx(biased_reach(transitions["observation"][:, :2]), abs=0.021)
    assert evaluate(run, base=ImageBase(), episodes=2)["episodes"] == 2


@pytest.mark.slow
def test_run_with_a_stored_base_is_self_contained(fast_settings, quick, tmp_path):
    tuned = finetune(**quick)
    fast_settings |= {"env": None, "bound": 0.01, "reward": "env"}
    first_run = decorate(tuned, **fast_settings)
    nested_run = decorate(first_run, **fast_settings | {"out": tmp_path / "twice"})
    torch.onnx.export(load_policy(tuned).module, (torch.zeros(1, 2),), tmp_path / "base.onnx", verbose=False)
    from_file = decorate(tmp_path / "base.onnx", **fast_settings | {"out": tmp_path / "from-file", "env": "Target-v0"})
    observation = np.array([0.3, -0.5])
    expected = load_policy(tuned)(observation)
    for path in (tuned.path, first_run.path):
        shutil.rmtree(path)
    (tmp_path / "base.onnx").unlink()
    for run in (nested_run, from_file):
        assert 0 < np.abs(load_policy(resume(run, steps=160), "last")(observation) - expected).max() <= 0.0201


def test_cli_imports_a_base_from_the_working_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_controller.py").write_text("def act(observation):\n    return -observation.clip(-1, 1)\n")
    flags = "--env Reach-v0 --steps 32 --bound 0.1 0.2 --eval-episodes 2 --no-progress --out run"
    assert main(["decorate", "--base", "my_controller:act", *flags.split()]) == 0
    assert "base_success        1\n" in capsys.readouterr().out
    assert main(["resume", "run", "--steps", "64"]) == 0
    assert main(["evaluate", "run", "--episodes", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["success"] == 1


@pytest.mark.parametrize(
    ("base", "settings", "message"),
    [
        (single, {}, "the base fails on an observation of shape"),
        ("no_such_module:act", {}, "cannot be imported"),
        ("no/such/run", {}, "not a run directory"),
        ("missing.onnx", {}, "cannot be read as ONNX"),
        (biased_reach, {"env": None}, "--env"),
        (biased_reach, {"env": "CartPole-v1"}, "continuous"),
        (biased_reach, {"bound": 0}, "not all zero"),
        (biased_reach, {"bound": [0.1] * 3}, "one per action dimension"),
        (biased_reach, {"decisions": 5}, "not both"),
        (biased_reach, {"features": "encode"}, "no method encode"),
        (biased_reach, {"residual_keys": ["state"]}, "no entry state"),
        (single, {"env": "Drift-v0", "reward": "success"}, "gave no info"),
    ],
)
def test_invalid_input_is_rejected_before_any_write(fast_settings, base, settings, message):
    with pytest.raises(InputError, match=message):
        decorate(base, **fast_settings | settings)
    assert not fast_settings["out"].exists()


def test_adroit_uses_the_paper_presets(fast_settings):
    run = decorate(
        lambda x: np.zeros(28),
        **fast_settings | {"env": "AdroitHandDoorSparse-v1", "steps": 0, "horizon": None, "eval_episodes": 1},
    )
    settings = run.read_config().settings
    assert (settings.bound, settings.horizon, settings.reward) == ((0.3,), 100_000, "success")
    assert read_metrics(run)[0]["episode_length"] == "300.0"
    assert get_task_preset(EnvConfig("gymnasium_robotics:AdroitHandRelocate-v1")).get_exploration(4) == (0.1, 300_000)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["StackCube-v1", "PegInsertionSide-v1"])
def test_maniskill_tasks_train(fast_settings, task):
    pytest.importorskip("mani_skill")
    action_size = 4 if task == "StackCube-v1" else 7
    run = decorate(lambda x: np.zeros(action_size), **fast_settings | {"env": task, "envs": 2, "eval_episodes": 1})
    assert (run.summary["critic_updates"], read_metrics(run)[0]["episode_length"]) == (24, "200.0")
