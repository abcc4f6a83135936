"""Equivalence of compiled and eager updates."""

import logging
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from builders import DEVICES, build_algorithm, build_stock_sac, make_filled_buffer
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim import SGD, Adam, AdamW, RMSprop
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR, StepLR
from torchrl.objectives import HardUpdate, SoftUpdate

from torchrl_suf.compilation.matmul_backend import select_matmul_backend
from torchrl_suf.compilation.tracing import trace_step
from torchrl_suf.compilation.verification import check_equivalence, check_equivalence_with_retries
from torchrl_suf.methods.cql import CQL
from torchrl_suf.methods.iql import IQL
from torchrl_suf.methods.reach import Reach
from torchrl_suf.methods.sac import SAC
from torchrl_suf.methods.td3 import TD3, TD3BC
from torchrl_suf.trainers import Update, UpdateRatioHook


def compare_with_eager(build, train=lambda hook, module: hook.advance(8), device="cpu", tolerance=1e-3):
    """Assert that eager and compiled training change the weights equally, and return the compiled hook's modes."""
    changes, random_samples = [], []
    for compile in (False, True):
        torch.manual_seed(0)
        module, updates = build()
        initial_state = deepcopy(module.state_dict())
        hook = UpdateRatioHook(updates, make_filled_buffer(device=device), compile=compile)
        train(hook, module)
        changes.append(torch.cat([(module.state_dict()[key] - initial_state[key]).flatten() for key in initial_state]))
        random_samples.append(torch.rand(1, device=device))
    eager, compiled = changes
    assert eager.norm() > 0
    assert (compiled - eager).norm() <= tolerance * eager.norm()
    assert random_samples[0] == random_samples[1], "compilation must not change the RNG state"
    return hook.modes


def build_sac_critic_update(optimizer=Adam, scheduler=None, targets=lambda loss: SoftUpdate(loss, tau=0.1)):
    loss = build_stock_sac()
    critic_optimizer = optimizer(loss.qvalue_network_params.parameters(), lr=0.01)
    update = Update(
        loss.qvalue_v2_loss,
        critic_optimizer,
        targets=targets(loss),
        scheduler=scheduler and scheduler(critic_optimizer),
    )
    return loss, {"critic": update}


def build_regression_update(loss):
    network = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))
    loss_function = lambda batch: loss((network(batch["observation"]) - batch["action"]).square().mean())  # noqa: E731
    return network, {"critic": Update(loss_function, SGD(network.parameters(), lr=0.1, momentum=0.9))}


def test_inductor_matches_eager_with_scheduler_hard_update_and_reloaded_state():
    def train(hook, loss):
        hook.advance(3)
        optimizer = hook.updates["critic"].optimizer
        saved = deepcopy(optimizer.state_dict())
        hook.advance(5)
        optimizer.load_state_dict(saved)
        hook.advance(5)
        assert isinstance(optimizer.param_groups[0]["lr"], float)
        assert not optimizer.param_groups[0]["capturable"]
        assert {state["step"].item() for state in optimizer.state.values()} == {8}

    def build():
        return build_sac_critic_update(
            scheduler=lambda adam: StepLR(adam, 2, gamma=0.5),
            targets=lambda loss: HardUpdate(loss, value_network_update_interval=6),
        )

    assert compare_with_eager(build, train) == {"critic": "compiled"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("algorithm_class", "phase"),
    [
        *((algorithm_class, "pretraining") for algorithm_class in (IQL, TD3BC, CQL, Reach)),
        (SAC, "online"),
        (TD3, "online"),
    ],
)
def test_algorithm_matches_eager(algorithm_class, phase, device, either_backend):
    def build():
        learner = build_algorithm(algorithm_class, device=device, pretrain_steps=10, actor_ramp_steps=4)
        return learner.loss, getattr(learner, f"build_{phase}_updates")()

    assert compare_with_eager(build, device=device) == {"critic": "compiled", "actor": "compiled"}


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_matches_eager(device, either_backend):
    def build():
        learner = build_algorithm(SAC, torch.bfloat16, device, actor_ramp_steps=0)
        return learner.loss, learner.build_online_updates()

    assert compare_with_eager(build, device=device, tolerance=0.1) == {"critic": "compiled", "actor": "compiled"}


