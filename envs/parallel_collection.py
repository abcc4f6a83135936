"""Uses `ResidualAction` in the workers of a multi-process collector, with one shared schedule."""

from functools import partial

import numpy as np
import tyro
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import MultiSyncCollector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymEnv, TransformedEnv

from torchrl_suf.envs import ExplorationSchedule, ResidualAction


def base_policy(observation: np.ndarray) -> np.ndarray:
    return 0.5 * np.sign(observation[2:])


def make_env(schedule: ExplorationSchedule) -> TransformedEnv:
    return TransformedEnv(GymEnv("Pendulum-v1"), ResidualAction(base_policy, bound=0.3, schedule=schedule))


def main(frames: int = 4000, workers: int = 2) -> ReplayBuffer:
    schedule = ExplorationSchedule(horizon=frames)
    residual_policy = TensorDictModule(nn.Sequential(nn.Linear(3, 1), nn.Tanh()), ["observation"], ["action"])
    buffer = ReplayBuffer(storage=LazyTensorStorage(frames))
    collector = MultiSyncCollector(
        [partial(make_env, schedule)] * workers,
        residual_policy,
        frames_per_batch=frames // 4,
        total_frames=frames,
        postproc=ResidualAction.store_executed,
        cat_results="stack",
    )
    try:
        for batch in collector:
            buffer.extend(batch.reshape(-1))
            gate_rates = ", ".join(f"{gates.float().mean():.0%}" for gates in batch["next", "gate"])
            print(f"{schedule.decisions} decisions; each worker applied the residual in {gate_rates} of its steps")
    finally:
        collector.shutdown()
    return buffer


if __name__ == "__main__":
    tyro.cli(main)
