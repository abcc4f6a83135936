"""Builds the tables of a report: one row per variant on the page, and one row per run in `runs.csv`."""

import csv
import io
from typing import NamedTuple

import numpy as np

from torchrl_suf.analysis.aggregates import Estimate, compute_bootstrap_estimate
from torchrl_suf.reports.comparison import Task, aggregate_variants, get_final_values, group_by_command

SUMMARY_COLUMNS = (
    *(f"{policy}_{score}" for score in ("return", "success") for policy in ("base", "initial", "final", "best")),
    *("ncd", "anb", "snb", "action_distance", "env_steps"),
)
FORMULA_PREFIXES = tuple("=+-@\t\r\n")


class Table(NamedTuple):
    """A table of the HTML page, with formatted cells."""

    title: str
    header: tuple[str, ...]
    rows: list[list[str]]


def build_tables(tasks: list[Task]) -> list[Table]:
    """Return an aggregate table for each command with several tasks, followed by a table for each task."""
    tables = [_build_aggregate_table(name, group) for name, group in group_by_command(tasks).items() if len(group) > 1]
    return [*tables, *map(_build_task_table, tasks)]


def _build_aggregate_table(command: str, tasks: list[Task]) -> Table:
    aggregates = aggregate_variants(tasks).items()
    rows = [[name, f"{count} of {len(tasks)}", _format_estimate(estimate)] for name, (count, estimate) in aggregates]
    header = ("Variant", "Tasks", "Interquartile mean of the final scores")
    return Table(f"All {len(tasks)} tasks of {command}", header, rows)


def _build_task_table(task: Task) -> Table:
    rows = []
    for name, runs in task.variants.items():
        initial_values = [run.summary.get(f"base_{run.score_column}", run.curve[1, 0]) for run in runs]
        best_values = [run.summary.get(f"best_{run.score_column}", np.nan) for run in runs]
        scores = (task.compute_scores(values) for values in (initial_values, get_final_values(runs), best_values))
        score_cells = (_format_estimate(compute_bootstrap_estimate([values])) for values in scores)
        ncd = _format_estimate(compute_bootstrap_estimate([np.array([run.summary["ncd"] for run in runs])]), decimals=3)
        rows.append([name, str(len(runs)), f"{max(run.summary['env_steps'] for run in runs):,}", *score_cells, ncd])
    header = ("Variant", "Runs", "Steps", "Start", "Final", "Selected", "NCD")
    return Table(f"{task.name}: {task.scale[0]}", header, rows)


def _format_estimate(estimate: Estimate, decimals: int = 1) -> str:
    value, low, high = (f"{x:,.{decimals}f}" if abs(x) >= 1 or decimals > 1 else f"{x:.2g}" for x in estimate)
    return "" if np.isnan(estimate.value) else value if np.isnan(estimate.low) else f"{value} ({low} to {high})"


def encode_runs_csv(tasks: list[Task]) -> bytes:
    """Return the content of `runs.csv`."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)  # an unquoted semicolon is a delimiter in some locales
    writer.writerow(["run", "task", "variant", "method", "seed", "final_score", *SUMMARY_COLUMNS, "seconds_online"])
    for task in tasks:
        for name, runs in task.variants.items():
            for run, score in zip(runs, task.compute_scores(get_final_values(runs)).tolist(), strict=True):
                metrics = [score, *(run.summary.get(key) for key in SUMMARY_COLUMNS), run.summary["seconds"]["online"]]
                cells = [run.name, task.name, name, run.settings.method, run.settings.seed, *metrics]
                writer.writerow(map(_escape_formula, cells))
    return text.getvalue().encode("utf-8-sig", "replace")  # spreadsheets detect the encoding by its byte order mark


def _escape_formula(cell: object) -> object:
    is_formula = isinstance(cell, str) and any(text.startswith(FORMULA_PREFIXES) for text in (cell, cell.lstrip()))
    return f"'{cell}" if is_formula else cell
