"""Each loss against its paper's formula, written out with plain tensors."""

import math

import pytest
import torch
from builders import OFFLINE, build_algorithm, make_transitions
from formulas import (
    build_perturbed_algorithm,
    compute_critic_values,
    compute_gaussian,
    compute_log_density,
    forward,
    sample_action,
)

from torchrl_suf.methods.apl import APLOnTD3BC
from torchrl_suf.methods.cal_ql import CalQL
from torchrl_suf.methods.cql import CQL
from torchrl_suf.methods.iql import IQL
from torchrl_suf.methods.sac import SAC
from torchrl_suf.methods.sung import SUNGOnTD3BC
from torchrl_suf.methods.td3 import TD3, TD3BC
from torchrl_suf.trainers.batches import split_batches
from torchrl_suf.trainers.compiled_update import CompiledUpdate

GAMMA = 0.99


def bellman_error(loss, batch, next_value):
    target = batch["next", "reward"][:, 0] + GAMMA * ~batch["next", "terminated"][:, 0] * next_value
    return (
        (compute_critic_values(loss.qvalue_network_params, batch["observation"], batch["action"]) - target)
        .square()
        .mean(1)
        .sum()
    )


def assert_equal_on_same_noise(term, batch, formula):
    torch.manual_seed(1)
    actual = term(batch.clone())
    torch.manual_seed(1)
    assert actual.item() == pytest.approx(formula().item(), rel=1e-4)


def test_iql():
    iql, loss, batch = build_perturbed_algorithm(IQL)
    observation, action = batch["observation"], batch["action"]
    value, next_value = (
        forward(loss.value_network_params, x)[:, 0] for x in (observation, batch["next", "observation"])
    )
    advantage = compute_critic_values(loss.target_qvalue_network_params, observation, action).amin(0) - value
    expectile_loss = ((0.7 - (advantage < 0).float()).abs() * advantage.square()).mean()
    assert_equal_on_same_noise(iql.critic_loss, batch, lambda: bellman_error(loss, batch, next_value) + expectile_loss)
    weighted = (3 * advantage).exp().clamp(max=100) * compute_log_density(
        compute_gaussian(loss, observation), action.atanh()
    )
    assert_equal_on_same_noise(iql.actor_loss, batch, lambda: -weighted.mean())


def test_sac_critic():
    sac, loss, batch = build_perturbed_algorithm(SAC, initial_temperature=0.5)

    def formula():
        action, log_prob = sample_action(loss, batch["next", "observation"])
        next_q = compute_critic_values(loss.target_qvalue_network_params, batch["next", "observation"], action).amin(0)
        return bellman_error(loss, batch, next_q - loss.log_alpha.exp() * log_prob)

    assert_equal_on_same_noise(sac.critic_loss, batch, formula)


@pytest.mark.parametrize("algorithm_class", [SAC, CQL])
def test_soft_actor_and_temperature(algorithm_class):
    built, loss, batch = build_perturbed_algorithm(algorithm_class, initial_temperature=0.5)

    def formula():
        action, log_prob = sample_action(loss, batch["observation"])
        q = compute_critic_values(loss.qvalue_network_params, batch["observation"], action).amin(0)
        return (loss.log_alpha.exp() * log_prob - q).mean() - loss.log_alpha * (log_prob.mean() - 2)

    assert_equal_on_same_noise(built.actor_loss, batch, formula)


def test_cql_critic():
    cql, loss, batch = build_perturbed_algorithm(CQL)
    observation, after = batch["observation"], batch["next", "observation"]

    def formula():
        next_q = compute_critic_values(loss.target_qvalue_network_params, after, sample_action(loss, after)[0]).amin(0)
        here, there = (x.repeat(10, 1) for x in (observation, after))
        proposals = [
            (torch.empty(640, 2).uniform_(-1, 1), 2 * math.log(0.5)),
            sample_action(loss, here),
            sample_action(loss, there),
        ]
        scores = [
            (compute_critic_values(loss.qvalue_network_params, here, x) - log_q).view(2, 10, 64)
            for x, log_q in proposals
        ]
        gap = torch.cat(scores, 1).logsumexp(1) - compute_critic_values(
            loss.qvalue_network_params, observation, batch["action"]
        )
        return bellman_error(loss, batch, next_q) + 5 * gap.mean(1).sum()

    assert_equal_on_same_noise(cql.critic_loss, batch, formula)


