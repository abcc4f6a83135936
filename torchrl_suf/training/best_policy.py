"""Tracks the weights that `load_policy(run, "best")` returns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy

from tensordict import TensorDictBase
from torch import nn

from torchrl_suf.collectors.step_collector import ActionFunction
from torchrl_suf.core.storage import StateDict
from torchrl_suf.methods.action_adapter import Weights
from torchrl_suf.simulation.episodes import Episode, EpisodeResult
from torchrl_suf.training import selection
from torchrl_suf.training.phase import OnlinePhase, Phase

type RunTrial = Callable[[int, int], list[Episode]]  # (trial index, which determines the seeds; episode count)


class BestPolicy:
    """The selected policy of a run. Online, it is the initial policy until another is significantly better.

    Args:
        scores_by_success: Score an episode by its success instead of its return.
        trial_episode_count: The minimum number of episodes per policy in a paired trial.
        is_physical: Whether the environment is a physical system.

    Attributes:
        weights: The state dict of the selected policy.
        step: The step at which it was selected; 0 for the initial policy.
    """

    def __init__(self, scores_by_success: bool, trial_episode_count: int, is_physical: bool) -> None:
        self.weights: Weights | None = None
        self.step = 0
        self._initial_weights: Weights | None = None
        self._paired_test, self._unpaired_test = selection.PairedSelectionTest(), selection.UnpairedSelectionTest()
        self._scores_by_success, self._trial_episode_count = scores_by_success, trial_episode_count
        self._is_physical = is_physical

    def select_current_policy(self, phase: Phase) -> None:
        """Select the current policy of `phase`."""
        self.weights, self.step = deepcopy(phase.policy.state_dict()), phase.step

    def record_initial_policy(self, phase: OnlinePhase) -> None:
        """Record and select the initial policy, unless a checkpoint has restored it."""
        if self._initial_weights is None:
            weights = deepcopy(phase.policy.state_dict())
            self.weights = self._initial_weights = phase.algorithm.get_starting_weights(weights)

    def use_initial_weights(self, phase: OnlinePhase) -> AbstractContextManager[None]:
        """Return a context in which the policy of `phase` has its initial weights."""
        return use_weights(phase.policy, self._initial_weights or {})

    def is_initial_policy_collecting(self, phase: OnlinePhase) -> bool:
        """Return whether the initial policy collects the next batch, in a run without evaluations."""
        return phase.hook.env_steps <= phase.algorithm.start_policy_frames or self.needs_baseline_episodes(phase)

    def needs_baseline_episodes(self, phase: OnlinePhase) -> bool:
        """Return whether a physical system needs more episodes of the initial policy than the warm-up collected."""
        test = self._unpaired_test
        has_compared = bool(test.baseline_scores and (test.window_scores or test.tested_episode_count))
        has_baseline = has_compared or test.has_baseline(phase.total_steps)
        return self._is_physical and phase.hook.env_steps > phase.algorithm.start_policy_frames and not has_baseline

    def copy_initial_policy(self, phase: OnlinePhase) -> ActionFunction:
        """Return an independent copy of the initial policy, so that updates can continue while it collects."""
        policy = deepcopy(phase.policy)
        policy.load_state_dict(self._initial_weights or {})
        policy.explore = phase.algorithm.adapter.start_policy_explores
        policy.prepare((1, phase.algorithm.adapter.input_size))
        return policy.act

    def update_from_evaluation(self, phase: OnlinePhase, episodes: Sequence[Episode], run_trial: RunTrial) -> None:
        """Select the current policy if its evaluation `episodes` justify a paired trial, and it passes that."""
        test, scores = self._paired_test, self._compute_scores(episodes)
        if not test.baseline_scores:
            test.set_baseline(scores)
        elif test.min_episode_count is not None and test.is_candidate(scores):
            episode_count = max(self._trial_episode_count, test.min_episode_count)
            candidate_scores = self._compute_scores(run_trial(test.trial_count, episode_count))
            with self.use_initial_weights(phase):
                baseline_scores = self._compute_scores(run_trial(test.trial_count, episode_count))
            if test.should_promote(scores, candidate_scores, baseline_scores):
                self.select_current_policy(phase)

    def update_from_batch(self, phase: OnlinePhase, batch: TensorDictBase) -> None:
        """Add the episodes that ended in `batch` to the unpaired test.

        Call this before the updates for `batch`, so that the current policy is the one that collected it.
        """
        step = phase.source.count_steps(phase.hook.env_steps + len(batch))
        scores = [self._compute_score(result) for result in phase.source.finished_episodes]
        is_baseline = self.is_initial_policy_collecting(phase)
        if self._unpaired_test.should_promote(scores, is_baseline, step, phase.total_steps):
            self.select_current_policy(phase)
            self.step = step

    def describe_selection(self) -> dict[str, str]:
        """Return `selected_policy` and `selection_reason` for the summary of an online phase."""
        paired, unpaired = self._paired_test, self._unpaired_test
        baseline_count = len(unpaired.baseline_scores)
        later_count = unpaired.tested_episode_count + len(unpaired.window_scores)
        confidence = f"at {1 - selection.SIGNIFICANCE_LEVEL:.0%} confidence"
        if self.step and paired.baseline_scores:
            reason = f"the policy of step {self.step} beat the start on fresh episodes, {confidence}"
        elif self.step:
            reason = f"the episodes up to step {self.step} beat the start's {baseline_count}, {confidence}"
        elif paired.trial_count:
            reason = f"no later policy beat the start in {paired.trial_count} trials on fresh episodes, {confidence}"
        elif paired.baseline_scores:
            reason = "no evaluation was clearly above the start's"
        elif baseline_count and later_count:
            reason = f"{later_count} later episodes did not beat the start's {baseline_count}, {confidence}"
        elif baseline_count:
            reason = f"the run ended within the warm-up, after the start's {baseline_count} episodes: give more steps"
        else:
            reason = "the start finished no episode to compare with: give --eval-episodes, or more steps"
        return {"selected_policy": "learned" if self.step else "start", "selection_reason": reason}

    def state_dict(self) -> dict[str, object]:
        """Return the `selection` entry of a checkpoint. It excludes `weights`, which is stored with the policies."""
        tests = {"trials": self._paired_test.state_dict(), "windows": self._unpaired_test.state_dict()}
        return {**tests, "start": self._initial_weights, "step": self.step}

    def load_state_dict(self, state: StateDict, weights: Weights | None) -> None:
        """Restore the result of `state_dict`, and the `weights` of the selected policy."""
        self._paired_test.load_state_dict(state["trials"])
        self._unpaired_test.load_state_dict(state["windows"])
        self.weights, self._initial_weights, self.step = weights, state["start"], state["step"]

    def _compute_scores(self, episodes: Sequence[Episode]) -> list[float]:
        return [self._compute_score(episode.result) for episode in episodes]

    def _compute_score(self, result: EpisodeResult) -> float:
        if self._scores_by_success:
            return float(result.is_unassisted_success)
        return selection.ASSISTED_SCORE if result.is_assisted else result.episode_return


@contextmanager
def use_weights(policy: nn.Module, weights: Weights) -> Iterator[None]:
    """Load `weights` into `policy` temporarily. The copy is in place, because compiled updates alias its tensors."""
    original_weights = deepcopy(policy.state_dict())
    policy.load_state_dict(weights)
    try:
        yield
    finally:
        policy.load_state_dict(original_weights)
