import math

import numpy as np
import pytest
import torch
from diffusers.training_utils import EMAModel
from tensordict import TensorDict
from torch import nn
from toys import collect_rollout, write_hdf5

from torchrl_suf import decorate, imitate, load_policy, resume
from torchrl_suf.config.settings import ImitateSettings
from torchrl_suf.core.spaces import Spaces
from torchrl_suf.core.storage import load_state
from torchrl_suf.data.windows import compute_episode_bounds, get_window_indices
from torchrl_suf.errors import InputError
from torchrl_suf.methods.bet import fit_k_means
from torchrl_suf.methods.builtin_methods import CLONING_MODELS
from torchrl_suf.networks.unet import _FiLMBlock
from torchrl_suf.trainers import Update
from torchrl_suf.trainers.batches import split_batches
from torchrl_suf.trainers.compiled_update import CompiledUpdate
from torchrl_suf.trainers.targets import WeightAverage
from torchrl_suf.training.checkpoints import CheckpointHook

BOUNDS = {"low": [0, -4], "high": [2, 0]}


def compute_expert_action(observation):
    return np.float32([1, -2] + observation * [1, 2])


@pytest.fixture(scope="module")
def demonstrations(tmp_path_factory):
    return write_hdf5(
        tmp_path_factory.mktemp("demos") / "demos.hdf5", **collect_rollout(act=compute_expert_action, **BOUNDS)
    )


@pytest.fixture
def fast_settings(demonstrations, tmp_path):
    return {
        "dataset": demonstrations,
        "env": "Target-v0",
        "env_kwargs": BOUNDS,
        "out": tmp_path / "clone",
        "steps": 4,
        "eval_every": 1000,
        "width": 16,
        "batch_size": 8,
        "eval_episodes": 2,
        "compile": False,
        "progress": False,
        "device": "cpu",
        "precision": "fp32",
    }


def build_model(model, width=8, observations=3, actions=2):
    spaces = Spaces([observations], [actions], "float32", [-1] * actions, [1] * actions)
    return CLONING_MODELS[model](spaces, ImitateSettings(dataset="", out="", width=width, clusters=3))


def test_windows_do_not_cross_episode_boundaries():
    done = torch.tensor([0, 0, 1, 1, 0, 1]).bool()[:, None]
    locations = compute_episode_bounds(TensorDict(next={"done": done, "terminated": done}, batch_size=[6]))
    assert get_window_indices(locations, range(-1, 2)).tolist() == [
        [0, 0, 1],
        [0, 1, 2],
        [1, 2, 2],
        [3, 3, 3],
        [4, 4, 5],
        [4, 5, 5],
    ]


def test_k_means_finds_the_means_of_separate_clusters():
    samples = torch.tensor([-5.0, 5.0])[:, None, None] + torch.randn(2, 100, 3)
    centers = fit_k_means(samples.flatten(0, 1), 2)
    torch.testing.assert_close(centers[centers[:, 0].argsort()], samples.mean(1))
    assert fit_k_means(torch.ones(3, 2), 8).eq(1).all()


def test_the_behavior_transformers_loss_and_action_follow_their_formulas():
    model = build_model("bet")
    model.centres[:] = torch.tensor([[-0.5, 0], [0, 0.5], [0.5, 0]])
    with torch.no_grad():
        model.head.weight.zero_()
        model.head.bias[:] = torch.tensor([[0, 0.1, 0], [math.log(2), 0, 0.2], [0, 0, 0]]).flatten()
    observations, actions = torch.randn(4, 20, 3), torch.tensor([-0.6, 0.1]).expand(4, 20, 2)
    expected = -(0.75**2) * math.log(0.25) + 1000 * (0.2**2 + 0.1**2) / 2
    assert model.compute_loss(observations, actions).item() == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(model.act(observations, False), torch.tensor([0, 0.7]).expand(4, 1, 2))


def test_transformer_is_causal_and_applies_dropout_in_eval_mode():
    trunk, observations = build_model("bet").eval().trunk, torch.randn(1, 20, 3, requires_grad=True)
    trunk(observations)[0, 11].sum().backward()
    assert observations.grad[0].abs().sum(1).ne(0).tolist() == [True] * 12 + [False] * 8
    assert not torch.equal(trunk(observations), trunk(observations))


class OracleDenoiser(nn.Module):
    """Predicts the exact noise in a sample of `clean`, under the squared-cosine schedule."""

    def __init__(self, clean):
        super().__init__()
        self.clean, self.levels = clean, []
        curve = torch.cos((torch.arange(101) / 100 + 0.008) / 1.008 * math.pi / 2) ** 2
        self.alpha_bar = (curve[1:] / curve[:-1]).clamp(min=0.001).cumprod(0)

    def forward(self, noisy, level, condition):
        self.levels.append(int(level[0]))
        alpha_bar = self.alpha_bar[level][:, None, None]
        return (noisy - alpha_bar.sqrt() * self.clean) / (1 - alpha_bar).sqrt()


