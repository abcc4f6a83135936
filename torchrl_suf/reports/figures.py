"""Draws the figures of a report. Each figure has one panel per task that has data for it."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypedDict

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure

from torchrl_suf.analysis.aggregates import Estimate, compute_bootstrap_estimate
from torchrl_suf.analysis.plots import encode_png
from torchrl_suf.reports.comparison import Task, aggregate_variants, get_final_values, group_by_command
from torchrl_suf.reports.results import RunResult


class _LineStyle(TypedDict):
    linestyle: str
    color: str


type Panel = tuple[str, Callable[[Axes], None]]  # the title and the drawing function
type Styles = dict[str, _LineStyle]  # by variant

MAX_COLUMNS, MAX_CURVE_POINTS, BIN_COUNT = 3, 200, 30
MAX_LINEAR_BIAS = 10
LINE_STYLES = [_LineStyle(linestyle=line, color=color) for line in ("-", "--", ":", "-.") for color in TABLEAU_COLORS]
INTERVAL_CAPTION = "The mean over seeds, with its 95% bootstrap interval."
# The title and the caption of each figure, by file name.
FIGURES = {
    "curves.png": ("Learning curves", INTERVAL_CAPTION),
    "aggregate.png": (
        "Interquartile mean",
        "Of the final scores, with a 95% stratified bootstrap interval, for the variants that ran on every task.",
    ),
    "success.png": ("Success against the base", f"Of the last policy. {INTERVAL_CAPTION}"),
    "rates.png": ("The two update rates", "The mean final score, and in parentheses the mean NCD."),
    "anb.png": ("Average normalized bias of Q", INTERVAL_CAPTION),
    "snb.png": ("Standard deviation of that bias", INTERVAL_CAPTION),
    "distances.png": ("Distance from the dataset's actions", "Of the last policy."),
}


class ReportFigure(NamedTuple):
    """A rendered figure, whose `content` is a PNG file."""

    file_name: str
    title: str
    caption: str
    content: bytes


def draw_figures(tasks: list[Task]) -> list[ReportFigure]:
    """Render each of `FIGURES` for which `tasks` have data."""
    variant_names = sorted({name for task in tasks for name in task.variants})
    styles = {name: LINE_STYLES[index % len(LINE_STYLES)] for index, name in enumerate(variant_names)}
    panels = {
        "curves.png": list(_create_curve_panels(tasks, styles, None)),
        "aggregate.png": list(_create_aggregate_panels(tasks, styles)),
        "success.png": list(_create_success_panels(tasks, styles)),
        "rates.png": list(_create_heat_map_panels(tasks)),
        "anb.png": list(_create_curve_panels(tasks, styles, "anb")),
        "snb.png": list(_create_curve_panels(tasks, styles, "snb")),
        "distances.png": list(_create_distance_panels(tasks, styles)),
    }
    with rc_context({"text.parse_math": False, "text.usetex": False}):  # names must not be parsed as TeX
        return [ReportFigure(name, *FIGURES[name], _render_panels(panels[name])) for name in FIGURES if panels[name]]


def _render_panels(panels: list[Panel]) -> bytes:
    column_count = min(MAX_COLUMNS, len(panels))
    row_count = math.ceil(len(panels) / column_count)
    figure = Figure(figsize=(max(7, 4.6 * column_count), 3.6 * row_count), layout="constrained")
    for index, (title, draw) in enumerate(panels, 1):
        axes = figure.add_subplot(row_count, column_count, index)
        axes.set_title(textwrap.fill(title, 52, max_lines=3), fontsize=10)
        draw(axes)
    artists = [artist for axes in figure.axes for artist in (*axes.lines, *axes.patches)]
    if handles := {label: artist for artist in artists if (label := artist.get_gid())}:
        labels = [label[:110] for label in handles]
        legend_columns = max(1, int(11 * figure.get_figwidth() / (max(map(len, labels)) + 8)))
        figure.set_figheight(figure.get_figheight() + 0.25 * math.ceil(len(labels) / legend_columns))
        figure.legend(handles.values(), labels, loc="outside lower center", ncols=legend_columns, frameon=False)
    return encode_png(figure)


def _create_curve_panels(tasks: list[Task], styles: Styles, column: str | None) -> Iterator[Panel]:
    """Plot the metric `column` against the steps, or the score if `column` is `None`."""

    def draw_panel(task: Task, curves: dict[str, list[np.ndarray]], axes: Axes) -> None:
        for name, run_curves in curves.items():
            steps = np.unique(np.concatenate([curve[0] for curve in run_curves]))
            steps = steps[np.linspace(0, len(steps) - 1, min(len(steps), MAX_CURVE_POINTS)).astype(int)]
            values = np.array([np.interp(steps, *curve) for curve in run_curves])
            mean, low, high = compute_bootstrap_estimate([values if column else task.compute_scores(values)])
            axes.plot(steps, mean, marker="." if len(steps) < 3 else "", gid=name, **styles[name])
            axes.fill_between(steps, low, high, color=styles[name]["color"], alpha=0.15, linewidth=0)
        axes.set(xlabel="environment steps", ylabel=column.upper() if column else task.scale[0])
        axes.locator_params("x", nbins=5)
        if column and axes.dataLim.ymax > MAX_LINEAR_BIAS:  # one outlier would compress the other curves
            axes.set_yscale("symlog", linthresh=1)
            axes.set_ylim(bottom=0)
            axes.yaxis.set_major_formatter("{x:g}")

    for task in tasks:
        curves = {
            name: [run.curves[column or run.score_column] for run in runs]
            for name, runs in task.variants.items()
            if not column or all(column in run.curves for run in runs)
        }
        if curves:
            yield task.name, partial(draw_panel, task, curves)


def _draw_intervals(estimates: dict[str, Estimate], styles: Styles, unit: str, base: float | None, axes: Axes) -> None:
    for index, (name, (value, low, high)) in enumerate(estimates.items()):
        color = styles[name]["color"]
        axes.plot([low, high], [index, index], color=color, linewidth=8, alpha=0.4, solid_capstyle="butt")
        axes.plot(value, index, "o", color=color)
    if base is not None:
        axes.axvline(base, color="grey", linestyle="--", gid="base policy")
        axes.set_xlim(-2, 102)
    axes.set_yticks(range(len(estimates)), [name[:50] for name in estimates], fontsize=min(10, 160 / len(estimates)))
    axes.set(xlabel=unit, ylim=(len(estimates) - 0.5, -0.5))


def _create_aggregate_panels(tasks: list[Task], styles: Styles) -> Iterator[Panel]:
    """Show only the variants that ran on every task, because means over different tasks are not comparable."""
    for command, group in group_by_command(tasks).items():
        aggregates = aggregate_variants(group)
        if estimates := {name: estimate for name, (count, estimate) in aggregates.items() if count == len(group)}:
            title = f"{command}, on {len(group)} task{'s' * (len(group) > 1)}"
            yield title, partial(_draw_intervals, estimates, styles, "final score", None)


def _create_success_panels(tasks: list[Task], styles: Styles) -> Iterator[Panel]:
    for task in tasks:
        if base_rates := [run.summary["base_success"] for run in task.runs if "base_success" in run.summary]:
            estimates = {
                name: compute_bootstrap_estimate([np.array([100 * x.summary.get("final_success", 0) for x in runs])])
                for name, runs in task.variants.items()
            }
            yield task.name, partial(_draw_intervals, estimates, styles, "success (%)", 100 * np.mean(base_rates))


def _create_heat_map_panels(tasks: list[Task]) -> Iterator[Panel]:
    def draw_panel(task: Task, cells: dict[tuple[float, float], list[RunResult]], axes: Axes) -> None:
        critic_rates, actor_rates = (sorted(set(rates)) for rates in zip(*cells, strict=True))
        scores = np.full((len(actor_rates), len(critic_rates)), np.nan)
        for (critic_rate, actor_rate), runs in cells.items():
            x, y = critic_rates.index(critic_rate), actor_rates.index(actor_rate)
            scores[y, x] = task.compute_scores(get_final_values(runs)).mean()
            ncd = np.mean([run.summary["ncd"] for run in runs])
            axes.text(x, y, f"{scores[y, x]:.4g}\n({ncd:.2f})", ha="center", va="center", fontsize=8)
        axes.imshow(scores, cmap="YlGn", origin="lower", aspect="auto", alpha=0.7)
        axes.set_xticks(range(len(critic_rates)), [f"{rate:.3g}" for rate in critic_rates])
        axes.set_yticks(range(len(actor_rates)), [f"{rate:.3g}" for rate in actor_rates])
        axes.set(xlabel="critic updates per step", ylabel="actor updates per step")

    for task in group_by_command(tasks).get("finetune", []):
        grids: dict[str, dict[tuple[float, float], list[RunResult]]] = defaultdict(dict)
        for name, runs in task.variants.items():
            grid_name = " ".join(part for part in name.split() if not part.startswith(("critic_utd=", "actor_utd=")))
            settings = vars(runs[0].settings)
            grids[grid_name][settings["critic_utd"], settings["actor_utd"]] = runs
        for grid_name, cells in grids.items():
            if len(cells) > 1:
                yield f"{task.name}: {grid_name}", partial(draw_panel, task, cells)


def _create_distance_panels(tasks: list[Task], styles: Styles) -> Iterator[Panel]:
    def draw_panel(distances: dict[str, list[float]], axes: Axes) -> None:
        edges = np.histogram_bin_edges(np.concatenate(list(distances.values())), BIN_COUNT)
        for name, values in distances.items():
            percentages = 100 * np.histogram(values, edges)[0] / len(values)
            axes.stairs(percentages, edges, gid=name, linewidth=1.5, **styles[name])
        axes.set(xlabel="squared distance", ylabel="transitions (%)")

    for task in tasks:
        if distances := {
            name: values
            for name, runs in task.variants.items()
            if (values := [value for run in runs for value in run.summary.get("action_distances", [])])
        }:
            yield task.name, partial(draw_panel, distances)
