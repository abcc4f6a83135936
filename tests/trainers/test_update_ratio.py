import math
import random
from fractions import Fraction
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from builders import (
    build_stock_actor,
    build_stock_critic,
    build_stock_sac,
    build_stock_value,
    make_filled_buffer,
    make_transitions,
)
from gymnasium.wrappers import TransformObservation
from torch.optim import SGD, Adam
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer, TensorDictReplayBuffer
from torchrl.envs import DoubleToFloat, GymEnv, GymWrapper, SerialEnv, TransformedEnv
from torchrl.objectives import IQLLoss, SoftUpdate
from torchrl.trainers import ReplayBufferTrainer, Trainer

from torchrl_suf.data import MixedReplayBuffer
from torchrl_suf.errors import InputError
from torchrl_suf.trainers import Update, UpdateRatioHook


def build_counting_update(rate, calls=None, name=None):
    """Build an update whose single weight decreases by exactly 1 per optimizer step."""
    weight = torch.zeros((), requires_grad=True)

    def loss(batch):
        if calls is not None:
            calls.append((name, batch["observation"]))
        return weight

    return Update(loss, SGD([weight], lr=1), rate)


def count_optimizer_steps(update):
    return -update.optimizer.param_groups[0]["params"][0].item()


def make_float_env(env_id):
    return TransformedEnv(GymWrapper(TransformObservation(gym.make(env_id), np.copy, None)), DoubleToFloat())


def build_trainer(envs=1, frames_per_batch=1, total_frames=24, loss=None, collector_kwargs=(), **kwargs):
    env = TransformedEnv(SerialEnv(envs, lambda: GymEnv("Target-v0")), DoubleToFloat())
    collector = Collector(env, frames_per_batch=frames_per_batch, **dict(collector_kwargs))
    loss = build_stock_sac() if loss is None else loss
    return Trainer(
        collector=collector,
        total_frames=total_frames,
        frame_skip=1,
        optim_steps_per_batch=7,
        loss_module=loss,
        progress_bar=False,
        **kwargs,
    )


def build_empty_buffer():
    return TensorDictReplayBuffer(storage=LazyTensorStorage(100), batch_size=4)


@pytest.mark.parametrize(("envs", "frames_per_batch"), [(1, 1), (1, 6), (3, 3), (3, 12), (8, 8), (8, 24)])
def test_update_counts_are_exact(envs, frames_per_batch):
    updates = {
        "critic": build_counting_update(20),
        "actor": build_counting_update(1 / 4),
        "other": build_counting_update(1.5),
    }
    hook, trainer = UpdateRatioHook(updates, build_empty_buffer(), compile=False), build_trainer(envs, frames_per_batch)
    hook.register(trainer)
    trainer.train()
    assert {name: count_optimizer_steps(update) for name, update in updates.items()} == {
        "critic": 480,
        "actor": 6,
        "other": 36,
    }
    assert hook.counts == {"critic": 480, "actor": 6, "other": 36}
    assert len(hook.replay_buffer) == 24
    assert hook.replay_buffer[:]["next", "truncated"].sum() == envs * (24 // envs // 10)


def test_fractional_rate_is_exact_for_any_step_grouping():
    generator = random.Random(0)
    for _ in range(20):
        rate = Fraction(generator.randint(1, 30), generator.choice([3, 7, 10, 49, 100]))
        hook = UpdateRatioHook({"only": build_counting_update(float(rate))}, make_filled_buffer(), compile=False)
        for _ in range(8):
            hook.advance(generator.randint(0, 9))
            assert count_optimizer_steps(hook.updates["only"]) == math.floor(rate * hook.env_steps)


def test_rate_schedule_is_evaluated_every_step():
    update = build_counting_update(lambda step: 0 if step < 5 else 3 if step < 10 else 0.5)
    UpdateRatioHook({"only": update}, make_filled_buffer(), compile=False).advance(20)
    assert count_optimizer_steps(update) == 5 * 3 + 10 * 0.5


def test_actor_update_reuses_last_critic_batch():
    calls = []
    updates = {
        "critic": build_counting_update(20, calls, "critic"),
        "actor": build_counting_update(1 / 4, calls, "actor"),
    }
    UpdateRatioHook(updates, make_filled_buffer(), compile=False).advance(8)
    assert [name for name, _ in calls] == 2 * (80 * ["critic"] + ["actor"])
    assert torch.equal(calls[80][1], calls[79][1])
    assert len({tuple(rows.flatten().tolist()) for _, rows in calls}) == 160


@pytest.mark.parametrize(("warmup", "random_frames", "expected"), [(10, 0, 14), (0, 12, 12), (18, 12, 6)])
def test_hook_skips_updates_during_warmup(warmup, random_frames, expected):
    hook = UpdateRatioHook({"only": build_counting_update(1)}, build_empty_buffer(), warmup_steps=warmup, compile=False)
    trainer = build_trainer(frames_per_batch=6, collector_kwargs={"init_random_frames": random_frames})
    hook.register(trainer)
    trainer.train()
    assert hook.counts == {"only": expected}


def test_two_dimensional_storage_keeps_batch_shape():
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(99, ndim=2), batch_size=4)
    hook, trainer = UpdateRatioHook({"only": build_counting_update(2)}, buffer, compile=False), build_trainer(3, 6)
    hook.register(trainer)
    trainer.train()
    assert (buffer[:].shape, hook.counts) == ((3, 8), {"only": 48})


