"""Small losses, batches and buffers for the tests."""

import csv

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss

from torchrl_suf.core.spaces import Spaces
from torchrl_suf.data.formats.collected import read_collected_rows
from torchrl_suf.data.normalizer import Normalizer
from torchrl_suf.methods.action_adapter import DirectAdapter
from torchrl_suf.methods.builtin_methods import BACKBONES
from torchrl_suf.methods.registry import find_decorate_method
from torchrl_suf.methods.residual_adapters import ResidualSizes
from torchrl_suf.methods.specs import AlgorithmSpec
from torchrl_suf.methods.tunable_base import BaseNetwork
from torchrl_suf.networks import Networks

OFFLINE = {name: backbone.offline for name, backbone in BACKBONES.items() if name not in ("none", "cal-ql")}
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def make_transitions(rows=64, observations=2, actions=2):
    terminated, truncated = torch.rand(2, rows, 1) < 0.25
    after = {
        "observation": torch.randn(rows, observations),
        "reward": 3 * torch.randn(rows, 1),  # errors above 1, where smooth-L1 and L2 part
        "terminated": terminated,
        "done": terminated | truncated,
    }
    action = 1.8 * torch.rand(rows, actions) - 0.9
    return TensorDict(observation=torch.randn(rows, observations), action=action, next=after, batch_size=[rows])


def make_filled_buffer(batch_size=16, device="cpu"):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(1000, device=device), batch_size=batch_size)
    buffer.extend(make_transitions())
    return buffer


def build_algorithm(algorithm_class, hidden_dtype=torch.float32, device="cpu", **hyperparameters):
    spaces = Spaces([2], [2], "float32", [-1.0] * 2, [1.0] * 2)
    defaults = AlgorithmSpec(algorithm_class).defaults | {"pretrain_steps": 100, "hidden": (16, 16)}
    config = algorithm_class.config_class(**defaults | hyperparameters)
    return algorithm_class(
        DirectAdapter(config, spaces, Normalizer(spaces).to(device), Networks(), hidden_dtype, device)
    )


def build_residual(name, base=None, state_size=2, **hyperparameters):
    """The algorithm of a method of `decorate`, with two action dimensions."""
    method, spaces = find_decorate_method(name), Spaces([2], [2], "float32", [-1.0] * 2, [1.0] * 2)
    spec = AlgorithmSpec(method.algorithm, method.adapter, method.defaults)
    config = spec.config_class(**spec.defaults | {"hidden": (8,), "reward": "env"} | hyperparameters)
    network = base and BaseNetwork(base, spaces, None)
    sizes = ResidualSizes(state_size, network.chunk_length if base else 1)
    return method.algorithm(method.adapter(config, sizes, torch.tensor(config.bound).expand(2), network))


def build_stock_actor():
    network = nn.Sequential(MLP(2, 4, num_cells=[16]), NormalParamExtractor())
    parameters = TensorDictModule(network, ["observation"], ["loc", "scale"])
    return ProbabilisticActor(parameters, ["loc", "scale"], distribution_class=TanhNormal)


def build_stock_critic(width=16):
    return ValueOperator(MLP(4, 1, num_cells=[width]), ["observation", "action"])


def build_stock_value():
    return ValueOperator(MLP(2, 1, num_cells=[16]), ["observation"])


def build_stock_sac(**kwargs):
    loss = SACLoss(build_stock_actor(), [build_stock_critic(), build_stock_critic()], target_entropy=-2.0, **kwargs)
    loss.make_value_estimator(gamma=0.9)
    return loss


def read_collected(run):
    """A run's online rows, in the order of their collection."""
    return read_collected_rows(run.collected)


def read_metrics(run):
    with (run.path / "metrics.csv").open() as file:
        return list(csv.DictReader(file))
