"""The hyperparameters that all algorithms share. A subclass adds its own, and overrides defaults."""

from dataclasses import dataclass
from typing import Annotated, Literal, dataclass_transform

from torchrl_suf.config.validation import FRACTION, MAX_BATCH, MAX_COUNT, MAX_STEPS, NON_NEGATIVE, POSITIVE

Positive = Annotated[float, POSITIVE]
NonNegative = Annotated[float, NON_NEGATIVE]
Fraction = Annotated[float, FRACTION]
Count = Annotated[int, POSITIVE, MAX_COUNT]
StepCount = Annotated[int, POSITIVE, MAX_STEPS]
WarmupAction = Literal["policy", "uniform", "zero"]


@dataclass_transform(kw_only_default=True, frozen_default=True)
class _FrozenDataclass:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)


class AlgorithmConfig(_FrozenDataclass):
    """The hyperparameters of an `Algorithm`, with the defaults of `finetune`. Every subclass is a frozen dataclass.

    A field that the command has a flag for is set by that flag, and any other by `--hyperparameters`.
    """

    hidden: tuple[int, ...] = (256, 256)
    critics: int = 2
    layer_norm: Literal["none", "critics", "all"] = "none"
    force_critic_layer_norm: bool = False  # regardless of `layer_norm`
    critic_head_gain: Annotated[float | None, POSITIVE] = None  # of an orthogonal initialization; None is PyTorch's

    batch_size: int = 256
    offline_ratio: float = 0.5
    n_steps: Count = 1  # environment steps per sampled transition
    gamma: float = 0.99

    critic_lr: float = 3e-4
    actor_lr: Positive = 3e-4
    actor_lr_scale: Positive = 1.0  # multiplies `actor_lr` online
    pretrain_actor_lr_scale: Positive = 1.0
    actor_ramp_steps: Annotated[int | None, NON_NEGATIVE] = 0  # None creates no scheduler
    max_grad_norm: Annotated[float | None, POSITIVE] = None
    clip_each_critic: bool = False  # apply `max_grad_norm` per critic instead of to the ensemble
    initial_temperature: float = 0.01

    tau: float = 0.005
    critic_tau_scale: Positive = 1.0
    actor_tau_scale: Positive = 1.0
    delay_critic_targets: bool = False  # online, update the target critics with the actor, as TD3 does

    critic_utd: float = 1.0
    actor_utd: Annotated[float, POSITIVE, MAX_COUNT] = 1.0
    update_every: Annotated[int, POSITIVE, MAX_BATCH] = 1
    pretrain_steps: int = 100_000
    warmup_steps: int = 0
    warmup_action: WarmupAction = "policy"
    exploration_std: NonNegative = 0.1  # of a deterministic actor


class ResidualConfig(AlgorithmConfig):
    """The defaults of `decorate`, which are Policy Decorator's, and the hyperparameters of its action adapters."""

    hidden: tuple[int, ...] = (256, 256, 256)
    critic_blocks: int = 0
    critic_width: int = 512
    actor_head_gain: Positive = 0.01  # of a Gaussian actor's orthogonal initialization
    batch_size: int = 1024
    offline_ratio: float = 0.25
    gamma: float = 0.97
    critic_lr: float = 1e-4
    actor_lr: Positive = 1e-4
    actor_ramp_steps: Annotated[int | None, NON_NEGATIVE] = None
    initial_temperature: float = 1.0
    tau: float = 0.01
    critic_utd: float = 0.25
    actor_utd: Annotated[float, POSITIVE, MAX_COUNT] = 0.25
    update_every: Annotated[int, POSITIVE, MAX_BATCH] = 64
    pretrain_steps: int = 0
    warmup_steps: int = 8000

    bound: tuple[float, ...] | None = None  # None takes the task preset's, as for `horizon`
    horizon: int | None = None
    patience: float = 0.0
    reward: Literal["auto", "success", "env"] = "auto"
    success_reward: Literal["step_penalty", "bonus"] = "step_penalty"  # -1 until success, or +1 at success


class TunedBaseConfig(ResidualConfig):
    bound: tuple[float, ...] | None = (2.0,)  # halves the actions, which keeps tanh from saturating
    horizon: int | None = 0
    lora_rank: int = 8
    initial_std: Positive = 0.025  # of a Gaussian actor, before tanh