def build_two_network_update(loss_function, rate=8, device="cpu"):
    """`frozen` is never trained, so its forward pass can be batched across an update block."""
    frozen, trained = nn.Linear(2, 2, device=device), nn.Linear(2, 2, device=device)
    update = Update(
        lambda batch: loss_function(frozen, trained, batch["observation"]), Adam(trained.parameters(), 0.01), rate
    )
    return nn.ModuleList([frozen, trained]), {"critic": update}


def compute_target_network_loss(frozen, trained, x):
    return (trained(x) - frozen(x).detach()).square()


def compute_loss_with_two_noises(frozen, trained, x):
    return (trained(x + torch.randn_like(x)) - frozen(x).detach() * torch.empty(len(x), 1).uniform_()).square()


def compute_loss_with_dropout(frozen, trained, x):
    return (nn.functional.dropout(trained(x)) - frozen(x).detach() * torch.randn_like(x)).square()


def compute_loss_mutating_batched_value(frozen, trained, x):
    target = frozen(x).detach()
    target[:, 0] += trained(x).detach()[:, 1]
    return (trained(x) - target - frozen(2 * x).detach()).square()


def compute_loss_mutating_constant(frozen, trained, x):
    return (trained(x) - torch.ones(2).mul_(trained.bias.detach()) - frozen(x).detach()).square()


def compute_loss_with_weight_view(frozen, trained, x):
    return (trained(x) - x @ trained.weight.detach()[:1].expand(2, 2) - frozen(x).detach()).square()


@pytest.mark.parametrize(
    ("loss_function", "rate", "block_lengths"),
    [
        (compute_target_network_loss, 8, {8}),
        (compute_target_network_loss, 8.5, {1, 8}),
        (compute_target_network_loss, 3, {1}),
        (compute_loss_with_two_noises, 8, {8}),
        (compute_loss_with_dropout, 8, {1}),
        (compute_loss_mutating_batched_value, 8, {8}),
        (compute_loss_mutating_constant, 8, {8}),
        (compute_loss_with_weight_view, 8, {8}),
        (lambda frozen, trained, x: frozen(trained(x)).square(), 8, {1}),
    ],
)
def test_update_block_matches_single_updates(loss_function, rate, block_lengths, either_backend):
    def train(hook, module):
        hook.advance(2)
        with torch.no_grad():
            module[0].weight.mul_(-2)  # the frozen network may change between blocks
        hook.advance(3)
        hooks.append(hook)

    hooks = []
    assert compare_with_eager(lambda: build_two_network_update(loss_function, rate), train, tolerance=1e-4) == {
        "critic": "compiled"
    }
    assert hooks[1]._runners["critic"]._program.steps.keys() == block_lengths


def compute_loss_with_inverse(frozen, trained, x):
    return (trained(x) - x @ torch.linalg.inv(frozen.weight.detach())).square()


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")
@pytest.mark.parametrize(
    ("loss_function", "rate", "expects_replay"),
    [
        (compute_target_network_loss, 1, True),
        (compute_loss_with_two_noises, 8, True),
        (compute_loss_with_inverse, 1, False),
    ],
)
def test_cuda_graph_matches_eager_and_skips_synchronizing_steps(
    loss_function, rate, expects_replay, either_backend, monkeypatch
):
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replayed.append(replay(graph)))
    assert compare_with_eager(lambda: build_two_network_update(loss_function, rate, "cuda"), device="cuda") == {
        "critic": "compiled"
    }
    assert len(replayed) >= 8 if expects_replay else not replayed


def test_update_block_spans_two_sampler_calls(without_inductor, monkeypatch):
    monkeypatch.setattr("torchrl_suf.trainers.batches.ROWS_PER_SAMPLE", 12 * make_filled_buffer().batch_size)
    assert compare_with_eager(lambda: build_two_network_update(compute_loss_with_two_noises), tolerance=1e-4) == {
        "critic": "compiled"
    }


