"""Print the success rates of one task, averaged over `decorate` runs with different seeds."""

import csv
from pathlib import Path

import numpy as np
import tyro

from torchrl_suf.data.formats.collected import read_collected_rows
from torchrl_suf.runs.directory import Run

EARLY_STEPS = 75_000


def read_evaluations(run: Run) -> np.ndarray:
    with run.metrics_file.open() as file:
        return np.array([(row["step"], row["success"]) for row in csv.DictReader(file)], float).T


def compute_moving_success(run: Run, window: int) -> np.ndarray:
    """Return the moving average of success over `window` training episodes, in order of completion."""
    next_steps = read_collected_rows(run.collected)["next"]
    return np.convolve(next_steps["success"][next_steps["done"]].numpy(), np.ones(window) / window, "valid")


def main(runs: tyro.conf.Positional[tuple[Path, ...]], window: int = 200) -> None:
    opened_runs = [Run.open(run) for run in runs]
    steps, success = np.mean([read_evaluations(run) for run in opened_runs], axis=0)
    moving_averages = [compute_moving_success(run, window) for run in opened_runs]
    min_length = min(map(len, moving_averages))
    metrics = {
        "lowest evaluation": success[1:].min(),
        "lowest window": np.mean([means[:min_length] for means in moving_averages], axis=0).min(),
        "early": success[steps <= EARLY_STEPS][-1],
        "final": success[-1],
    }
    print(", ".join(f"{name} {value:.1%}" for name, value in metrics.items()))


if __name__ == "__main__":
    tyro.cli(main)
