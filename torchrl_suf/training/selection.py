"""Statistical tests that decide whether a learned policy replaces the initial policy of a run.

A score is an episode's return or success. All tests of a run divide one significance level among them, so repeated
testing does not inflate the false-positive rate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from torchrl_suf.analysis.significance import MIN_P_VALUE, compute_paired_p_value, compute_unpaired_p_value
from torchrl_suf.training.checkpoint_state import CheckpointState

SIGNIFICANCE_LEVEL = 0.1  # over all tests of a run
MAX_WINDOW_COUNT = 10
ASSISTED_SCORE = -math.inf  # the score of an episode with an operator intervention, which ranks below all others
# (episode count, fraction of the total steps): on a physical system, the initial policy collects until it meets a pair.
BASELINE_REQUIREMENTS = ((20, 0), (10, 1 / 10), (5, 1 / 4), (1, 1 / 2))


def impute_assisted_scores(*samples: Sequence[float]) -> list[list[float]]:
    """Replace each `ASSISTED_SCORE` score with the minimum of the other scores in all `samples`, minus their range."""
    finite_scores = [score for sample in samples for score in sample if score != ASSISTED_SCORE] or [0.0]
    floor = min(finite_scores) - (max(finite_scores) - min(finite_scores) or 1)
    return [[max(score, floor) for score in sample] for sample in samples]


@dataclass
class PairedSelectionTest(CheckpointState):
    """Compares candidate policies with the initial policy in trials: paired episodes with new seeds.

    Attributes:
        baseline_scores: The evaluation scores of the initial policy.
        selected_score: The mean score of the selected policy.
        trial_count: The number of trials so far.
        failure_count: The number of trials without a significant result.
    """

    baseline_scores: list[float] = field(default_factory=list, metadata={"key": "start"})
    selected_score: float = field(default=0.0, metadata={"key": "kept"})
    trial_count: int = field(default=0, metadata={"key": "held"})
    failure_count: int = field(default=0, metadata={"key": "failed"})

    @property
    def significance_level(self) -> float:
        """The level of the next trial: 1/2, 1/6, 1/12... of `SIGNIFICANCE_LEVEL` after 0, 1, 2... failures."""
        return SIGNIFICANCE_LEVEL / (self.failure_count + 1) / (self.failure_count + 2)

    @property
    def min_episode_count(self) -> int | None:
        """The fewest episodes with which the next trial can be significant, or `None` if no count suffices."""
        return math.ceil(-math.log2(self.significance_level)) if self.significance_level >= MIN_P_VALUE else None

    def set_baseline(self, evaluation: Sequence[float]) -> None:
        """Record the evaluation scores of the initial policy."""
        self.baseline_scores, self.selected_score = list(evaluation), fmean(evaluation)

    def is_candidate(self, evaluation: Sequence[float]) -> bool:
        """Return whether the `evaluation` scores justify a trial, whose failure lowers the level of later trials."""
        evaluation, baseline = impute_assisted_scores(evaluation, self.baseline_scores)
        if fmean(evaluation) <= max(self.selected_score, fmean(baseline)):
            return False
        # An evaluation of very few episodes cannot be significant.
        is_always_better = all(score > initial for score, initial in zip(evaluation, baseline, strict=True))
        return is_always_better or compute_paired_p_value(evaluation, baseline) <= SIGNIFICANCE_LEVEL

    def should_promote(
        self, evaluation: Sequence[float], candidate: Sequence[float], baseline: Sequence[float]
    ) -> bool:
        """Record a trial, and return whether the candidate becomes the selected policy.

        Args:
            evaluation: The candidate's scores in the evaluation that preceded the trial.
            candidate: The candidate's scores in the trial.
            baseline: The initial policy's scores in the trial, with the same seeds.
        """
        evaluation, candidate, baseline = impute_assisted_scores(evaluation, candidate, baseline)
        self.trial_count += 1
        if compute_paired_p_value(candidate, baseline) > self.significance_level:
            self.failure_count += 1
            return False
        if is_better := (score := fmean([*evaluation, *candidate])) > self.selected_score:
            self.selected_score = score
        return is_better


@dataclass
class UnpairedSelectionTest(CheckpointState):
    """Compares windows of training episodes with the initial policy's, in a run without evaluations.

    The significance level of a window is proportional to its fraction of the steps after `baseline_steps`.

    Attributes:
        baseline_scores: The scores of the initial policy's episodes.
        window_scores: The scores in the current window.
        window_start_step: The step at which the current window began.
        selected_score: The mean score of the selected window, or `None` while the initial policy is selected.
        baseline_steps: The number of steps that the initial policy collected.
        tested_episode_count: The number of episodes in the completed windows.
    """

    baseline_scores: list[float] = field(default_factory=list, metadata={"key": "start"})
    window_scores: list[float] = field(default_factory=list, metadata={"key": "latest"})
    window_start_step: int = field(default=0, metadata={"key": "since"})
    selected_score: float | None = field(default=None, metadata={"key": "kept"})
    baseline_steps: int = field(default=0, metadata={"key": "start_steps"})
    tested_episode_count: int = field(default=0, metadata={"key": "tested_episodes"})

    def has_baseline(self, total_steps: int) -> bool:
        """Return whether the initial policy has met one of `BASELINE_REQUIREMENTS`."""
        return any(
            len(self.baseline_scores) >= episode_count and self.baseline_steps >= fraction * total_steps
            for episode_count, fraction in BASELINE_REQUIREMENTS
        )

    def should_promote(self, scores: Sequence[float], is_baseline: bool, step: int, total_steps: int) -> bool:
        """Record episodes, and return whether the policy that collected them becomes the selected policy.

        Args:
            scores: The scores of the episodes that ended at `step`.
            is_baseline: Whether the initial policy collected them.
            step: The current step.
            total_steps: The step budget of the run.
        """
        (self.baseline_scores if is_baseline else self.window_scores).extend(scores)
        if is_baseline:
            self.window_start_step = self.baseline_steps = step
        is_long_enough = step >= self.window_start_step + total_steps / MAX_WINDOW_COUNT
        is_complete = scores and len(self.window_scores) >= len(self.baseline_scores) and is_long_enough
        if not (self.baseline_scores and self.window_scores and (is_complete or step >= total_steps)):
            return False
        window, baseline = impute_assisted_scores(self.window_scores, self.baseline_scores)
        remaining_steps = max(1, max(step, total_steps) - self.baseline_steps)
        significance_level = SIGNIFICANCE_LEVEL * (step - self.window_start_step) / remaining_steps
        self.window_scores, self.window_start_step = [], step
        self.tested_episode_count += len(window)
        threshold = fmean(baseline) if self.selected_score is None else self.selected_score
        if fmean(window) <= threshold or fmean(window[-max(1, len(scores)) :]) < fmean(baseline):
            return False
        if is_better := compute_unpaired_p_value(window, baseline) <= significance_level:
            self.selected_score = fmean(window)
        return is_better
