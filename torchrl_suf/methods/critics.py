"""Evaluates the critics of a TorchRL loss, for algorithms that combine them differently than the loss does."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule

from torchrl_suf.core.private_api import vmap_module


def q_values(
    loss: LossModule, rows: TensorDictBase, action: Tensor, parameters: TensorDictBase | None = None
) -> Tensor:
    """Q of `action` at `rows`, with the critics in a new first dimension.

    Args:
        loss: A TorchRL loss with a `qvalue_network`.
        rows: The transitions whose observations the critics read.
        action: It may have more leading dimensions than `rows`.
        parameters: The critics' weights. By default those of `loss`, detached.
    """
    inputs = rows.select(*loss.qvalue_network.in_keys, strict=False).expand(action.shape[:-1]).set("action", action)
    mapped_critic = vmap_module(loss.qvalue_network, (None, 0), randomness=loss.vmap_randomness)
    weights = loss.qvalue_network_params.data if parameters is None else parameters
    return mapped_critic(inputs, weights)["state_action_value"].squeeze(-1)


def sample_critic_pair(loss: LossModule, parameters: TensorDictBase) -> TensorDictBase:
    """The weights of two critics, drawn without replacement."""
    if loss.num_qvalue_nets <= 2:
        return parameters
    indices = torch.empty(loss.num_qvalue_nets, device=next(loss.parameters()).device).uniform_().topk(2).indices
    return TensorDict({key: parameters[key].index_select(0, indices) for key in parameters.keys(True, True)}, [2])


@torch.no_grad()
def compute_target_value(loss: LossModule, rows: TensorDictBase, action: Tensor) -> Tensor:
    """The minimum of two target critics."""
    return q_values(loss, rows, action, sample_critic_pair(loss, loss.target_qvalue_network_params.data)).amin(0)


def compute_bellman_error(loss: LossModule, batch: TensorDictBase, next_value: Tensor) -> Tensor:
    """The mean squared TD error, summed over the critics."""
    estimator = loss.value_estimator
    with_next_value = batch.copy().set(("next", estimator.tensor_keys.value), next_value.detach()[:, None])
    target = estimator.value_estimate(with_next_value).squeeze(-1)
    return (q_values(loss, batch, batch["action"], loss.qvalue_network_params) - target).square().mean(1).sum()