def test_matmul_backend_keeps_float32_precision_and_restores_setting():
    left, right, previous_precision = (
        torch.randn(256, 256),
        torch.randn(256, 256),
        torch.backends.mkldnn.matmul.fp32_precision,
    )
    (product,) = select_matmul_backend(lambda: [left @ right], make_fx(torch.mm)(left, right).graph)()
    assert (product - left.double() @ right.double()).abs().max() < 1e-3  # the error in bf16 would be 0.2
    assert torch.backends.mkldnn.matmul.fp32_precision == previous_precision


@pytest.mark.parametrize(
    "optimizer",
    [
        AdamW,
        SGD,
        RMSprop,
        lambda weights, lr: Adam(weights, lr, foreach=True),
        lambda weights, lr: Adam(weights, lr, fused=True),
    ],
)
def test_optimizer_variants_match_eager(optimizer, either_backend):
    assert compare_with_eager(lambda: build_sac_critic_update(optimizer)) == {"critic": "compiled"}


def test_loading_empty_optimizer_state_retraces(without_inductor):
    def train(hook, loss):
        empty_state = deepcopy(hook.updates["critic"].optimizer.state_dict())
        hook.advance(3)
        hook.updates["critic"].optimizer.load_state_dict(empty_state)
        hook.advance(3)

    assert compare_with_eager(build_sac_critic_update, train) == {"critic": "compiled"}


def test_scheduler_retraces_optimizer_without_tensor_learning_rate(without_inductor):
    assert compare_with_eager(lambda: build_sac_critic_update(SGD, lambda sgd: StepLR(sgd, 4))) == {
        "critic": "compiled"
    }


def test_zero_learning_rate_matches_eager(either_backend):
    def build():
        loss, updates = build_sac_critic_update(scheduler=lambda adam: LambdaLR(adam, lambda step: float(step < 3)))
        loss.qvalue_network_params["module", "2", "weight"].data.zero_()  # so that some gradients start at zero
        return loss, updates

    assert compare_with_eager(build) == {"critic": "compiled"}


def test_batch_norm_and_dropout_match_eager(either_backend):
    assert compare_with_eager(lambda: build_regression_update(lambda error: error)) == {"critic": "compiled"}


def test_changed_loss_attribute_takes_effect_immediately(without_inductor):
    def train(hook, loss):
        hook.advance(4)
        loss.loss_function = "l2"
        hook.advance(4)
        hook.updates["critic"].targets.eps = 0.5
        hook.advance(4)

    assert compare_with_eager(build_sac_critic_update, train) == {"critic": "compiled"}


def test_hyperparameter_changing_every_step_falls_back_to_eager(without_inductor):
    modes = compare_with_eager(
        lambda: build_sac_critic_update(scheduler=lambda adam: OneCycleLR(adam, 0.01, total_steps=20))
    )
    assert modes == {"critic": "eager (betas keeps changing)"}


def test_data_dependent_branch_falls_back_to_eager_with_warning(without_inductor, caplog):
    with caplog.at_level(logging.WARNING):
        modes = compare_with_eager(lambda: build_regression_update(lambda error: error if error > 0.5 else 2 * error))
    assert modes["critic"].startswith("eager (cannot be traced")
    assert [record.getMessage() for record in caplog.records] == [f"updates: critic {modes['critic']}"]


def test_trace_with_python_counter_is_rejected(without_inductor):
    calls = []
    _, updates = build_regression_update(lambda error: calls.append(0) or error * len(calls))
    hook = UpdateRatioHook(updates, make_filled_buffer())
    hook.advance(3)
    assert "does not match eager" in hook.modes["critic"]


@pytest.mark.parametrize("container", ["closure", "object", "dict", "list"])
def test_changed_captured_value_takes_effect_immediately(container, without_inductor):
    weight, settings, table, items = 1.0, SimpleNamespace(weight=1.0), {"weight": 1.0}, [1.0]

    def set_weight(value):
        nonlocal weight
        weight = settings.weight = table["weight"] = items[0] = value

    def train(hook, network):
        for value in (1.0, 0.1):
            set_weight(value)
            hook.advance(5)

    def build():
        network = nn.Linear(2, 1)
        loss_function = {
            "closure": lambda batch: weight * network(batch["observation"]).square(),
            "object": lambda batch: settings.weight * network(batch["observation"]).square(),
            "dict": lambda batch: table["weight"] * network(batch["observation"]).square(),
            "list": lambda batch: items[0] * network(batch["observation"]).square(),
        }[container]
        return network, {"critic": Update(loss_function, SGD(network.parameters(), lr=0.1))}

    assert compare_with_eager(build, train) == {"critic": "compiled"}


