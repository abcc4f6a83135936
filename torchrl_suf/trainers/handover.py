"""Copies trained networks from one TorchRL loss to another."""

import warnings

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule, SACLoss

from torchrl_suf.core.private_api import has_target_updaters
from torchrl_suf.errors import InputError


def hand_over(offline_loss: LossModule, online_loss: LossModule) -> None:
    """Copy the actor, critics, target networks and learned temperature of `offline_loss` to `online_loss`.

    A TorchRL loss trains its own copies of the critics, so a second loss built from the same modules starts with
    untrained critics. Build the online target updater before this call, because its constructor resets the targets.

    Args:
        offline_loss: The trained loss.
        online_loss: The loss whose parameters are overwritten in place.

    Raises:
        InputError: If a network is missing or a parameter shape differs. Nothing is copied in that case.
    """
    if _is_sac_v1(online_loss) and not _is_sac_v1(offline_loss):
        raise InputError("the online SACLoss was given a value network, which selects SAC v1; build it without one")
    names = [name for name, child in online_loss.named_children() if isinstance(child, TensorDictBase)]
    if not names:
        raise InputError(f"{type(online_loss).__name__} has no network parameters for hand_over to overwrite")
    pairs = [pair for name in names for pair in _pair_parameters(offline_loss, online_loss, name)]
    if all(isinstance(getattr(loss, "log_alpha", None), torch.nn.Parameter) for loss in (offline_loss, online_loss)):
        pairs.append((offline_loss.log_alpha, online_loss.log_alpha))
    with torch.no_grad():
        for source, destination in pairs:
            destination.copy_(source)
    if not has_target_updaters(online_loss):
        warnings.warn("build the online target updater before hand_over: building it resets the targets", stacklevel=2)


def _is_sac_v1(loss: LossModule) -> bool:
    return isinstance(loss, SACLoss) and loss.value_network_params is not None


def _pair_parameters(offline_loss: LossModule, online_loss: LossModule, name: str) -> list[tuple[Tensor, Tensor]]:
    networks = dict(offline_loss.named_children())
    network = networks.get(name, networks.get(name.removeprefix("target_")))  # a missing target uses its source
    if network is None:
        raise InputError(f"online_loss needs {name}, which {type(offline_loss).__name__} does not have")
    sources = dict(network.flatten_keys().items())
    destinations = dict(online_loss.get_submodule(name).flatten_keys().items())
    for key in sorted(sources.keys() | destinations.keys()):
        source_shape = tuple(sources[key].shape) if key in sources else "absent"
        destination_shape = tuple(destinations[key].shape) if key in destinations else "absent"
        if source_shape != destination_shape:
            raise InputError(f"{name}.{key} is {source_shape} in offline_loss but {destination_shape} in online_loss")
    return [(sources[key], destination) for key, destination in destinations.items()]
