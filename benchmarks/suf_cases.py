"""Benchmark cases for `torchrl_suf`."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import count, cycle, repeat
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from harness import time_rounds
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.envs import GymWrapper, TransformedEnv
from workloads import compute_base_action

import torchrl_suf
from torchrl_suf.analysis.diagnostics import compute_diagnostics
from torchrl_suf.commands.finetune_task import Task, prepare_task
from torchrl_suf.commands.inputs import RuntimeObjects
from torchrl_suf.compilation.rewrites import MAX_THIN_DIMENSION
from torchrl_suf.config.settings import FinetuneSettings
from torchrl_suf.core.storage import save_state
from torchrl_suf.data import MixedReplayBuffer
from torchrl_suf.data.formats.collected import TransitionLog
from torchrl_suf.envs import ResidualAction, ResidualActionWrapper, VectorResidualActionWrapper
from torchrl_suf.methods import Algorithm
from torchrl_suf.runs.directory import Run
from torchrl_suf.trainers import UpdateRatioHook

COMMON_SETTINGS = {"progress": False, "eval_episodes": 1}


def _iterate_summaries(command: Callable[..., Run], source: object, **settings: object) -> Iterator[dict]:
    for index in count():
        summary = command(source, **COMMON_SETTINGS | {"out": f"run{index}"} | settings).summary
        if uncompiled := {name: mode for name, mode in summary["update_modes"].items() if mode != "compiled"}:
            raise RuntimeError(f"not compiled: {uncompiled}")
        yield summary


def time_finetune(dataset: str, **settings: object) -> Iterator[float]:
    """Yield seconds per online step, excluding compilation and evaluation."""
    for summary in _iterate_summaries(torchrl_suf.finetune, dataset, pretrain_steps=0, **settings):
        yield summary["seconds"]["online"] / summary["env_steps"]


def time_pretrain(dataset: str, updates: int, **settings: object) -> Iterator[float]:
    for summary in _iterate_summaries(torchrl_suf.finetune, dataset, pretrain_steps=updates, steps=0, **settings):
        yield summary["seconds"]["pretrain"] / updates


def time_imitate(dataset: str, steps: int, **settings: object) -> Iterator[float]:
    for summary in _iterate_summaries(torchrl_suf.imitate, dataset, steps=steps, eval_every=steps, **settings):
        yield summary["seconds"]["pretrain"] / steps


def time_decorate(**settings: object) -> Iterator[float]:
    for summary in _iterate_summaries(torchrl_suf.decorate, compute_base_action, warmup=0, **settings):
        yield summary["seconds"]["online"] / summary["env_steps"]


def _build_sac(dataset: str, env: str) -> tuple[Task, Algorithm]:
    task = prepare_task(FinetuneSettings(dataset=(dataset,), env=env, method="suf", out="unused"), RuntimeObjects())
    return task, task.build_algorithm("online")


def _build_critic_hook(dataset: str, env: str, compile: bool) -> UpdateRatioHook:
    task, algorithm = _build_sac(dataset, env)
    critic = algorithm.build_online_updates()["critic"]
    return UpdateRatioHook(
        {"critic": critic}, MixedReplayBuffer(task.inputs.transitions, 1, prepare=task.normalizer), compile=compile
    )


def time_critic_update(dataset: str, env: str) -> Iterator[float]:
    """Yield seconds per critic update, including sampling."""
    hook = _build_critic_hook(dataset, env, compile=True)
    hook.advance(110)
    return time_rounds(lambda: hook.advance(1), 20, 20)


def time_critic_matmuls(dataset: str, env: str) -> Iterator[float]:
    """Yield the seconds that the matmuls of one critic update take alone, excluding the thin output layers."""
    matmuls, aten = [], torch.ops.aten

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            is_matmul = function in (aten.mm.default, aten.addmm.default, aten.bmm.default)
            if is_matmul and min(*args[-2].shape[-2:], args[-1].shape[-1]) > MAX_THIN_DIMENSION:
                matmuls.append((torch.matmul if args[-1].ndim == 2 else torch.bmm, [a.detach() for a in args[-2:]]))
            return function(*args, **kwargs or {})

    hook = _build_critic_hook(dataset, env, compile=False)
    with Recorder():
        hook.advance(1)
    one_update = matmuls[: len(matmuls) // 20]
    return time_rounds(lambda: [multiply(*operands).shape for multiply, operands in one_update], 400)


def time_env_step(env: str, library: str, residual: bool) -> Iterator[float]:
    """Yield seconds per step over 100 steps from a fixed state. The actions do not depend on `residual`."""

    def base(observation: np.ndarray) -> np.ndarray:
        return zero_actions[: len(observation)] if observation.ndim == 2 else zero_actions[0]

    zero_actions = np.zeros((16, *gym.make(env).action_space.shape), np.float32)
    if library == "torchrl":
        environment = GymWrapper(gym.make(env))
        environment = TransformedEnv(environment, ResidualAction(base)) if residual else environment
        action = environment.full_action_spec.zero()
        reset, step = lambda: action.update(environment.reset(seed=0)), lambda: environment.step(action.copy())
    else:
        environment = gym.make(env) if library == "gymnasium" else gym.make_vec(env, 16, "sync")
        wrapper = ResidualActionWrapper if library == "gymnasium" else VectorResidualActionWrapper
        environment = wrapper(environment, base, batched=library != "gymnasium") if residual else environment
        action = np.zeros(environment.action_space.shape, np.float32)
        reset, step = lambda: environment.reset(seed=0), lambda: environment.step(action)
    while True:
        reset()
        yield next(time_rounds(step, 100))


def _create_untrained_run(policy_type: str, dataset: str, env: str) -> Run:
    if policy_type == "finetune":
        return torchrl_suf.finetune(dataset, env=env, out="run", pretrain_steps=0, steps=0, **COMMON_SETTINGS)
    if policy_type == "decorate":
        return torchrl_suf.decorate(
            compute_base_action, method="policy-decorator", env=env, out="run", steps=0, **COMMON_SETTINGS
        )
    return torchrl_suf.imitate(dataset, env=env, out="run", model=policy_type, steps=1, **COMMON_SETTINGS)


def time_policy_call(dataset: str, env: str, policy_type: str, call_count: int) -> Iterator[float]:
    policy = torchrl_suf.load_policy(
        _create_untrained_run(policy_type, dataset, env),
        base=compute_base_action if policy_type == "decorate" else None,
    )
    observation, _ = gym.make(env).reset(seed=0)
    return time_rounds(lambda: policy(observation), call_count)


def time_evaluate(dataset: str, env: str, episodes: int) -> Iterator[float]:
    """Yield seconds per environment step of `evaluate`."""
    run = _create_untrained_run("finetune", dataset, env)
    while True:
        start_time = time.perf_counter()
        result = torchrl_suf.evaluate(run, episodes=episodes)
        yield (time.perf_counter() - start_time) / (episodes * result["episode_length"])


def time_periodic_task(dataset: str, env: str, task_name: str, online_rows: int) -> Iterator[float]:
    """Yield seconds per checkpoint of 6,000 new transitions (two minutes of training), or per diagnostics pass."""
    task, algorithm = _build_sac(dataset, env)
    rows, collected = task.inputs.transitions, TransitionLog(Path("collected"))
    buffer = MixedReplayBuffer(rows, online_rows, prepare=task.normalizer)
    buffer.extend(rows[torch.arange(online_rows) % len(rows)])
    hook = UpdateRatioHook(algorithm.build_online_updates(), buffer, compile=False)
    hook.advance(4)

    def save_checkpoint() -> None:
        collected.add(rows[:6000])
        collected.save()
        save_state(
            Path("checkpoint"), {"loss": algorithm.loss.state_dict(), "hook": hook.state_dict(with_buffer=False)}
        )

    diagnostics = torch.no_grad()(lambda: compute_diagnostics(buffer, algorithm.actor.act, algorithm.q_value, 0.99))
    return time_rounds(save_checkpoint if task_name == "checkpoint" else diagnostics, 1)


def time_long_run(dataset: str, memory_report: str, **settings: object) -> Iterator[float]:
    """Yield seconds per step, including evaluation, and write the peak memory in bytes to `memory_report`."""
    for summary in _iterate_summaries(torchrl_suf.finetune, dataset, pretrain_steps=0, **settings):
        Path(memory_report).write_text(str(_read_memory_bytes("VmHWM")))
        yield (summary["seconds"]["online"] + summary["seconds"]["evaluate"]) / summary["env_steps"]


def read_memory_report(path: str) -> Iterator[float]:
    return repeat(float(Path(path).read_text()))


def time_unwrapped_steps(env: str) -> Iterator[float]:
    environment = gym.make(env).unwrapped
    environment.reset(seed=0)
    actions = cycle([environment.action_space.sample() for _ in range(100)])
    return time_rounds(lambda: environment.step(next(actions)), 2000)


def time_load_dataset(path: str) -> Iterator[float]:
    return time_rounds(lambda: torchrl_suf.load_dataset(path), 1)


def measure_load_dataset_memory(path: str) -> Iterator[float]:
    load, before = torchrl_suf.load_dataset, _read_memory_bytes("VmRSS")
    load(path)
    return repeat(_read_memory_bytes("VmHWM") - before)


def measure_dataset_bytes(path: str) -> Iterator[float]:
    return repeat(torchrl_suf.load_dataset(path).bytes())


def _read_memory_bytes(name: str) -> int:
    """Return a field of /proc/self/status in bytes (Linux only). `getrusage` would report the parent's peak."""
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])


def time_launch(arguments: list[str], cold: bool = False) -> Iterator[float]:
    """Yield the wall time of a CLI command. With `cold`, Inductor's caches start empty."""

    def run_command() -> float:
        with tempfile.TemporaryDirectory() as directory:
            variables = os.environ | ({"TMPDIR": directory, "TORCHINDUCTOR_CACHE_DIR": directory} if cold else {})
            start_time = time.perf_counter()
            subprocess.run([sys.executable, "-m", "torchrl_suf", *arguments], cwd=directory, env=variables, check=True)
            return time.perf_counter() - start_time

    if not cold:
        run_command()
    return iter(run_command, None)
