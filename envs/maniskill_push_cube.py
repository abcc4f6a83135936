"""Improves a miscalibrated scripted PushCube policy with `decorate`. See docs/guides/environments.md."""

from pathlib import Path

import numpy as np
import tyro

from torchrl_suf import decorate

TCP, GOAL, CUBE = slice(18, 21), slice(25, 28), slice(28, 31)  # in PushCube's state observation
AIM_ERROR = np.array([0, 0.024, 0])  # in meters; simulates a camera calibration error


def compute_push_action(observation: np.ndarray) -> np.ndarray:
    """Move behind the cube with the gripper closed, then push it toward the goal."""
    tcp, goal, cube = observation[TCP], observation[GOAL], observation[CUBE] + AIM_ERROR
    approach_point = cube + np.array([-0.05, 0, 0])
    is_aligned = abs(tcp[2] - cube[2]) < 0.015 and abs(tcp[1] - cube[1]) < 0.03 and tcp[0] < cube[0]
    target = np.array([goal[0], cube[1], cube[2]]) if is_aligned else approach_point
    return np.append((8 * (target - tcp)).clip(-0.3, 0.3), -1).astype(np.float32)


def main(out: Path, steps: int = 100_000, seed: int = 0) -> None:
    run = decorate(
        compute_push_action,
        method="policy-decorator",
        env="PushCube-v1",
        env_kwargs={"max_episode_steps": 50},
        out=out,
        steps=steps,
        seed=seed,
        bound=0.2,
        horizon=steps // 5,
        eval_every=steps // 10,
        batch_size=256,
        lr=3e-4,
    )
    print({name: run.summary[f"{name}_success"] for name in ("base", "final")})


if __name__ == "__main__":
    tyro.cli(main)
