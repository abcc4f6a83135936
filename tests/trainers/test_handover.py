import pytest
import torch
from builders import (
    OFFLINE,
    build_algorithm,
    build_stock_actor,
    build_stock_critic,
    build_stock_sac,
    build_stock_value,
    make_filled_buffer,
    make_transitions,
)
from torchrl.objectives import IQLLoss, SACLoss, SoftUpdate

from torchrl_suf.errors import InputError
from torchrl_suf.methods.registry import find_finetune_method
from torchrl_suf.trainers import UpdateRatioHook, hand_over


def compute_outputs(learner, batch):
    loss, results = learner.loss, [learner.actor.act(batch["observation"], explore=False)]
    for parameters in (*loss.qvalue_network_params.unbind(0), *loss.target_qvalue_network_params.unbind(0)):
        with parameters.to_module(loss.qvalue_network, preserve_module_state=False):
            results.append(loss.qvalue_network(batch.copy())["state_action_value"])
    with loss.target_actor_network_params.to_module(loss.actor_network, preserve_module_state=False):
        results.append(learner.actor.act(batch["observation"], explore=False))
    return torch.cat(results, dim=1)


@pytest.mark.parametrize("backbone", OFFLINE)
@pytest.mark.parametrize("online_method", ["constrained", "unconstrained"])
def test_hand_over_preserves_actor_critic_and_target_outputs(backbone, online_method):
    layer_norm = {"force_critic_layer_norm": backbone == "reach"}
    offline, online = (
        build_algorithm(OFFLINE[backbone]),
        build_algorithm(find_finetune_method(online_method).online[backbone], **layer_norm),
    )
    UpdateRatioHook(offline.build_pretraining_updates(), make_filled_buffer(), compile=False).advance(6)
    batch = make_transitions()
    before = compute_outputs(offline, batch)
    assert not torch.equal(before[:, 2], before[:, 4]), "the targets must differ from the critics"
    assert not torch.allclose(compute_outputs(online, batch), before)

    hand_over(offline.loss, online.loss)

    assert torch.equal(compute_outputs(online, batch), before)
    if backbone == "cql":
        assert online.loss.log_alpha == offline.loss.log_alpha != build_algorithm(OFFLINE[backbone]).loss.log_alpha
    elif (backbone, online_method) == ("iql", "unconstrained"):
        assert online.loss.log_alpha.exp().item() == pytest.approx(0.01)
    elif backbone == "iql":
        assert (online.loss.value_network_params == offline.loss.value_network_params).all()


@pytest.mark.parametrize(
    ("build_online", "message"),
    [
        (
            lambda: SACLoss(build_stock_actor(), build_stock_critic(32)),
            r"qvalue_network_params.* is \(2, 16\).*\(2, 32\)",
        ),
        (lambda: SACLoss(build_stock_actor(), build_stock_critic(), num_qvalue_nets=3), r"\(2, 16\).*\(3, 16\)"),
        (lambda: SACLoss(build_stock_actor(), build_stock_critic(), build_stock_value()), "SAC v1"),
    ],
)
def test_mismatched_networks_raise_before_any_copy(build_online, message):
    offline, online = IQLLoss(build_stock_actor(), build_stock_critic(), build_stock_value()), build_online()
    before = online.actor_network_params.data.clone()
    with pytest.raises(InputError, match=message):
        hand_over(offline, online)
    assert (online.actor_network_params.data == before).all()


def test_error_names_network_missing_from_offline_loss():
    with pytest.raises(InputError, match="value_network_params"):
        hand_over(build_stock_sac(), IQLLoss(build_stock_actor(), build_stock_critic(), build_stock_value()))


def test_missing_target_updater_warns():
    offline = build_stock_sac()
    SoftUpdate(offline, tau=0.1)
    with pytest.warns(UserWarning, match="before hand_over"):
        hand_over(offline, build_stock_sac())
