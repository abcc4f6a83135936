"""Equivalence of the single-observation NumPy backend and torch."""

import pickle
from copy import deepcopy

import numpy as np
import pytest
import torch

from torchrl_suf.config.settings import ImitateSettings
from torchrl_suf.core.spaces import Spaces
from torchrl_suf.data.normalizer import Normalizer
from torchrl_suf.methods.cloning import MLPCloningModel
from torchrl_suf.networks.actors import DeterministicActor, GaussianActor, ResidualActor
from torchrl_suf.networks.mlp import MLP
from torchrl_suf.policies.modules import PolicyModule

SPACES = Spaces([5], [2], "float32", [-0.3, 1.0], [0.7, 4.0])


def build_policy_module(actor_class=GaussianActor, explore=False):
    if actor_class is MLPCloningModel:
        actor = MLPCloningModel(SPACES, ImitateSettings(dataset="", out="", width=16))
    else:
        actor = actor_class(MLP(5, 2 * actor_class.outputs_per_action, [16, 16], torch.bfloat16))
    normalizer = Normalizer(SPACES)
    normalizer.observation_mean.normal_()
    normalizer.observation_std.uniform_(0.5, 2)
    return PolicyModule(actor, None if actor_class is ResidualActor else normalizer, explore)


def assert_numpy_matches_torch(module, shape=(1, 5)):
    for seed, scale in enumerate([1, 1, 30, 1000]):
        observation = scale * torch.randn(shape)
        torch.manual_seed(seed)
        expected = module(observation).detach().numpy()
        torch.manual_seed(seed)
        action = module.act(observation.numpy())
        assert action.dtype == np.float32
        assert action == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert list(module._numpy_functions) == [shape]


@pytest.mark.parametrize("explore", [False, True])
@pytest.mark.parametrize("actor_class", [GaussianActor, DeterministicActor, ResidualActor, MLPCloningModel])
def test_mlp_actors_match_torch(actor_class, explore):
    assert_numpy_matches_torch(
        build_policy_module(actor_class, explore), (1, 1, 5) if actor_class is MLPCloningModel else (1, 5)
    )


@pytest.mark.parametrize(
    "transform", [lambda m: m, deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: m.double().float()]
)
def test_weight_updates_apply_after_copy_or_conversion(transform):
    module = build_policy_module()
    assert_numpy_matches_torch(module)
    module = transform(module)
    module.load_state_dict(build_policy_module().state_dict())
    assert_numpy_matches_torch(module)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_trace_ignores_inference_mode_and_autocast(mode):
    module = build_policy_module()
    with mode():
        module.act(torch.zeros(1, 5))
    assert_numpy_matches_torch(module)
