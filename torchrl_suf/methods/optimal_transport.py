"""DDPG with twin critics on an optimal-transport reward. On a residual, it is FISH (Haldar et al., 2023)."""

from functools import cached_property, partial
from itertools import islice

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import TD3Loss

from torchrl_suf.data import MixedReplayBuffer
from torchrl_suf.data.episodes import iterate_episodes
from torchrl_suf.data.normalizer import Normalizer
from torchrl_suf.errors import import_extra
from torchrl_suf.methods.action_adapter import Weights
from torchrl_suf.methods.config import Count, NonNegative, Positive, ResidualConfig
from torchrl_suf.methods.critics import q_values
from torchrl_suf.methods.residual_adapters import ResidualAdapter
from torchrl_suf.methods.td3 import TD3, TD3Config

FORMAT_1_STD_FLOOR, FORMAT_1_MIN_RELATIVE_STD = 1e-3, 1e-6


class OptimalTransportConfig(TD3Config, ResidualConfig):
    hidden: tuple[int, ...] = (1024, 1024)
    batch_size: int = 256
    offline_ratio: float = 0.0
    n_steps: Count = 3
    gamma: float = 0.99
    critic_utd: float = 0.5
    actor_utd: Positive = 0.5
    horizon: int | None = 0
    policy_noise: NonNegative = 0.1  # in the units of `exploration_std`, like `noise_clip`
    noise_clip: NonNegative = 0.3
    sinkhorn_regularization: Positive = 0.01
    sinkhorn_iterations: Count = 100
    first_episode_cost: Positive = 10.0  # the rewards are scaled so that the first episode's return is its negative
    max_reference_episodes: Count = 50


class OptimalTransportDDPG(TD3):
    config_class = OptimalTransportConfig
    unused_fields = (*TD3.unused_fields, "actor_tau_scale")
    config: OptimalTransportConfig
    adapter: ResidualAdapter

    def __init__(self, adapter: ResidualAdapter) -> None:
        self._normalizer = normalizer = adapter.build_normalizer()
        normalizer.register_load_state_dict_pre_hook(partial(_add_missing_normalizer, adapter))
        if adapter.base is None:
            adapter.normalizer = normalizer
        super().__init__(adapter)
        self.loss.add_module("scaling", normalizer)
        self.label_episode = self._write_rewards
        if adapter.base is not None:  # a tuned base reads raw observations, so only the critics' are standardized
            critic = self.loss.qvalue_network.module
            critic.register_forward_pre_hook(lambda _, inputs: (normalizer.normalize_observation(inputs[0]), inputs[1]))

    def build_loss(self) -> TD3Loss:
        config, unit = self.config, 1 if self.adapter.base is None else self.adapter.bound.max().item()
        noise = {"policy_noise": config.policy_noise / unit, "noise_clip": config.noise_clip / unit}
        return self.build_td3_loss(TD3Loss, **noise, delay_actor=False)

    def critic_loss(self, batch: TensorDictBase) -> Tensor:
        return super().critic_loss(self._normalize_batch(batch))

    def actor_loss(self, batch: TensorDictBase) -> Tensor:
        return -self.compute_policy_value(batch).mean()

    def compute_policy_value(self, batch: TensorDictBase) -> Tensor:
        batch = self._normalize_batch(batch)
        action = self.actor(batch["observation"])
        noisy = (action + self.sample_smoothing_noise(action)).clamp(-1, 1)
        return q_values(self.loss, batch, action + (noisy - action).detach()).amin(0)

    def fit_dataset_statistics(self, buffer: MixedReplayBuffer) -> None:
        self._ot = import_extra("ot", "a reward from optimal transport", "baselines")
        self.demonstrations = buffer.storage[: buffer.offline_rows]
        self.demonstrations["next", "reward"].zero_()  # each demonstration matches itself
        observations, adapter = self.demonstrations["observation"], self.adapter
        self._normalizer.fit_observations(adapter.get_state(observations) if adapter.base is None else observations)
        self._reference_episodes = list(islice(iterate_episodes(buffer), self.config.max_reference_episodes))
        self._reward_scale = 0.0  # set by the first episode, also when a resumed run labels all episodes again

    def _normalize_batch(self, batch: TensorDictBase) -> TensorDictBase:
        rows = batch.copy()
        if self.adapter.normalizer:
            for key in ("observation", ("next", "observation")):
                rows[key] = self._normalizer.normalize_observation(batch[key])
        return rows

    @cached_property
    def _reference_directions(self) -> list[Tensor]:
        """Computed at the first label, when a resumed run has loaded its normalizer."""
        return [self._compute_directions(episode) for episode in self._reference_episodes]

    @cached_property
    def _format_1_statistics(self) -> tuple[Tensor, Tensor] | None:
        """The mean and divisor for the rewards of a run that stored no normalizer, which is then the identity."""
        if self._normalizer.observation_limit.isfinite().any():
            return None
        std, mean = torch.std_mean(self.adapter.get_state(self.demonstrations["observation"]), dim=0, correction=0)
        return mean, (std + FORMAT_1_STD_FLOOR).where(std > FORMAT_1_MIN_RELATIVE_STD * mean.abs(), 1)

    def _write_rewards(self, episode: TensorDictBase) -> None:
        directions = self._compute_directions(episode)
        costs = min((self._compute_costs(directions, each) for each in self._reference_directions), key=torch.sum)
        self._reward_scale = self._reward_scale or -self.config.first_episode_cost / (costs.sum().item() or 1)
        if episode["next", "terminated"][-1]:  # the final cost continues forever, or terminating early would pay
            costs[-1] /= 1 - self.config.gamma
        episode["next", "reward"].copy_(self._reward_scale * costs[:, None])

    def _compute_directions(self, episode: TensorDictBase) -> Tensor:
        observations = episode["next", "observation"].to(self.adapter.device)
        states = self.adapter.get_state(self._normalizer.normalize_observation(observations))
        if self._format_1_statistics is not None:
            mean, std = self._format_1_statistics
            states = (states - mean) / std
        return torch.nn.functional.normalize(states).double().cpu()

    def _compute_costs(self, episode: Tensor, demonstration: Tensor) -> Tensor:
        """Each step's mean cosine distance under the transport plan.

        A step's share of the total cost would shrink with the episode's length, and make a long failure cheap.
        """
        config, distances = self.config, (1 - episode @ demonstration.T).numpy()
        marginals = map(self._ot.unif, distances.shape)
        plan = self._ot.sinkhorn(
            *marginals, distances, config.sinkhorn_regularization, numItermax=config.sinkhorn_iterations, warn=False
        )
        return torch.as_tensor(len(episode) * (plan * distances).sum(1))


def _add_missing_normalizer(
    adapter: ResidualAdapter, normalizer: Normalizer, weights: Weights, prefix: str, *unused: object
) -> None:
    """Format-1 networks read raw observations, so their missing normalizer loads as the identity."""
    if f"{prefix}observation_mean" not in weights:
        weights.update(adapter.build_normalizer().state_dict(prefix=prefix))