def test_reused_hook_counts_frames_of_new_trainer():
    hook, trainer = (
        UpdateRatioHook({"only": build_counting_update(1)}, build_empty_buffer(), compile=False),
        build_trainer(),
    )
    hook.replay_buffer.extend(next(iter(build_trainer().collector)).reshape(-1))
    hook.advance(100)
    hook.register(trainer)
    trainer.train()
    assert hook.counts == {"only": 124}


@pytest.mark.slow
def test_hook_supports_multiprocess_collector(without_inductor):
    loss = build_stock_sac()
    make_env = partial(make_float_env, "toys:Target-v0")
    collector = MultiSyncCollector([make_env] * 2, loss.actor_network, frames_per_batch=8, cat_results=0)
    buffer = MixedReplayBuffer(make_transitions(), 100, batch_size=8)
    critic = Update(
        loss.qvalue_v2_loss, Adam(loss.qvalue_network_params.parameters()), 2, targets=SoftUpdate(loss, tau=0.1)
    )
    hook = UpdateRatioHook({"critic": critic}, buffer)
    trainer = Trainer(collector=collector, total_frames=40, frame_skip=1, optim_steps_per_batch=0, loss_module=loss)
    hook.register(trainer)
    trainer.train()
    assert (hook.counts, hook.modes) == ({"critic": 80}, {"critic": "compiled"})
    episodes = buffer[buffer.online_index()].view(4, 10)
    assert torch.equal(episodes["next", "observation"][:, :-1], episodes["observation"][:, 1:])


def test_state_dict_preserves_fractional_update_count():
    first, second = (
        UpdateRatioHook({"actor": build_counting_update(1 / 4)}, make_filled_buffer(), compile=False) for _ in range(2)
    )
    first.advance(7)
    second.load_state_dict(first.state_dict())
    second.advance(1)
    assert (second.counts, count_optimizer_steps(second.updates["actor"])) == ({"actor": 2}, 1)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="TorchRL's C++ extension does not load on torch 2.11")
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("loss_method", ["qvalue_loss", "forward"])
def test_hook_updates_buffer_priorities(loss_method, compile, without_inductor):
    loss = IQLLoss(build_stock_actor(), build_stock_critic(), build_stock_value())
    SoftUpdate(loss, tau=0.1)
    rows = make_transitions(8)
    buffer = TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, eps=1e-8, storage=LazyTensorStorage(8), batch_size=32)
    buffer.extend(rows)
    hook = UpdateRatioHook(
        {"only": Update(getattr(loss, loss_method), SGD(loss.parameters(), lr=0))}, buffer, compile=compile
    )
    hook.advance(1)
    buffer.update_priority(torch.arange(8), torch.ones(8))  # lets the traced step sample every row
    hook.advance(3)
    assert hook.modes["only"] == ("compiled" if compile else "eager")
    errors = loss.qvalue_loss(rows)[1]["td_error"].amax(0)
    torch.testing.assert_close(torch.as_tensor(buffer.sampler._sum_tree[torch.arange(8)]), errors, rtol=1e-4, atol=1e-5)


def test_gradients_are_clipped():
    weight = torch.zeros(2, requires_grad=True)
    update = Update(lambda batch: weight @ torch.tensor([30.0, 40.0]), SGD([weight], lr=1), max_grad_norm=5)
    update.apply_gradient_step(make_transitions())
    assert weight.tolist() == pytest.approx([-3, -4])


@pytest.mark.parametrize("rate", [0, -1, math.nan, math.inf])
def test_invalid_rate_raises(rate):
    with pytest.raises(InputError, match="rate"):
        build_counting_update(rate)


def test_trainer_with_optimizer_or_buffer_hook_raises():
    hook, loss = UpdateRatioHook({"only": build_counting_update(1)}, build_empty_buffer()), build_stock_sac()
    with pytest.raises(InputError, match="without one"):
        hook.register(build_trainer(loss=loss, optimizer=Adam(loss.parameters())))
    trainer = build_trainer()
    hook.register(trainer)
    with pytest.warns(FutureWarning):
        ReplayBufferTrainer(hook.replay_buffer).register(trainer)
    with pytest.raises(InputError, match="ReplayBufferTrainer"):
        trainer.train()
