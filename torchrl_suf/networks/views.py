"""Modules that share memory with the functional parameters of a TorchRL loss, for inference during training."""

from copy import deepcopy

from tensordict import TensorDictBase
from torch import nn
from torchrl.objectives import LossModule


def bind_parameters[ModuleT: nn.Module](module: ModuleT, weights: TensorDictBase) -> ModuleT:
    """Return a copy of `module` that shares memory with `weights`, which must already be on their final device."""
    view = deepcopy(module)
    for name, values in weights.flatten_keys().items():
        module_path, _, parameter_name = name.rpartition(".")
        getattr(view.get_submodule(module_path), parameter_name).requires_grad_(False).data = values.data
    return view


def get_critics(loss: LossModule) -> nn.ModuleList:
    """Return the critics of `loss` as `(observation, action)` modules that share its parameters."""
    critic_weights = loss.qvalue_network_params.data.unbind(0)
    return nn.ModuleList(bind_parameters(loss.qvalue_network, weights).module.eval() for weights in critic_weights)
