"""The measurements of a run so far."""

import time
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from torchrl_suf.analysis.collapse import compute_normalized_cumulative_drop
from torchrl_suf.core.storage import StateDict
from torchrl_suf.training.checkpoint_state import CheckpointState

SCORES = ("return", "success")
ACTIVITIES = ("pretrain", "compile", "online", "evaluate")
LAST_ROW_COLUMNS = ("anb", "snb", "action_distance", "decisions", "collecting_success", "collecting_assisted")


@dataclass
class MetricsHistory(CheckpointState):
    """The `record` entry of a checkpoint.

    Attributes:
        rows: One per evaluation.
        episodes_without_success_key: `None` once the key has appeared.
        best_offline_index: An index into `rows`.
        best_scores: The scores of the selected policy on fresh episodes, with its `step`.
        reference_scores: The scores of the base and of the random policy.
        distributions: Those of the latest evaluation.
        action_latencies: A histogram over seconds.
    """

    rows: list[StateDict] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(ACTIVITIES, 0.0))
    evaluation_steps: int = 0
    episodes_without_success_key: int | None = 0
    best_offline_index: int | None = field(default=None, metadata={"key": "best_offline_row"})
    best_scores: dict[str, float] = field(default_factory=dict, metadata={"key": "best"})
    reference_scores: dict[str, dict[str, float]] = field(default_factory=dict, metadata={"key": "references"})
    distributions: dict[str, list[float]] = field(default_factory=dict)
    update_modes: dict[str, str] = field(default_factory=dict)
    action_latencies: dict[float, int] = field(default_factory=dict, metadata={"key": "seconds_to_act"})
    _last_time: float = field(default_factory=time.perf_counter)

    def record_duration(self, activity: str, compile_seconds: float = 0.0) -> None:
        """Adds the time since the previous call to `activity`, except for `compile_seconds`."""
        now = time.perf_counter()
        self.seconds[activity] += now - self._last_time - compile_seconds
        self.seconds["compile"] += compile_seconds
        self._last_time = now

    def add_action_latencies(self, counts: Counter[float]) -> None:
        self.action_latencies = dict(counts + Counter(self.action_latencies))

    def fill_missing_success(self) -> None:
        """An environment may set its success key only on success, so episodes without the key have failed."""
        if self.episodes_without_success_key is None:
            for row in (*self.rows, self.best_scores, *self.reference_scores.values()):
                for prefix in ("", "collecting_", "base_"):
                    if f"{prefix}return" in row:
                        row.setdefault(f"{prefix}success", 0.0)

    def get_latest_step(self, phase: str) -> int | None:
        return self.rows[-1]["step"] if self.rows and self.rows[-1]["phase"] == phase else None

    def get_rows(self, phase: str) -> list[StateDict]:
        return [row for row in self.rows if row["phase"] == phase]

    def build_summary(self, phase: str) -> StateDict:
        rows = self.get_rows(phase) or [{"step": 0}]
        last_row, scored_rows = rows[-1], [row for row in rows if "return" in row] or rows
        initial = {"initial": scored_rows[0]} if phase == "online" else {}
        scores = {"final": scored_rows[-1], "best": self.best_scores} | initial | self.reference_scores
        summary = {f"{name}_{key}": row[key] for name, row in scores.items() for key in SCORES if key in row}
        summary |= {"best_step": self.best_scores["step"]} if self.best_scores else {}
        if self.action_latencies:
            latencies, counts = zip(*self.action_latencies.items(), strict=True)
            summary["seconds_to_act_p99"] = float(np.quantile(latencies, 0.99, weights=counts, method="inverted_cdf"))
        summary["env_steps"] = last_row.get("env_steps", 0)
        summary |= {key: last_row[key] for key in last_row if key in LAST_ROW_COLUMNS or key.endswith("_updates")}
        totals = {"evaluation_steps": self.evaluation_steps, "seconds": self.seconds, "update_modes": self.update_modes}
        return summary | totals | self.distributions

    def compute_ncd(self, score: str) -> float:
        """The normalized cumulative drop of the online evaluations, in `return` or in `success`."""
        rows = [row for row in self.get_rows("online") if "return" in row]
        steps, scores = ([row.get(column, 0) for row in rows] for column in ("step", score))
        random_score = self.reference_scores.get("random", {}).get(score, 0.0)
        return compute_normalized_cumulative_drop(steps, scores, random_score) if rows else 0.0
