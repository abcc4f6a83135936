"""Plots the learning curve of a run and the statistics of a dataset."""

import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

type MetricsRow = dict[str, Any]  # one row of metrics.csv


def draw_learning_curve(rows: list[MetricsRow], title: str, score: str = "return") -> bytes:
    """Return a PNG of the column `score` of `rows`, or of their losses if no row has a return."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    is_online = any(row["phase"] == "online" for row in rows)
    if scored_rows := [row for row in rows if "return" in row]:
        _draw_scores(axes, scored_rows, score, is_online)
    else:
        score = "loss"
        for name in (name for name in (rows[-1] if rows else ()) if name.endswith("_loss")):
            axes.plot(*_get_points(rows, name), marker="o", markersize=3, label=name.removesuffix("_loss"))
    axes.set_title(title, parse_math=False)
    counts_decisions = any(row.get("env_steps", row["step"]) != row["step"] for row in rows)
    axes.set(xlabel="decisions" if counts_decisions else "environment steps" if is_online else "updates", ylabel=score)
    if axes.lines:
        axes.legend()
    return encode_png(figure)


def draw_dataset_figure(
    title: str, returns: np.ndarray, lengths: np.ndarray, terminated: np.ndarray, columns: dict[str, np.ndarray]
) -> bytes:
    """Return a PNG of a dataset's episodes and value ranges.

    Args:
        title: The title of the figure.
        returns: The return of each episode, or NaN if the dataset has no rewards.
        lengths: The length of each episode.
        terminated: Whether each episode terminated; the others were truncated.
        columns: For the observation and the action, the minimum, mean and maximum of each dimension.
    """
    figure = Figure(figsize=(10, 6), layout="constrained")
    (return_axes, length_axes), range_axes = figure.subplots(2, 2)
    figure.suptitle(title, parse_math=False)
    edges = np.histogram_bin_edges(lengths, 30)
    for name, mask in {"terminated": terminated, "truncated": ~terminated}.items():
        return_axes.plot(np.flatnonzero(mask), returns[mask], ".", label=name)
        length_axes.hist(lengths[mask], edges, alpha=0.7, label=name)
    return_axes.set(xlabel="episode", ylabel="return" if np.isfinite(returns).all() else "return (no rewards)")
    length_axes.set(xlabel="episode length", ylabel="episodes")
    length_axes.legend()
    for axes, (name, (low, mean, high)) in zip(range_axes, columns.items(), strict=True):
        axes.vlines(np.arange(len(mean)), low, high, color="grey")
        axes.plot(mean, "k.")
        axes.set(xlabel=f"{name} dimension", ylabel="range and mean")
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    return encode_png(figure)


def _draw_scores(axes: Axes, rows: list[MetricsRow], score: str, is_online: bool) -> None:
    steps, mean = (np.array([row.get(column, 0) for row in rows]) for column in ("step", score))
    if was_evaluated := "return_std" in rows[0]:
        axes.plot(steps, mean, marker="o", markersize=3, label="evaluation")
    if was_evaluated and score == "return":
        std = np.array([row["return_std"] for row in rows])
        axes.fill_between(steps, mean - std, mean + std, alpha=0.2, label="standard deviation")
    if is_online:
        axes.axhline(rows[0].get(f"base_{score}", mean[0]), color="grey", linestyle="--", label="starting policy")
    if collecting_points := _get_points(rows, f"collecting_{score}"):
        axes.plot(*collecting_points, linewidth=1, marker="" if was_evaluated else ".", label="collecting episodes")


def _get_points(rows: list[MetricsRow], column: str) -> list[tuple[float, ...]]:
    return list(zip(*((row["step"], row[column]) for row in rows if column in row), strict=True))


def encode_png(figure: Figure) -> bytes:
    """Return the content of a PNG file that shows `figure`."""
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()
