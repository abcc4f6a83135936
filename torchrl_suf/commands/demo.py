"""The whole pipeline on a task that needs no download."""

import time
from pathlib import Path

import numpy as np

from torchrl_suf.commands.finetune import start_finetuning
from torchrl_suf.commands.inputs import RuntimeObjects
from torchrl_suf.commands.rollouts import write_episodes
from torchrl_suf.config.settings import DemoSettings, FinetuneSettings
from torchrl_suf.config.validation import create_settings
from torchrl_suf.errors import require_new_directory
from torchrl_suf.runs.directory import Run
from torchrl_suf.simulation.env_factory import EnvConfig
from torchrl_suf.simulation.episodes import Agent, StatelessAgent


def demo(**settings: object) -> Run:
    """Runs the demo. The keywords are those of `DemoSettings`."""
    requested = create_settings(DemoSettings, **settings)
    out = requested.out or Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
    require_new_directory(out)
    controller = _create_noisy_controller(requested.seed)
    write_episodes(out / "dataset", EnvConfig("Pendulum-v1"), controller, requested.seed, episodes=64)
    finetuning = FinetuneSettings(
        dataset=(str(out / "dataset"),),
        out=out,
        seed=requested.seed,
        hidden=(64, 64),
        batch_size=128,
        gamma=0.98,
        critic_lr=1e-3,
        actor_lr=1e-3,
        pretrain_steps=2000,
        steps=8000,
        actor_ramp_steps=400,
        eval_every=500,
    )
    return start_finetuning(Run(out), finetuning, RuntimeObjects())


def _create_noisy_controller(seed: int) -> Agent:
    """Applies a weak, noisy torque in the direction of the angular velocity."""
    generator = np.random.default_rng(seed)

    def act(observations: np.ndarray, env_indices: np.ndarray) -> np.ndarray:
        velocity = observations[:, 2:]
        return (0.5 * np.sign(velocity) + generator.normal(size=velocity.shape)).clip(-2, 2).astype(np.float32)

    return StatelessAgent(act)
