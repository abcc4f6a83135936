"""Benchmark cases for TorchRL's own SAC with a critic UTD of 20 and an actor UTD of 1/4."""

from collections.abc import Iterator
from types import SimpleNamespace

from harness import time_rounds
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import Tensor, nn
from torch.optim import Adam
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import DoubleToFloat, GymEnv, TransformedEnv
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

from torchrl_suf.trainers import Update, UpdateRatioHook

STEPS_PER_BATCH = 4


def _build_sac(env: str, width: int, batch_size: int) -> SimpleNamespace:
    environment = TransformedEnv(GymEnv(env), DoubleToFloat())
    input_size, output_size = environment.observation_spec["observation"].shape[-1], environment.action_spec.shape[-1]

    def build_mlp(input_size: int, output_size: int) -> MLP:
        return MLP(input_size, output_size, num_cells=[width] * 2, activation_class=nn.ReLU)

    gaussian = nn.Sequential(build_mlp(input_size, 2 * output_size), NormalParamExtractor())
    parameters = TensorDictModule(gaussian, ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(parameters, ["loc", "scale"], distribution_class=TanhNormal)
    critics = [ValueOperator(build_mlp(input_size + output_size, 1), ["observation", "action"]) for _ in range(2)]
    loss = SACLoss(actor, critics, loss_function="l2", target_entropy=-output_size)

    def actor_loss(batch) -> Tensor:
        value, metadata = loss.actor_loss(batch)
        return value.mean() + loss.alpha_loss(metadata["log_prob"]).mean()

    collector = Collector(environment, actor, frames_per_batch=STEPS_PER_BATCH, auto_register_policy_transforms=False)
    return SimpleNamespace(
        critic_loss=loss.qvalue_v2_loss,
        actor_loss=actor_loss,
        critic_optimizer=Adam(loss.qvalue_network_params.parameters(), lr=3e-4, fused=True),
        actor_optimizer=Adam([*actor.parameters(), loss.log_alpha], lr=3e-4, fused=True),
        targets=SoftUpdate(loss, tau=0.005),
        buffer=ReplayBuffer(storage=LazyTensorStorage(100_000), batch_size=batch_size),
        batches=(batch.select("observation", "action", "next") for batch in collector),
    )


def time_manual_loop(env: str, width: int, batch_size: int, steps: int) -> Iterator[float]:
    sac = _build_sac(env, width, batch_size)

    def apply_gradient_step(loss: Tensor, optimizer: Adam) -> None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def collect_and_learn() -> None:
        sac.buffer.extend(next(sac.batches))
        for _ in range(20 * STEPS_PER_BATCH):
            batch = sac.buffer.sample()
            apply_gradient_step(sac.critic_loss(batch)[0].mean(), sac.critic_optimizer)
            sac.targets.step()
        apply_gradient_step(sac.actor_loss(batch), sac.actor_optimizer)

    return time_rounds(collect_and_learn, steps // STEPS_PER_BATCH, STEPS_PER_BATCH)


def time_update_ratio_hook(env: str, width: int, batch_size: int, steps: int, compile: bool) -> Iterator[float]:
    sac = _build_sac(env, width, batch_size)
    updates = {
        "critic": Update(sac.critic_loss, sac.critic_optimizer, 20, targets=sac.targets),
        "actor": Update(sac.actor_loss, sac.actor_optimizer, 1 / 4),
    }
    hook = UpdateRatioHook(updates, sac.buffer, compile=compile)

    def collect_and_learn() -> None:
        sac.buffer.extend(next(sac.batches))
        hook.advance(STEPS_PER_BATCH)

    collect_and_learn()  # each update compiles on its second call, in the warmup of `time_rounds`
    return time_rounds(collect_and_learn, steps // STEPS_PER_BATCH, STEPS_PER_BATCH)
