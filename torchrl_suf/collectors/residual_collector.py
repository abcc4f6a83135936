"""Collects transitions of a residual policy, one per decision: an action chunk or a single step."""

import numpy as np
import torch

from torchrl_suf.collectors.adaptive_timeout import AdaptiveTimeout
from torchrl_suf.collectors.step_collector import ActionFunction, Collector, Columns, require_finite
from torchrl_suf.core.arrays import Array, EnvIndices, as_float32, clip, convert_array, copy, take
from torchrl_suf.core.storage import StateDict
from torchrl_suf.policies.residual import ResidualController
from torchrl_suf.policies.residual_inputs import ResidualInputs
from torchrl_suf.simulation.batched_env import BatchedEnv, StepResult


class ResidualCollector(Collector):
    """Stores the executed residual as the action, and the sum of the decision's step rewards as the reward."""

    def __init__(
        self,
        env: BatchedEnv,
        seed: int,
        controller: ResidualController,
        inputs: ResidualInputs,
        timeout: AdaptiveTimeout,
    ) -> None:
        super().__init__(env, seed)
        assert controller.schedule is not None
        self._controller, self._inputs, self._schedule, self._timeout = controller, inputs, controller.schedule, timeout
        self._saved_chunks: Array = None
        controller.resize(env.count)

    def state_dict(self) -> StateDict:
        chunks = self._controller.chunks if self._saved_chunks is None else self._saved_chunks
        state = {"chunks": None if chunks is None else torch.as_tensor(chunks), "schedule": self._schedule.decisions}
        return super().state_dict() | state | {"patience": self._timeout.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self._saved_chunks, self._schedule.decisions = state["chunks"], state["schedule"]
        self._timeout.load_state_dict(state["patience"])

    def _collect_transitions(self, act: ActionFunction) -> Columns:
        controller, active, count = self._controller, self.active_indices, len(self.active_indices)
        columns = self._build_columns()
        residuals = clip(convert_array(act(columns["observation"]), controller.chunks), -1, 1)
        residuals = residuals.reshape(count, -1, *controller.chunks.shape[2:])
        running, rewards, terminated = np.arange(count), np.zeros(count), np.zeros(count, bool)
        for position in range(residuals.shape[1]):
            env_indices = active[running]
            applied = controller.apply(env_indices, residuals[running, position], torch.rand)
            if position == 0:
                residuals[~applied.gate] = 0
            result = self._step(env_indices, applied.env_action)
            if result.actions is not applied.env_action:
                executed = controller.invert_executed_action(env_indices, applied, result.actions).residual
                residuals[running, position] = convert_array(as_float32(executed), residuals)
            controller.advance(env_indices, result.observations)
            rewards[running] += result.rewards
            terminated[running] = result.terminated
            if not len(running := running[~self.ended[env_indices]]):
                break
        succeeded = self.batched_env.episode_success[active] == 1
        lengths = np.array([len(self._actions[env_index]) for env_index in active])
        self.ended[active] |= self._timeout.update_and_check(lengths, succeeded & self.ended[active])
        # This includes ended episodes, because the critic's target needs the next base action.
        is_exhausted = controller.position[active] == controller.chunks.shape[1]
        if len(due_indices := active[is_exhausted] if self._inputs.is_per_step else active):
            controller.request_chunks(due_indices, take(self._observations, due_indices))
        scalars = {"reward": as_float32(rewards), "terminated": terminated, "success": succeeded}
        next_columns = self._build_columns() | {name: values[:, None] for name, values in scalars.items()}
        columns["action"] = residuals.reshape(count, -1)
        return columns | {("next", key): values for key, values in next_columns.items()}

    def _build_columns(self) -> Columns:
        active = self.active_indices
        columns = self._inputs.build_columns(take(self._observations, active), active, self._controller)
        require_finite(columns["observation"])
        return columns

    def _can_reset(self) -> bool:
        """Allow resets only at chunk boundaries, so that one call of the base serves all sub-environments."""
        return not self._controller.position[~self.ended].any()

    def _start_episodes(self, env_indices: EnvIndices) -> None:
        super()._start_episodes(env_indices)
        self._controller.reset(env_indices)
        self._controller.observe(env_indices, take(self._observations, env_indices))

    def _replay_episodes(self) -> None:
        chunks = self._controller.chunks if self._saved_chunks is None else self._saved_chunks
        chunks, self._saved_chunks = None if chunks is None else copy(chunks), None
        super()._replay_episodes()
        if chunks is not None and not self.ended.all():
            # A stochastic base has sampled different chunks during the replay.
            self._controller.chunks[:] = convert_array(chunks, self._controller.chunks)

    def _on_replayed_step(self, env_indices: EnvIndices, result: StepResult) -> None:
        self._controller.observe(env_indices, result.observations)
