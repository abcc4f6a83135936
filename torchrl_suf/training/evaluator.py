"""Evaluates the policy in training, and writes the metrics and the summary."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from copy import deepcopy
from functools import partial

import numpy as np
import torch

from torchrl_suf.analysis.plots import draw_learning_curve
from torchrl_suf.core.seeds import Stream, derive_seed, use_seed
from torchrl_suf.core.storage import StateDict, load_state, write_atomically
from torchrl_suf.errors import EnvironmentFailure, InputError
from torchrl_suf.runs.directory import Config, Run
from torchrl_suf.runs.loggers import open_logger
from torchrl_suf.simulation.batched_env import BatchedEnv
from torchrl_suf.simulation.env_factory import EnvConfig
from torchrl_suf.simulation.episodes import Agent, Episode, EpisodeResult, EpisodeRunner, summarize_episodes
from torchrl_suf.simulation.infos import MAX_EPISODES_WITHOUT_SUCCESS_KEY
from torchrl_suf.training.best_policy import BestPolicy, use_weights
from torchrl_suf.training.metrics_history import SCORES, MetricsHistory
from torchrl_suf.training.phase import OnlinePhase, Phase

logger = logging.getLogger(__name__)

MIN_FRESH_EPISODES = 20  # so that a rare failure is likely to occur among them


class Evaluator:
    """Adds a row to `history` at each evaluation, and keeps the best networks. It spans all phases of a run."""

    def __init__(self, run: Run, config: Config, env: EnvConfig | None, title: str) -> None:
        self.run, self.history = run, MetricsHistory()
        self.settings = settings = config.settings
        self.best_pretraining: StateDict | None = None
        self._env = env
        self._title = title if env is None else f"{env.id}: {title}"
        self._final_phase = "online" if env is not None and config.command != "imitate" else "pretrain"
        self._ends_on_success = env is not None and env.ends_on_success
        self._fresh_episode_count = max(settings.eval_episodes, 0 if settings.physical else MIN_FRESH_EPISODES)
        self.best = BestPolicy(self._ends_on_success, self._fresh_episode_count, settings.physical)
        self._needs_success_key = env is not None and (env.ends_on_success or env.success.key is not None)
        self._info_keys: set[str] = set()
        self._resources = ExitStack()
        self._runner: EpisodeRunner | None = None
        if env and settings.eval_episodes:
            self._runner = self._resources.enter_context(closing(EpisodeRunner(env, self._fresh_episode_count)))
        # Every evaluation starts from the same states, so that differences between evaluations are due to the policy.
        self._seeds = [derive_seed(settings.seed, Stream.EVALUATION, index) for index in range(settings.eval_episodes)]
        self._logger = self._resources.enter_context(open_logger(settings.logger, run))

    @property
    def runs_episodes(self) -> bool:
        """If not, the collecting episodes give the scores."""
        return self._runner is not None

    def state_dict(self, phase: Phase) -> StateDict:
        return {
            "policies": {"best": self.best.weights, "last": phase.policy.state_dict(), "phase": phase.name},
            "selection": self.best.state_dict(),
            "record": self.history.state_dict(),
            "best_pretraining": self.best_pretraining,
        }

    def load_checkpoint(self) -> StateDict | None:
        """Loads this object's part of the run's checkpoint, if there is one, and returns the phase's part."""
        if not self.run.checkpoint.exists():
            return None
        state = load_state(self.run.checkpoint)
        self.history.load_state_dict(state["record"])
        self.best.load_state_dict(state["selection"], state["policies"]["best"])
        self.best_pretraining = state["best_pretraining"]
        return state["phase"]

    def close(self) -> None:
        self._resources.close()

    def evaluate(self, phase: Phase) -> None:
        history, online = self.history, phase if isinstance(phase, OnlinePhase) else None
        for name, agent in sorted(online.references.items() if online else ()):
            if name not in history.reference_scores:
                with use_seed(derive_seed(self.settings.seed, Stream.DIAGNOSTICS, 0)):
                    history.reference_scores[name] = summarize_episodes(self._run_episodes(phase, agent, self._seeds))
        with use_seed(derive_seed(self.settings.seed, Stream.DIAGNOSTICS, phase.step)), torch.no_grad():
            # Drops are relative to the starting policy, which an untrained addition may already make worse.
            with self.best.use_initial_weights(online) if online and phase.step == 0 else nullcontext():
                episodes = self._run_episodes(phase, phase.agent, self._seeds)
            scores, metrics = summarize_episodes(episodes), phase.compute_metrics()
        if reserved_names := metrics.keys() & {"phase", "step", *SCORES, *scores}:
            raise InputError(f"compute_metrics must not return the built-in column {min(reserved_names)!r}")
        row: StateDict = {"phase": phase.name, "step": phase.step, **scores, **metrics}
        history.distributions = {name: row.pop(name) for name in list(row) if isinstance(row[name], list)}
        row |= {name: value.item() for name, value in row.items() if isinstance(value, torch.Tensor | np.generic)}
        if episodes and online:
            self.best_pretraining = None
            self.best.update_from_evaluation(online, episodes, partial(self._run_fresh_episodes, phase, Stream.TRIALS))
        elif episodes:
            self._keep_if_best_offline(phase, row)
        base_scores = history.reference_scores.get("base", {})
        row |= {f"base_{name}": value for name, value in base_scores.items() if name in SCORES}
        row |= (online.source.pop_metrics() if online else {}) | phase.hook.get_metrics()
        if not episodes:
            row |= {name: row[f"collecting_{name}"] for name in SCORES if f"collecting_{name}" in row}
        history.rows.append(row)
        history.fill_missing_success()
        self.run.write_metrics(history.rows)
        if self._logger is not None:
            for name in sorted(row.keys() - {"phase", "step"}):
                self._logger.log_scalar(f"{phase.name}/{name}", row[name], step=phase.step)
        history.record_duration("evaluate")

    def evaluate_best(self, phase: Phase) -> bool:
        """Evaluates the best policy on episodes that had no part in its selection. Returns whether it was new."""
        if self.best.weights is None or self.history.best_scores.get("step") == self.best.step:
            return False
        with use_weights(phase.policy, self.best.weights):
            episodes = self._run_fresh_episodes(phase, Stream.REPORT, 0, self._fresh_episode_count)
        self.history.best_scores = {"step": self.best.step} | summarize_episodes(episodes)
        self.history.fill_missing_success()
        self.history.record_duration("evaluate")
        return True

    def write_summary(self) -> None:
        self.require_success_key(is_final=True)
        history, phase, score = self.history, self._final_phase, "success" if self._ends_on_success else "return"
        self.run.write_metrics(history.rows)
        write_atomically(self.run.path / "curve.png", draw_learning_curve(history.get_rows(phase), self._title, score))
        online = {"ncd": history.compute_ncd(score), **self.best.describe_selection()} if phase == "online" else {}
        self.run.write_json(self.run.summary_file.name, online | history.build_summary(phase))

    def record_success_keys(self, results: Sequence[EpisodeResult], batched_env: BatchedEnv) -> None:
        """Counts the episodes until the success key first appears."""
        self._info_keys |= batched_env.info_keys
        if (count := self.history.episodes_without_success_key) is not None:
            is_found = any(not math.isnan(result.success) for result in results)
            if self._needs_success_key and self.settings.physical and not (is_found or count):
                keys = ", ".join(sorted(self._info_keys))
                logger.warning("no success key in the first episode, whose info has: %s", keys)
            self.history.episodes_without_success_key = None if is_found else count + len(results)

    def require_success_key(self, is_final: bool = False) -> None:
        """Raises if the settings need a success key that the environment has not reported."""
        env, count = self._env, self.history.episodes_without_success_key
        if env and self._needs_success_key and count and (is_final or count >= MAX_EPISODES_WITHOUT_SUCCESS_KEY):
            raise EnvironmentFailure(env.success.describe_missing_key(count, sorted(self._info_keys)))

    def _keep_if_best_offline(self, phase: Phase, row: StateDict) -> None:
        def get_score(row: StateDict) -> tuple[float, float]:
            """A base is selected for its success rate, and a pre-training for the return that it optimizes."""
            return row.get("success", 0) if phase.keep_best == "policy" else 0, row["return"]

        history = self.history
        if history.best_offline_index is None or get_score(row) > get_score(history.rows[history.best_offline_index]):
            history.best_offline_index = len(history.rows)
            if phase.keep_best == "policy":
                self.best.select_current_policy(phase)
            elif phase.keep_best == "module":
                self.best_pretraining = deepcopy(phase.module.state_dict())

    def _run_fresh_episodes(self, phase: Phase, stream: Stream, trial_index: int, episode_count: int) -> list[Episode]:
        seeds = [derive_seed(self.settings.seed, stream, trial_index, index) for index in range(episode_count)]
        with use_seed(derive_seed(self.settings.seed, stream, trial_index)), torch.no_grad():
            return self._run_episodes(phase, phase.agent, seeds)

    def _run_episodes(self, phase: Phase, agent: Agent, seeds: list[int]) -> list[Episode]:
        if self._env is None or self._runner is None:
            return []
        if self._env.is_shared_instance and isinstance(phase, OnlinePhase):
            phase.source.collector.needs_replay = True  # these episodes overwrite the state of the collecting one
        batched_env = self._runner.batched_env
        previous_step_count = batched_env.step_count
        try:
            episodes = list(self._runner.run_episodes(agent, seeds))
        finally:
            self.history.evaluation_steps += batched_env.step_count - previous_step_count
        self.record_success_keys([episode.result for episode in episodes], batched_env)
        return episodes
