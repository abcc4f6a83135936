"""The interface of every actor-critic algorithm: a TorchRL loss, its terms as updates, and its policies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import Adam
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LRScheduler
from torchrl.objectives import LossModule, SoftUpdate

from torchrl_suf.core.arrays import Array, convert_array
from torchrl_suf.data import MixedReplayBuffer
from torchrl_suf.data.episodes import WholeEpisodeBuffer
from torchrl_suf.data.samplers import MixedSampler
from torchrl_suf.methods.action_adapter import ActionAdapter, Weights
from torchrl_suf.methods.config import AlgorithmConfig
from torchrl_suf.networks.actors import Actor, GaussianActor
from torchrl_suf.networks.views import get_critics
from torchrl_suf.policies.modules import PolicyModule
from torchrl_suf.trainers import SoftUpdateOf, Update, hand_over

CRITIC_PARAMETERS = ("qvalue_network_params", "value_network_params")
ACTOR_PARAMETERS = ("actor_network_params", "log_alpha")


class Algorithm(ABC):
    """An actor-critic algorithm. Its `adapter` decides whether it serves `finetune` or `decorate`.

    Attributes:
        config: The hyperparameters, an instance of `config_class`.
        actor: The module that `loss` trains. Its actions lie in [-1, 1].
        loss: The TorchRL loss that holds the parameters.
        checkpoint_module: Holds every tensor that a checkpoint must restore. It is `loss` by default.
        label_episode: If set, online transitions are stored only after this has modified their complete episode.
    """

    config_class: ClassVar[type[AlgorithmConfig]] = AlgorithmConfig
    actor_class: ClassVar[type[Actor]] = GaussianActor
    policy_networks: ClassVar[tuple[str, ...]] = ("actor",)  # the roles that `build_inference_actor` builds
    unused_fields: ClassVar[tuple[str, ...]] = ()  # of the config, which `--hyperparameters` refuses

    label_episode: Callable[[TensorDictBase], None] | None = None

    def __init__(self, adapter: ActionAdapter) -> None:
        self.adapter, self.config = adapter, adapter.config
        self.actor: Any = self.build_actor(adapter)
        self.loss = loss = self.build_loss()
        self.checkpoint_module: nn.Module = loss
        loss.make_value_estimator(gamma=self.config.gamma)
        loss.to(adapter.device)
        self.critic_targets = self._build_target_updater("qvalue_network", self.config.critic_tau_scale)
        self.actor_targets = self._build_target_updater("actor_network", self.config.actor_tau_scale)

    @classmethod
    def build_actor(cls, adapter: ActionAdapter) -> nn.Module:
        return adapter.build_actor(cls.actor_class)

    @abstractmethod
    def build_loss(self) -> LossModule:
        """Builds the loss from `self.actor` and the critics of `self.adapter`."""

    @abstractmethod
    def critic_loss(self, batch: TensorDictBase) -> Tensor:
        """The scalar that the critics minimize."""

    def actor_loss(self, batch: TensorDictBase) -> Tensor:
        """The scalar that the actor minimizes."""
        return self.loss.actor_loss(batch)[0]

    def load_pretrained_weights(self, offline: Algorithm) -> None:
        """Initializes the networks from the backbone's."""
        hand_over(offline.loss, self.loss)
        self.actor.load_state_dict(offline.get_acting_actor().state_dict())

    def compute_metrics(self) -> dict[str, float]:
        """Additional columns of `metrics.csv`."""
        return {}

    @torch.no_grad()
    def compute_mean_q(self, observation: Tensor, action: Tensor) -> Tensor:
        return torch.stack([critic(observation, action) for critic in get_critics(self.loss)]).mean(0).squeeze(-1)

    # Policies

    @classmethod
    def build_inference_actor(cls, adapter: ActionAdapter) -> nn.Module:
        """The module into which `load_policy` loads the weights of `get_acting_actor()` for `finetune`."""
        return cls.build_actor(adapter)

    def get_acting_actor(self) -> nn.Module:
        """The actor that is evaluated and deployed."""
        return self.actor

    def get_exploring_actor(self) -> nn.Module:
        return self.get_acting_actor()

    def build_explorer(self, get_frame_count: Callable[[], int]) -> Callable[[Array], Array]:
        """The collecting policy, which follows `warmup_action` for the first `warmup_steps` frames."""
        config, adapter = self.config, self.adapter
        policy = PolicyModule(self.get_exploring_actor(), adapter.normalizer, explore=True)
        policy.prepare((1, adapter.input_size))

        def act(observations: Array) -> Array:
            if get_frame_count() >= config.warmup_steps:
                return policy.act(observations)
            action = torch.zeros(len(observations), adapter.action_size, device=adapter.device)
            action = action.uniform_(-1, 1) if config.warmup_action == "uniform" else action
            action = adapter.normalizer.to_env_action(action) if adapter.normalizer else action
            return convert_array(action, observations)

        return policy.act if config.warmup_action == "policy" else act

    def get_starting_weights(self, weights: Weights) -> Weights:
        return self.adapter.get_starting_weights(weights)

    @property
    def critic_warmup_steps(self) -> int:
        """The online steps after `warmup_steps` in which only the critics learn."""
        return 0

    @property
    def start_policy_frames(self) -> int:
        """The initial frames that the starting policy collects, or -1 if it never collects."""
        return self.config.warmup_steps + self.critic_warmup_steps if self.adapter.is_warmup_on_start_policy else -1

    # Replay buffer

    def build_buffer(self, dataset: TensorDictBase, capacity: int) -> MixedReplayBuffer:
        """A buffer of `dataset`, which may be empty, and up to `capacity` online transitions."""
        config, label = self.config, self.label_episode
        offline_ratio = config.offline_ratio if len(dataset) else 0
        buffer = (MixedReplayBuffer if label is None else partial(WholeEpisodeBuffer, label=label))(
            dataset,
            capacity,
            offline_ratio=offline_ratio,
            batch_size=config.batch_size,
            prepare=self.prepare_transitions,
            n_steps=config.n_steps,
            gamma=config.gamma,
            device=self.adapter.device,
            sampler=self.build_sampler(len(dataset), offline_ratio),
        )
        self.fit_dataset_statistics(buffer)
        return buffer

    def build_sampler(self, offline_rows: int, offline_ratio: float) -> MixedSampler:
        return MixedSampler(offline_rows, offline_ratio)

    def prepare_transitions(self, transitions: TensorDictBase) -> TensorDictBase:
        """Applied once to each transition before it is stored. Override it to add keys."""
        return self.adapter.prepare_transitions(transitions)

    def fit_dataset_statistics(self, buffer: MixedReplayBuffer) -> None:  # noqa: B027
        """Called once the buffer holds the dataset, with the networks that are about to train."""

    def observe_frames(self, buffer: MixedReplayBuffer, previous_count: int, count: int) -> None:  # noqa: B027
        """Called when the online frames have grown from `previous_count` to `count`, before their updates."""

    # Updates

    def build_pretraining_updates(self) -> dict[str, Update]:
        """The updates of this algorithm as a backbone."""
        optimizer = self.build_actor_optimizer(self.config.pretrain_actor_lr_scale)
        decay = CosineAnnealingLR(optimizer, self.config.pretrain_steps)
        return {
            "critic": self.build_critic_update(self.critic_loss, 1, self.critic_targets),
            "actor": self.build_actor_update(optimizer, 1, None, decay),
        }

    def build_preparation_updates(self) -> dict[str, Update]:
        """Offline updates that run `pretrain_steps` times just before the online phase."""
        return {}

    def build_online_updates(self) -> dict[str, Update]:
        config, scheduler = self.config, None
        optimizer = self.build_actor_optimizer(config.actor_lr_scale)
        if config.actor_ramp_steps is not None:
            ramp_updates = max(1, config.actor_ramp_steps * config.actor_utd)
            frozen_updates = self.critic_warmup_steps * config.actor_utd
            scheduler = LambdaLR(optimizer, lambda count: min(1, max(0, count + 1 - frozen_updates) / ramp_updates))
        actor_targets = SoftUpdate(self.loss, tau=config.tau) if config.delay_critic_targets else self.actor_targets
        critic_targets = None if config.delay_critic_targets else self.critic_targets
        return {
            "critic": self.build_critic_update(self.critic_loss, config.critic_utd, critic_targets),
            "actor": self.build_actor_update(optimizer, config.actor_utd, actor_targets, scheduler),
        }

    def build_critic_update(
        self, loss: Callable[[TensorDictBase], Tensor], rate: float, targets: SoftUpdate | None
    ) -> Update:
        optimizer = self.build_optimizer(CRITIC_PARAMETERS, self.config.critic_lr)
        max_norm, stacked = self.config.max_grad_norm, self.config.clip_each_critic
        return Update(loss, optimizer, rate, targets=targets, max_grad_norm=max_norm, stacked=stacked)

    def build_actor_update(
        self, optimizer: Adam, rate: float, targets: SoftUpdate | None, scheduler: LRScheduler | None = None
    ) -> Update:
        max_norm = self.config.max_grad_norm
        return Update(self.actor_loss, optimizer, rate, targets=targets, scheduler=scheduler, max_grad_norm=max_norm)

    def build_actor_optimizer(self, lr_scale: float) -> Adam:
        return self.build_optimizer(ACTOR_PARAMETERS, lr_scale * self.config.actor_lr)

    def build_optimizer(self, prefixes: tuple[str, ...], lr: float) -> Adam:
        """Adam on the trainable parameters of `loss` whose names start with one of `prefixes`."""
        parameters = [p for name, p in self.loss.named_parameters() if p.requires_grad and name.startswith(prefixes)]
        return Adam(parameters, lr)

    def _build_target_updater(self, network: str, tau_scale: float) -> SoftUpdateOf | None:
        if f"target_{network}_params" not in dict(self.loss.named_children()):
            return None
        return SoftUpdateOf(self.loss, network, tau=min(1, tau_scale * self.config.tau))