def test_diffusion_with_a_perfect_network_has_no_loss_and_executes_steps_one_to_four():
    model, clean = build_model("diffusion", actions=8), torch.linspace(-0.9, 0.9, 16 * 8).reshape(1, 16, 8)
    model.unet, model.head = OracleDenoiser(clean), nn.Linear(8, 8, bias=False)
    nn.init.eye_(model.head.weight)
    torch.testing.assert_close(model.act(torch.zeros(1, 2, 3), False), clean[:, 1:5], atol=1e-4, rtol=0)
    assert model.unet.levels == [75, 50, 25, 0]
    assert model.compute_loss(torch.zeros(200, 2, 3), clean.expand(200, 16, 8)) < 1e-6


def test_paper_presets_match_the_published_parameter_counts():
    def count_million_parameters(model):
        network = build_model(model, CLONING_MODELS[model].sizes["paper"].width, observations=50, actions=7)
        return sum(parameter.numel() for parameter in network.parameters()) / 1e6

    assert count_million_parameters("bet") == pytest.approx(1, abs=0.2)
    assert count_million_parameters("diffusion") == pytest.approx(4.5, abs=0.2)


def test_the_weight_average_equals_that_of_diffusers():
    layer = nn.Linear(2, 2)
    average, reference = WeightAverage(layer), EMAModel(layer.parameters())
    for _ in range(30):
        nn.init.normal_(layer.weight)
        average.step()
        reference.step(layer.parameters())
    torch.testing.assert_close(list(average.module.parameters()), reference.shadow_params)


@pytest.mark.parametrize(
    ("model", "steps", "max_error"),
    [
        ("mlp", 300, 0.1),
        pytest.param("bet", 500, 0.2, marks=pytest.mark.slow),
        pytest.param("diffusion", 800, 0.48, marks=pytest.mark.slow),
    ],
)
def test_policy_matches_the_expert_in_env_units(fast_settings, model, steps, max_error):
    policy = load_policy(
        imitate(**fast_settings | {"model": model, "steps": steps, "width": 16, "batch_size": 32, "lr": 3e-3})
    )
    observations = np.random.default_rng(0).uniform(-0.8, 0.8, (50, 2))
    # A constant policy has an error of 0.6 or more.
    assert np.abs(policy(observations) - compute_expert_action(observations)).mean() < max_error


@pytest.mark.parametrize("model", CLONING_MODELS)
@pytest.mark.slow
def test_compiled_equals_eager(fast_settings, tmp_path, model, either_backend):
    eager = imitate(**fast_settings | {"model": model})
    compiled = imitate(**fast_settings | {"model": model, "compile": True, "out": tmp_path / "compiled"})
    assert compiled.summary["update_modes"] == {"pretrain_imitation": "compiled"}
    assert compiled.summary["final_return"] == pytest.approx(eager.summary["final_return"], rel=1e-2)


@pytest.mark.slow
def test_a_unet_block_compiles_in_bf16():
    block = _FiLMBlock(8, 16, 5)

    def loss(batch):
        with torch.autocast("cpu", cache_enabled=False):
            return block(batch["x"], batch["condition"]).float().square().mean()

    compiled_update = CompiledUpdate(Update(loss, torch.optim.SGD(block.parameters(), 0.1)))
    for batch in split_batches(TensorDict(x=torch.randn(8, 8, 16), condition=torch.randn(8, 5), batch_size=[8]), 2):
        compiled_update([batch])
    assert compiled_update.mode == "compiled"


@pytest.mark.parametrize("model", ["bet", "diffusion"])
def test_an_interrupted_run_resumes_to_the_same_weights(fast_settings, tmp_path, monkeypatch, model):
    fast_settings |= {"model": model, "steps": 40, "checkpoint_every": 32, "batch_size": 2}
    uninterrupted, save = imitate(**fast_settings), CheckpointHook.save
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(CheckpointHook, "save", lambda self: save(self) or 1 / 0)
        imitate(**fast_settings | {"out": tmp_path / "interrupted"})
    policies = [load_state(run.checkpoint)["policies"] for run in (uninterrupted, resume(tmp_path / "interrupted"))]
    for which in ("best", "last"):
        torch.testing.assert_close(*(saved[which] for saved in policies), rtol=0, atol=0)


def test_a_diffusion_run_is_a_chunked_base(fast_settings, tmp_path):
    settings = {"decisions": 6, "envs": 2, "reward": "env", "eval_episodes": 1, "progress": False}
    run = decorate(
        imitate(**fast_settings | {"model": "diffusion"}),
        method="policy-decorator",
        out=tmp_path / "decorated",
        **settings,
    )
    assert run.summary["env_steps"] == 2 * (4 + 4 + 2)  # an episode has ten steps


def test_invalid_unet_width_is_rejected(fast_settings):
    with pytest.raises(InputError, match="multiple of 8"):
        imitate(**fast_settings | {"model": "diffusion", "width": 12})
    assert not fast_settings["out"].exists()
