"""The idea of each baseline of `decorate`, against values computed independently."""

import math
from copy import deepcopy

import numpy as np
import pytest
import torch
from builders import build_residual, read_collected
from residual_toys import CountingPolicy, biased_reach
from tensordict import TensorDict
from torch import nn
from toys import collect_rollout

from torchrl_suf import decorate, imitate, load_dataset, load_policy
from torchrl_suf.collectors.demonstrations import group_into_chunks
from torchrl_suf.core.spaces import Spaces
from torchrl_suf.core.storage import load_state
from torchrl_suf.data import MixedReplayBuffer
from torchrl_suf.errors import InputError
from torchrl_suf.methods import q_values
from torchrl_suf.methods.tunable_base import BaseNetwork

SPACES = Spaces([2], [2], "float32", [-1.0] * 2, [1.0] * 2)
POINTS = np.random.default_rng(0).uniform(-1, 1, (20, 2)).astype(np.float32)
MACHINE = {"compile": False, "progress": False, "device": "cpu", "precision": "fp32"}


@pytest.fixture
def small(tmp_path):
    sizes = {"steps": 128, "envs": 4, "warmup": 64, "hidden": (16,), "batch_size": 16, "eval_episodes": 2, "utd": 0.125}
    return {"env": "Reach-v0", "out": tmp_path / "run", "lr": 1e-2} | sizes | MACHINE


def steps(observations, rewards=0.0, ends=(-1,), terminated=()):
    observations = torch.as_tensor(observations).float()
    flags = {name: torch.zeros(len(observations), 1, dtype=torch.bool) for name in ("done", "terminated", "success")}
    flags["done"][list(ends)], flags["terminated"][list(terminated)] = True, True
    after = flags | {
        "observation": observations,
        "reward": torch.zeros(len(observations), 1) + torch.tensor(rewards).view(-1, 1),
    }
    return TensorDict(
        observation=observations, action=torch.zeros(len(observations), 2), next=after, batch_size=[len(observations)]
    )


def stub_critics(method, function):
    """Every critic and target gives `function` of its inputs."""
    method.loss.qvalue_network.module.network.forward = lambda inputs: function(inputs)[..., None]


def get_executed_actions(rows):
    return 2 * (rows["next", "observation"] - rows["observation"])[:, :2]


@pytest.mark.parametrize(("method", "base"), [("residual-rl", biased_reach), ("sac", None)])
def test_unbounded_residual_applies_from_the_first_step(method, base, small):
    rows = read_collected(run := decorate(base, method=method, **small))[:64]
    alone = biased_reach(rows["observation"]) if base else 0
    torch.testing.assert_close(get_executed_actions(rows), (alone + rows["action"]).clamp(-1, 1))
    assert rows["action"].all() and rows["action"].std() == pytest.approx(3**-0.5, rel=0.15)
    assert ("base_success" in run.summary) == (base is not None)


def test_dawn_warms_up_with_the_base_alone(small):
    rows = read_collected(decorate(biased_reach, method="dawn", critic_width=8, **small))
    assert not rows["action"][:64].any() and rows["action"][64:].all()


