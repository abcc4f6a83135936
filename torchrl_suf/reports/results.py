"""Finds the runs under a set of directories, and reads their metrics."""

import csv
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchrl_suf.config.settings import DecorateSettings, FinetuneSettings
from torchrl_suf.errors import InputError
from torchrl_suf.reports.identities import Labeler
from torchrl_suf.runs.directory import PRETRAININGS, Run

MAX_RUNS = 10_000
CURVE_COLUMNS = ("return", "success", "anb", "snb")


class _ExcludedRunError(ValueError):
    """A run cannot be compared. The report shows the message."""


@dataclass(frozen=True)
class RunResult:
    """The settings and metrics of a finished run.

    Attributes:
        name: The path of the run, relative to the common parent of all runs.
        command: `finetune` or `decorate`.
        settings: The result of `Labeler.label_settings`, which holds no values of `env_kwargs`.
        summary: The content of `summary.json`.
        curves: For each column that was measured online, an array with a row of steps and a row of values.
    """

    name: str
    command: str
    settings: FinetuneSettings | DecorateSettings
    summary: dict[str, Any]
    curves: dict[str, np.ndarray]

    @property
    def score_column(self) -> str:
        """The metric that the run is scored by: `success` or `return`."""
        uses_success = isinstance(self.settings, DecorateSettings) and self.settings.reward == "success"
        return "success" if uses_success else "return"

    @property
    def success_definition(self) -> str:
        """A description of the score. Runs that differ in it belong to different tasks."""
        if self.score_column == "return":
            return "return"
        return (self.settings.success_key or "success") + " at the last step" * (self.settings.success_at == "last")

    @property
    def curve(self) -> np.ndarray:
        """The steps and values of `score_column`."""
        return self.curves[self.score_column]


def read_results(directories: Sequence[Path]) -> tuple[list[RunResult], dict[str, str]]:
    """Return the comparable runs under `directories`, and the reason for excluding each other run, by name.

    Raises:
        InputError: There is no comparable run, or there are more than `MAX_RUNS` runs.
    """
    paths = dict.fromkeys(path.resolve() for directory in directories for path in _find_run_directories(directory))
    if len(paths) > MAX_RUNS:
        raise InputError(f"found {len(paths):,} runs, but the limit is {MAX_RUNS:,}")
    results, exclusions, labeler = [], {}, Labeler()
    common_parent = os.path.commonpath([path.parent for path in paths] or [Path()])
    for path in paths:
        name = labeler.redact_path(os.fsencode(path.relative_to(common_parent).as_posix()).decode(errors="replace"))
        try:
            results.append(_read_result(name, Run(path), labeler))
        except _ExcludedRunError as error:
            exclusions[name] = str(error)
        except (ValueError, LookupError, TypeError, OSError, csv.Error) as error:
            # The message is omitted, because it can quote a path or the content of a file.
            exclusions[name] = f"its files are damaged ({type(error).__name__})"
    if not results:
        reasons = "".join(f"; {name}: {reason}" for name, reason in list(exclusions.items())[:3])
        raise InputError(f"no finished run of finetune or decorate in {', '.join(map(str, directories))}{reasons}")
    return results, exclusions


def _find_run_directories(directory: Path) -> Iterator[Path]:
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    for path, subdirectories, file_names in os.walk(directory):
        is_run = Run(directory).config.name in file_names
        subdirectories[:] = [] if is_run else sorted(name for name in subdirectories if name != PRETRAININGS)
        if is_run:
            yield Path(path)


def _read_result(name: str, run: Run, labeler: Labeler) -> RunResult:
    try:
        config = run.read_config()
    except InputError as error:
        raise _ExcludedRunError("its config.json is damaged, or is from a later release") from error
    if not run.summary_file.exists():
        raise _ExcludedRunError("it has not finished")
    summary = run.summary
    if not summary["env_steps"]:
        raise _ExcludedRunError("it has no online steps")
    with run.metrics_file.open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["phase"] == "online"]
    if int(rows[-1]["env_steps"]) != summary["env_steps"]:
        raise _ExcludedRunError("it was extended, and has not finished")
    points = {column: [(row["env_steps"], row[column]) for row in rows if row.get(column)] for column in CURVE_COLUMNS}
    curves = {column: np.array(pairs, float).T for column, pairs in points.items() if pairs}
    result = RunResult(name, config.command, labeler.label_settings(run, config), summary, curves)
    if result.score_column not in curves:
        raise _ExcludedRunError("it has no finished episode")
    return result