@pytest.mark.parametrize("algorithm_class", [CQL, CalQL])
@pytest.mark.parametrize("scale", [0.01, 0.26, 30])
def test_cql_loss_on_scaled_rewards_is_proportional_to_the_loss_on_raw_rewards(algorithm_class, scale):
    raw, _, batch = build_perturbed_algorithm(algorithm_class)
    batch["return_to_go"] = torch.randn(64, 1)
    scaled, scaled_batch = build_algorithm(algorithm_class), batch.clone()
    scaled.loss.load_state_dict(raw.loss.state_dict())
    scaled.reward_unit = scale
    for critic in (scaled.loss.qvalue_network_params, scaled.loss.target_qvalue_network_params):
        critic.data["module", "network", "head"].mul_(scale)
    for key in ("return_to_go", ("next", "reward")):
        scaled_batch[key] *= scale
    assert_equal_on_same_noise(scaled.critic_loss, scaled_batch, lambda: scale**2 * raw.critic_loss(batch))


@pytest.mark.parametrize("algorithm_class", [TD3, TD3BC])
def test_td3(algorithm_class):
    built, loss, batch = build_perturbed_algorithm(algorithm_class)

    def critic_formula():
        after, noise = batch["next", "observation"], (0.2 * torch.randn(64, 2)).clamp(-0.5, 0.5)
        action = (forward(loss.target_actor_network_params, after).tanh() + noise).clamp(-1, 1)
        return bellman_error(
            loss, batch, compute_critic_values(loss.target_qvalue_network_params, after, action).amin(0)
        )

    assert_equal_on_same_noise(built.critic_loss, batch, critic_formula)
    action = forward(loss.actor_network_params, batch["observation"]).tanh()
    q = compute_critic_values(loss.qvalue_network_params, batch["observation"], action)[0]
    with_imitation = -2.5 * q.mean() / q.abs().mean() + (action - batch["action"]).square().mean()
    assert_equal_on_same_noise(
        built.actor_loss, batch, lambda: with_imitation if algorithm_class is TD3BC else -q.mean()
    )


@pytest.mark.parametrize(
    ("algorithm_class", "phase", "critic_moves", "actor_moves"),
    [
        (IQL, "pretraining", {"qvalue", "target_qvalue", "value"}, {"actor"}),
        (CQL, "pretraining", {"qvalue", "target_qvalue"}, {"actor", "log_alpha"}),
        (TD3BC, "pretraining", {"qvalue"}, {"actor", "target_actor", "target_qvalue"}),
        (SAC, "online", {"qvalue", "target_qvalue"}, {"actor", "log_alpha"}),
        (TD3, "online", {"qvalue", "target_qvalue"}, {"actor", "target_actor"}),
        *(
            (algorithm_class, "online", {"qvalue"}, {"actor", "target_actor", "target_qvalue"})
            for algorithm_class in (TD3, APLOnTD3BC, SUNGOnTD3BC)
        ),
    ],
)
def test_each_update_changes_only_its_own_networks(algorithm_class, phase, critic_moves, actor_moves):
    is_delayed = algorithm_class is TD3 and "target_qvalue" in actor_moves
    built = build_algorithm(algorithm_class, **{"delay_critic_targets": True} if is_delayed else {})
    updates = getattr(built, f"build_{phase}_updates")()
    for name, expected in {"critic": critic_moves, "actor": actor_moves}.items():
        before = {key: value.clone() for key, value in built.loss.state_dict().items()}
        batch = make_transitions().set("is_recent", torch.ones(64, dtype=torch.bool))
        CompiledUpdate(updates[name], compile=False)(split_batches(batch, 1))
        moved = {key for key, value in built.loss.state_dict().items() if not torch.equal(value, before[key])}
        assert {key.split("_network_params")[0] for key in moved} == expected
        assert all(parameter.grad is None for parameter in built.loss.parameters())


@pytest.mark.parametrize("backbone", OFFLINE)
def test_bf16_is_for_hidden_layers_in_training_only(backbone):
    built, batch = build_algorithm(OFFLINE[backbone], torch.bfloat16), make_transitions()
    update = built.build_pretraining_updates()["critic"]
    (loss,) = update.apply_gradient_step(batch)
    state = [value for entry in update.optimizer.state.values() for value in entry.values()]
    assert {tensor.dtype for tensor in (loss, *built.loss.parameters(), *state)} == {torch.float32}
    exact = forward(built.loss.actor_network_params, batch["observation"])
    assert 1e-5 < (built.actor.network(batch["observation"]) - exact).abs().max() < 0.05
    torch.testing.assert_close(built.actor.network.eval()(batch["observation"]), exact)
