"""Trains a residual on a weak pendulum controller with Stable-Baselines3's SAC and `ResidualActionWrapper`."""

import gymnasium as gym
import numpy as np
import tyro
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import DictReplayBuffer
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from torchrl_suf.envs import ExplorationSchedule, ResidualActionWrapper

BOUND = 0.8


def base_policy(observation: np.ndarray) -> np.ndarray:
    """Swing the pendulum up. This controller cannot balance it."""
    return 0.5 * np.sign(observation[2:])


class ExecutedResidualBuffer(DictReplayBuffer):
    """Stores the executed residual, which is zero if the gate dropped the policy's action."""

    def add(self, obs, next_obs, action, reward, done, infos) -> None:
        super().add(obs, next_obs, np.stack([info["residual"] for info in infos]), reward, done, infos)


def main(steps: int = 8000, episodes: int = 10) -> SAC:
    env = ResidualActionWrapper(gym.make("Pendulum-v1"), base_policy, BOUND, schedule=ExplorationSchedule(steps // 4))
    eval_env = Monitor(ResidualActionWrapper(gym.make("Pendulum-v1"), base_policy, BOUND))
    model = SAC(
        "MultiInputPolicy",
        env,
        buffer_size=steps,
        replay_buffer_class=ExecutedResidualBuffer,
        learning_rate=1e-3,
        policy_kwargs={"net_arch": [64, 64]},
        seed=0,
    )
    print(f"before: {evaluate_policy(model, eval_env, episodes)[0]:.0f}")
    model.learn(steps)
    print(f"after: {evaluate_policy(model, eval_env, episodes)[0]:.0f}")
    return model


if __name__ == "__main__":
    tyro.cli(main)