def test_dawn_has_the_published_temperature_and_critics():
    loss = build_residual("dawn", bound=(0.1,)).loss
    assert loss.log_alpha.exp().item() == pytest.approx(0.01)
    batch = TensorDict(observation=torch.randn(5, 2), base_action=torch.randn(5, 2), batch_size=[5])
    residual, weights = torch.randn(5, 2), loss.qvalue_network_params.data["module", "network"]
    weights["blocks", "1", "norm", "weight"].normal_()
    assert weights["blocks", "1", "up", "weight"].shape == (2, 2048, 512)
    assert weights["head", "weight"].std().item() == pytest.approx(1 / math.sqrt(3 * 512), rel=0.1)  # Linear's default

    def apply_layer(x, *key):
        return x @ weights[*key, "weight"][0].T + weights[*key, "bias"][0]

    x = apply_layer(torch.cat([batch["observation"], batch["base_action"] + 0.1 * residual], 1), "projection")
    for block in ("0", "1"):
        x = x + apply_layer(apply_layer(x, "blocks", block, "up").relu(), "blocks", block, "down")
        x = (x - x.mean(1, keepdim=True)) / (x.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
        x = x * weights["blocks", block, "norm", "weight"][0] + weights["blocks", block, "norm", "bias"][0]
    torch.testing.assert_close(q_values(loss, batch, residual)[0], apply_layer(x, "head")[:, 0], rtol=0, atol=1e-4)


def test_jsrl_switches_to_the_learner_after_the_roll_in(small, monkeypatch):
    monkeypatch.setattr("torchrl_suf.methods.jsrl._compute_mean_episode_length", lambda rows: 3)
    run = decorate(biased_reach, method="jsrl", **small | {"reward": "env"})
    rows = read_collected(run)
    torch.testing.assert_close(rows["action"], get_executed_actions(rows))
    is_bases = (rows["action"] - biased_reach(rows["observation"])).abs().amax(1) < 1e-6
    assert is_bases[:64].all()

    policy = load_policy(run, "last", base=biased_reach)
    for _ in range(2):
        policy.reset()
        assert [(policy(point) == biased_reach(point)).all() for point in POINTS[:5]] == [True] * 3 + [False] * 2


def test_jsrl_shortens_the_roll_in_while_returns_hold():
    jsrl, guided = build_residual("jsrl", warmup_steps=100, steps_per_score=10), []
    buffer = MixedReplayBuffer(steps(torch.zeros(0, 2), ends=()), 200, offline_ratio=0)
    buffer.extend(steps(torch.zeros(110, 2), ends=(29, 79, 89), terminated=(29, 79)))
    jsrl.observe_frames(buffer, 100, 109)
    for number, episode_return in enumerate([100, 96, 70, 130, 200]):  # averages 100, 98, 89, 99, 119
        guided.append(jsrl.loss.guided.item())
        buffer.extend(steps(torch.zeros(10, 2), episode_return / 10))
        jsrl.observe_frames(buffer, 109 + 10 * number, 119 + 10 * number)
    assert [*guided, jsrl.loss.guided.item()] == [40, 30, 20, 20, 10, 0]


def test_resfit_values_the_clipped_sum_and_trains_its_critics_first(small):
    resfit = build_residual("resfit", gamma=0.5)
    stub_critics(resfit, lambda inputs: inputs[..., 2:].sum(-1))
    resfit.actor.network.head.bias.data.fill_(100)
    batch = steps([[0, 0, 0.95, 0.5]], rewards=1.0)
    assert resfit.actor_loss(batch).item() == pytest.approx(-(1 + 0.6))
    torch.manual_seed(1)
    following = (torch.tensor([0.95, 0.5]) + 0.05 * torch.randn(2)).clamp(max=1).sum()  # the target actor is still zero
    torch.manual_seed(1)
    assert resfit.critic_loss(batch).item() == pytest.approx(10 * (1.45 - 1 - following.item() / 2) ** 2, rel=1e-4)
    summary = decorate(
        biased_reach, method="resfit", **small | {"utd": 0.5, "pretrain_steps": 16, "reward": "env"}
    ).summary
    assert (summary["critic_updates"], summary["actor_updates"]) == (32, 4)


def test_optimal_transport_reward_values():
    fish = build_residual("fish")
    east, north, west, south = [1, 0, 0, 0], [0, 1, 0, 0], [-1, 0, 0, 0], [0, -1, 0, 0]
    buffer = fish.build_buffer(steps([east, north, west, south], ends=(1, 3)), 10)
    # The nearer demonstration is the first. Its two steps take one each, at 1 - cos of 0 and of 45 degrees.
    buffer.extend(steps([east, [1, 1, 0, 0]], rewards=7.0))
    buffer.extend(steps([[-1, -1, 0, 0], [-1, -1, 0, 0]]))
    assert buffer[4:]["next", "reward"].flatten().tolist() == pytest.approx([0, -10, -10, -10], abs=0.3)


def test_step_cost_is_independent_of_episode_length_and_termination():
    fish = build_residual("fish", gamma=0.9)
    east, north, west, south = [1, 0, 0, 0], [0, 1, 0, 0], [-1, 0, 0, 0], [0, -1, 0, 0]
    buffer, deviating = fish.build_buffer(steps([east, north, west, south], ends=(1, 3)), 30), [1, -1, 0, 0]
    for episode in (steps([deviating] * 2), steps([deviating] * 20), steps([deviating] * 2, terminated=[1])):
        buffer.extend(episode)
    assert buffer[4:]["next", "reward"].flatten().tolist() == pytest.approx([-5] * 23 + [-5 / (1 - 0.9)], rel=1e-3)


@pytest.mark.parametrize("shift", [0.5, -0.5])
def test_rot_weights_cloning_by_the_fraction_where_the_base_is_better(shift):
    base = nn.Linear(2, 2)
    nn.init.zeros_(base.weight), nn.init.zeros_(base.bias)
    rot = build_residual("rot", base, lora_rank=0)
    rot.build_buffer(steps([[1, 0], [0, 1]]), 10)
    stub_critics(rot, lambda inputs: inputs[..., 2])
    rot.actor.network.base.network.bias.data[0], rot.loss.policy_noise = shift, 0
    log_prob = -((shift / 0.1) ** 2) / 2 - 2 * math.log(0.05 * math.sqrt(2 * math.pi))
    assert rot.actor_loss(steps(POINTS)).item() == pytest.approx(-0.5 if shift > 0 else -0.03 * log_prob, rel=1e-4)


def train_base(model, directory, **settings):
    sizes = {"width": 8, "steps": 2, "batch_size": 8, "eval_episodes": 0}
    return imitate(
        collect_rollout("Reach-v0", 40), env="Reach-v0", model=model, out=directory / model, **sizes, **MACHINE
    )


def test_dipo_ascent_matches_adam_and_is_stored(tmp_path):
    dipo = build_residual("dipo", load_policy(train_base("diffusion", tmp_path)))
    buffer = dipo.build_buffer(dipo.adapter.create_empty_transitions().exclude(("next", "success")), 4)
    buffer.extend(steps(torch.zeros(3, 4)).set("action", torch.zeros(3, 8)))
    peak = torch.linspace(-2, 0.4, 8)
    stub_critics(dipo, lambda inputs: -(inputs[..., 2:] - peak).square().sum(-1))
    action = torch.zeros(2, 8)
    for _ in range(2):
        dipo.actor_loss(buffer[1:])
        adam = torch.optim.Adam([action.requires_grad_()], 0.03, eps=1e-5)
        for _ in range(20):
            action.grad = 2 * (action.detach() - peak)
            nn.utils.clip_grad_norm_([action], 0.8)
            adam.step()
            action.data.clamp_(-1, 1)
        moved = dipo.loss.ascents.get_extra_state()
        torch.testing.assert_close(moved, torch.cat([torch.zeros(1, 8), action.detach()]), rtol=0, atol=1e-4)


def test_lora_changes_only_its_adapters_on_attention_and_the_head(small, tmp_path):
    run = decorate(train_base("bet", tmp_path), method="sac-lora", **small)
    policies = load_state(run.checkpoint)["policies"]
    start = load_state(run.checkpoint)["selection"]["start"]
    changed = {
        tuple(name.split(".")[-4:-2])
        for name in start
        if not torch.equal(start[name], policies["last"][name]) and "log_std" not in name
    }
    assert changed == {
        (layer, part) for layer in ("query_and_value", "key", "attention_out", "head") for part in ("lora_A", "lora_B")
    }


@pytest.mark.parametrize("method", ["sac-lora", "rlpd", "cal-ql", "rot"])
@pytest.mark.parametrize("rank", [0, 2])
def test_module_is_tuned_as_a_copy_initialized_from_the_base(method, rank, small):
    base = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    before, demonstrations = (
        deepcopy(base.state_dict()),
        () if method == "sac-lora" else collect_rollout("Reach-v0", 30),
    )
    run = decorate(
        base, demonstrations, method=method, **small | {"lora_rank": rank, "pretrain_steps": 2, "eval_episodes": 0}
    )
    torch.testing.assert_close(base.state_dict(), before, rtol=0, atol=0)
    assert base.training and all(weight.requires_grad for weight in base.parameters())
    alone, last = (
        base.eval()(torch.as_tensor(POINTS)).clamp(-1, 1).detach().numpy(),
        load_policy(run, "last", base=base),
    )
    assert last(POINTS) != pytest.approx(alone, abs=1e-3)
    last.module.load_state_dict(load_state(run.checkpoint)["selection"]["start"])
    assert last(POINTS) == pytest.approx(alone, abs=1e-5)


def test_cal_ql_fits_its_critics_to_the_demonstrations_first():
    cal_ql = build_residual("cal-ql", nn.Linear(2, 2), gamma=0.5, lora_rank=0)
    rows = cal_ql.build_buffer(steps(POINTS[:2], [100.0, 200], terminated=[1]), 1)[:]
    assert rows["return_to_go"].flatten().tolist() == [200, 200] and list(cal_ql.build_preparation_updates()) == [
        "critic"
    ]
    stub_critics(cal_ql, lambda inputs: 0 * inputs[..., 0])
    # The lower bound of 200 dominates the log-sum-exp, up to a few units from the log-densities.
    assert cal_ql.calibrated_loss(rows).item() == pytest.approx(2 * (25_000 + 200), abs=10)


def test_demonstrations_are_grouped_into_chunks():
    rows = steps(torch.arange(7.0)[:, None], [1.0, 2, 4, 8, 16, 32, 64], ends=(3, 6))
    chunks = group_into_chunks(rows.set("action", rows["observation"]), 3)
    assert chunks["action"].tolist() == [[0, 1, 2], [3, 3, 3], [4, 5, 6]]
    assert chunks["next", "reward"].flatten().tolist() == [7, 8, 112]
    assert chunks["next", "observation"].flatten().tolist() == [2, 3, 6]
    assert chunks["next", "done"].flatten().tolist() == [False, True, True]


class Detached(nn.Linear):
    def forward(self, observation):
        return super().forward(observation).detach()


class ThroughNumPy(nn.Linear):
    def forward(self, observation):
        return torch.as_tensor(super().forward(observation).numpy())


class StatefulLinear(nn.Linear, CountingPolicy):
    pass


@pytest.mark.parametrize(
    ("method", "base", "message"),
    [
        ("sac-lora", biased_reach, "cannot differentiate the base: it is a function"),
        ("sac-lora", Detached(2, 2), "no gradient leads"),
        ("sac-lora", ThroughNumPy(2, 2), "fails on a batch of tensors with gradients"),
        ("sac-lora", StatefulLinear(2, 2), "has reset"),
        ("dipo", nn.Linear(2, 2), "needs a Diffusion Policy"),
        ("fish", biased_reach, "needs demonstrations"),
        ("sac", biased_reach, "takes no base"),
        ("jsrl", None, "needs --base"),
    ],
)
def test_invalid_method_and_base_combinations_are_refused(method, base, message, small):
    with pytest.raises(InputError, match=message):
        decorate(base, method=method, **small)
    assert not small["out"].exists()


class WithLooseTensor(nn.Sequential):
    def forward(self, observation):
        return super().forward(observation) * torch.ones(2)


@pytest.mark.parametrize("lora_rank", [0, 1])
def test_cpu_only_base_is_refused_on_another_device(lora_rank):
    network = BaseNetwork(WithLooseTensor(nn.Linear(2, 2)), SPACES, None)
    with pytest.raises(InputError, match="on meta, so give --device cpu"):
        network.create_trainable_copy(lora_rank, "meta")


def test_residuals_are_never_read_as_dataset_actions(small):
    with pytest.raises(InputError, match="collects residuals"):
        load_dataset(decorate(biased_reach, method="auto", **small))
