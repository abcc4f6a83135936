"""TD3's critics, and an actor that takes a step of fixed size along their action gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.objectives import TD3Loss

from torchrl_suf.networks.views import bind_parameters

IMITATION_WEIGHT = "imitation_weight"


class ReachLoss(TD3Loss):
    """The actor regresses on each transition's action, moved by `reach` along the critics' action gradient.

    Each transition is weighted by its `"imitation_weight"`, if it has one.

    Args:
        actor_network: As for `TD3Loss`.
        qvalue_network: As for `TD3Loss`.
        reach: The action step size, as a root mean square over the batch and the action dimensions. It is independent
            of the reward's units. It becomes a buffer, so change it in place.
        **kwargs: Passed to `TD3Loss`.
    """

    reach: Tensor

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: TensorDictModuleBase | Sequence[TensorDictModuleBase],
        *,
        reach: float = 0.05,
        **kwargs: Any,
    ) -> None:
        super().__init__(actor_network, qvalue_network, **{"loss_function": "l2"} | kwargs)
        self.register_buffer("reach", self.max_action.new_tensor(reach, dtype=torch.float32))

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and as `"spread"` the root mean square distance between the actor's and the batch's actions."""
        key = self.tensor_keys.action
        with self.actor_network_params.to_module(self.actor_network, preserve_module_state=False):
            action = self.actor_network(tensordict.select(*self.actor_network.in_keys))[key]
        gradient = self._compute_action_gradient(tensordict, action)
        direction = gradient / gradient.square().mean().sqrt().clamp(min=torch.finfo(gradient.dtype).tiny)
        target = (tensordict[key] + self.reach * direction).clamp(self.min_action, self.max_action)
        errors = (tensordict.get(IMITATION_WEIGHT, 1) * (action - target).square()).mean(-1)
        action_rmse = (action.detach() - tensordict[key]).square().mean().sqrt()
        return self._reduce_loss(errors, tensordict=tensordict), {"spread": action_rmse}

    @torch.enable_grad()
    def _compute_action_gradient(self, tensordict: TensorDictBase, action: Tensor) -> Tensor:
        action = action.detach().requires_grad_()
        rows = tensordict.select(*self.qvalue_network.in_keys).set(self.tensor_keys.action, action)
        rows = rows.expand(self.num_qvalue_nets, *rows.batch_size)
        values = self._vmap_qvalue_network00(rows, self._cached_detach_qvalue_network_params)
        return torch.autograd.grad(values[self.tensor_keys.state_action_value].sum(), action)[0]

    def grow(self, doubling_calls: float, most: float) -> None:
        """Doubles `reach` every `doubling_calls` calls, up to `most`. It is traceable, so an update can call it."""
        self.reach.mul_(2 ** (1 / max(1, doubling_calls))).clamp_(max=most)

    def averaged_actor(self) -> TensorDictModuleBase:
        """A module that shares the target actor's weights. Call this after moving the loss to its device."""
        return bind_parameters(self.actor_network, self.target_actor_network_params.data)