def test_periodic_check_detects_unguarded_change(without_inductor):
    unguarded = SimpleNamespace(_weight=1.0)

    def train(hook, network):
        for unguarded._weight in (1.0, 0.1):
            hook.advance(4)

    modes = compare_with_eager(lambda: build_regression_update(lambda error: unguarded._weight * error), train)
    assert modes == {"critic": "eager (an unguarded Python value in the loss changed)"}


def test_reallocated_parameters_trigger_retrace(without_inductor):
    def train(hook, network):
        hook.advance(5)
        network.double().float()
        hook.advance(2)

    assert compare_with_eager(lambda: build_regression_update(lambda error: error), train) == {"critic": "compiled"}


def test_missing_compiler_falls_back_to_traced_graph():
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        modes = compare_with_eager(lambda: build_regression_update(lambda error: 1.25 * error))
    assert modes["critic"].startswith("traced (cannot be compiled")


@pytest.mark.parametrize("seed", range(5))
def test_verification_accepts_rounding_and_rejects_wrong_or_dropped_writes(seed):
    torch.manual_seed(seed)
    stable, noisy, batch = torch.ones(8), torch.ones(8), [torch.randn(64, 8)]

    def build_step(dtype, gain=1.0, noise_gain=1.0):
        def step(inputs):
            stable.add_(gain * inputs.abs().to(dtype).mean(0))
            rounded = inputs.to(dtype)
            noisy.add_(noise_gain * (rounded * 3 - rounded * 0.7 - rounded * 2.3).float().sum(0))  # 0 up to rounding
            return []

        return step

    def is_accepted(candidate, check=check_equivalence_with_retries):
        return check(build_step(torch.bfloat16), candidate, [stable, noisy], batch, 0.5)

    assert not is_accepted(build_step(torch.float16), check_equivalence)
    assert is_accepted(build_step(torch.float16))
    for fault in ({"gain": 2}, {"gain": 0}, {"gain": torch.nan}, {"noise_gain": 0}, {"noise_gain": 1000}):
        assert not is_accepted(build_step(torch.float16, **fault)), fault


@pytest.mark.parametrize("seed", range(5))
def test_verification_at_minimum_accepts_rounding_and_rejects_wrong_steps(seed):
    torch.manual_seed(seed)
    values, batch = torch.full([8], 200.4), [torch.randn(64, 8)]
    random_state = torch.get_rng_state()

    def build_step(dtype, rate=0.1):
        def step(inputs):
            values.sub_(rate * (values.to(dtype).float() - 200.4 - 1e-3 * inputs.mean(0)))  # bf16 rounds 200.4 to 200
            return []

        return step

    assert not check_equivalence(
        build_step(torch.bfloat16), build_step(torch.float32), [values], batch, 0.5, allow_rounding=True
    )
    assert check_equivalence_with_retries(build_step(torch.bfloat16), build_step(torch.float32), [values], batch, 0.5)
    for rate in (0, 0.2, -0.1):
        assert not check_equivalence_with_retries(
            build_step(torch.bfloat16), build_step(torch.float32, rate), [values], batch, 0.5
        )
    assert (values == 200.4).all() and torch.equal(torch.get_rng_state(), random_state)


def test_compiling_flag_is_set_only_during_tracing():
    flags = []

    def raise_error(x):
        flags.append(torch.compiler.is_compiling())
        raise ValueError("untraceable")

    with pytest.raises(ValueError, match="untraceable"):
        trace_step(raise_error, [torch.zeros(1)])
    assert flags == [True]
    assert not torch.compiler.is_compiling()


def test_incorrect_compiled_program_is_rejected(monkeypatch):
    monkeypatch.setattr(
        "torch._inductor.standalone_compile", lambda *args, **kwargs: lambda *tensors: [torch.zeros(())]
    )
    assert "does not match its trace" in compare_with_eager(build_sac_critic_update)["critic"]
