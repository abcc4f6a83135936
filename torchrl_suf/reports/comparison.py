"""Groups runs into tasks, whose scores have one scale, and variants, whose runs differ only in their seeds."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from operator import itemgetter
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from torchrl_suf.analysis.aggregates import Estimate, compute_bootstrap_estimate, compute_interquartile_mean
from torchrl_suf.analysis.scores import get_reference_returns, normalize_score
from torchrl_suf.config.settings import FinetuneSettings
from torchrl_suf.errors import InputError
from torchrl_suf.reports.results import RunResult

MAX_TASKS, MAX_VARIANTS = 120, 200
MAX_LISTED_SETTINGS = 2  # beyond this count, the name of a variant omits the most common values
# Settings that the name of a variant never lists.
IGNORED_SETTINGS = {
    *("out", "seed", "method", "pretrained", "columns", "success_key", "success_at", "progress", "logger", "threads"),
    *("device", "precision", "compile", "checkpoint_every", "eval_every", "early_eval_every", "eval_episodes"),
}

type MethodKey = tuple[str, str]  # the command and the method


class _TaskKey(NamedTuple):
    command: str
    env: str
    env_kwargs_label: str
    success_definition: str
    sources: tuple[str, ...] = ()  # the labels of the datasets, or of the base


@dataclass(frozen=True)
class Task:
    """The runs on one environment with one dataset or base.

    Attributes:
        name: A name that is unique in the report.
        variants: The runs of each variant, by its name.
    """

    name: str
    variants: dict[str, list[RunResult]]

    @property
    def runs(self) -> list[RunResult]:
        """The runs of all variants."""
        return [run for runs in self.variants.values() for run in runs]

    @property
    def scale(self) -> tuple[str, float, float]:
        """The unit of the scores, and the raw values that map to 0 and 100."""
        if (first_run := self.runs[0]).score_column == "success":
            return "success (%)", 0, 1
        references = get_reference_returns(first_run.settings.env or "")
        return ("return", 0, 100) if references is None else ("normalized score", *references)

    def compute_scores(self, values: ArrayLike) -> np.ndarray:
        """Convert returns or success rates to the unit of `scale`."""
        return normalize_score(np.asarray(values, float), *self.scale[1:])

    def normalize_final_values(self) -> dict[str, np.ndarray]:
        """Return the final scores of each variant, on a scale that is comparable across tasks.

        Without reference returns, 100 is the highest evaluation, and 0 is a random policy's or the lowest evaluation.
        """
        unit, low, high = self.scale
        if unit == "return":
            evaluations = np.concatenate([run.curve[1] for run in self.runs])
            random_returns = [run.summary["random_return"] for run in self.runs if "random_return" in run.summary]
            low, high = np.mean(random_returns or evaluations.min()), evaluations.max()
            low = low if low < high else evaluations.min()
        return {name: normalize_score(get_final_values(runs), low, high) for name, runs in self.variants.items()}


def get_final_values(runs: list[RunResult]) -> np.ndarray:
    """Return the last return or success rate of each run."""
    return np.array([run.curve[1, -1] for run in runs])


def group_runs(results: list[RunResult]) -> list[Task]:
    """Group `results` into tasks and variants, both sorted by name.

    Raises:
        InputError: There are more than `MAX_TASKS` tasks, or a task has more than `MAX_VARIANTS` variants.
    """
    task_runs = _group_by_task(results)
    if len(task_runs) > MAX_TASKS:
        raise InputError(f"the runs belong to {len(task_runs)} tasks, but the limit is {MAX_TASKS}")
    varying_settings, tasks = _find_varying_settings(task_runs.values()), []
    omitted_values = _find_omitted_values(results, varying_settings)
    named_runs = [(_create_task_name(key, task_runs), runs) for key, runs in task_runs.items()]
    for name, runs in sorted(named_runs, key=itemgetter(0)):
        variants = defaultdict(list)
        for run in runs:
            method = _get_method_key(run)
            values = {key: _format_value(getattr(run.settings, key)) for key in sorted(varying_settings[method])}
            labels = (f"{key}={value}" for key, value in values.items() if value != omitted_values.get((method, key)))
            variants[" ".join([run.settings.method, *labels])].append(run)
        if len(variants) > MAX_VARIANTS:
            raise InputError(f"{name} has {len(variants)} variants, but the limit is {MAX_VARIANTS}")
        tasks.append(Task(name, dict(sorted(variants.items()))))
    return tasks


def group_by_command(tasks: list[Task]) -> dict[str, list[Task]]:
    """Return the tasks of each training command."""
    commands = sorted({task.runs[0].command for task in tasks})
    return {command: [task for task in tasks if task.runs[0].command == command] for command in commands}


def aggregate_variants(tasks: list[Task]) -> dict[str, tuple[int, Estimate]]:
    """Return the task count of each variant, and the interquartile mean of its normalized final scores."""
    scores = defaultdict(list)
    for task in tasks:
        for name, values in task.normalize_final_values().items():
            scores[name].append(values)
    return {
        name: (len(values), compute_bootstrap_estimate(values, compute_interquartile_mean))
        for name, values in sorted(scores.items())
    }


def _get_sources(run: RunResult) -> tuple[str, ...]:
    settings = run.settings
    return settings.dataset if isinstance(settings, FinetuneSettings) else tuple(filter(None, [settings.base]))


def _get_method_key(run: RunResult) -> MethodKey:
    return run.command, run.settings.method


def _group_by_task(results: list[RunResult]) -> dict[_TaskKey, list[RunResult]]:
    """A run with neither a dataset nor a base belongs to every task of its environment."""
    env_runs = defaultdict(list)
    for run in results:
        kwargs_label = ", ".join(run.settings.env_kwargs)
        env_runs[_TaskKey(run.command, run.settings.env or "", kwargs_label, run.success_definition)].append(run)
    return {
        key._replace(sources=sources): [run for run in runs if _get_sources(run) in (sources, ())]
        for key, runs in env_runs.items()
        for sources in {_get_sources(run) for run in runs} - {()} or [()]
    }


def _create_task_name(key: _TaskKey, keys: Collection[_TaskKey]) -> str:
    """Return the shortest name that distinguishes `key` from the other `keys`."""

    def format_name(key: _TaskKey, part_count: int) -> str:
        sources = " + ".join("/".join(PurePath(path).parts[-part_count:]) for path in key.sources)
        return ", ".join(filter(None, [key.env, sources]))

    siblings = [other for other in keys if (other.env, other.sources) == (key.env, key.sources)]
    for part_count in (1, 2, 3, 0):  # 0 selects the whole path
        name = format_name(key, part_count)
        if all(format_name(other, part_count) != name for other in keys if other not in siblings):
            break
    qualifiers = [value for value, *others in zip(key, *siblings, strict=True) if set(others) != {value}]
    return ", ".join(filter(None, [name, *qualifiers]))


def _find_varying_settings(tasks: Iterable[list[RunResult]]) -> dict[MethodKey, set[str]]:
    """Return, for each method, the settings in which two of its runs on the same task differ."""
    varying_settings: dict[MethodKey, set[str]] = defaultdict(set)
    for runs in tasks:
        first_settings: dict[MethodKey, dict[str, object]] = {}
        for run in runs:
            method, settings = _get_method_key(run), vars(run.settings)
            reference = first_settings.setdefault(method, settings)
            varying_settings[method] |= {key for key in settings if settings[key] != reference[key]} - IGNORED_SETTINGS
    return varying_settings


def _find_omitted_values(
    results: list[RunResult], varying_settings: dict[MethodKey, set[str]]
) -> dict[tuple[MethodKey, str], str]:
    """Return the most common value of each setting, for the methods that vary in more than `MAX_LISTED_SETTINGS`."""
    counts: dict[tuple[MethodKey, str], Counter[str]] = defaultdict(Counter)
    for run in results:
        method = _get_method_key(run)
        for key in varying_settings[method] if len(varying_settings[method]) > MAX_LISTED_SETTINGS else ():
            counts[method, key][_format_value(getattr(run.settings, key))] += 1
    return {key: values.most_common(1)[0][0] for key, values in counts.items()}


def _format_value(value: object) -> str:
    if isinstance(value, tuple):
        return "+".join(map(_format_value, value)) or "none"
    if isinstance(value, dict):
        return ",".join(f"{key}:{_format_value(item)}" for key, item in sorted(value.items())) or "default"
    return f"{value:.10g}" if isinstance(value, float) else str(value)
