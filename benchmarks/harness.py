"""Runs benchmark cases in separate processes, interleaving their rounds so that background load affects all equally.

A case is a function that returns an iterator. Each item is the measurement of one round, in seconds or bytes.
"""

import json
import os
import pkgutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

UNIT_FACTORS = {"s": 1, "ms": 1e3, "us": 1e6, "MB": 1e-6}
CPU_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": ""}  # otherwise each library selects its own device
GPU_ENVIRONMENT = {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


class Case(NamedTuple):
    """A function to measure, its JSON-serializable keyword arguments, and the interpreter to run it in."""

    function: str  # `module:name`
    kwargs: dict[str, object]
    python: str = sys.executable


class Ratio(NamedTuple):
    """The ratio of two cases, with optional target bounds on its median."""

    numerator: str
    denominator: str
    at_least: float = 0
    at_most: float = float("inf")


@dataclass
class Benchmark:
    """A set of cases that are measured together."""

    title: str
    unit: str
    cases: dict[str, Case]
    ratios: list[Ratio] = field(default_factory=list)
    at_most: dict[str, float] = field(default_factory=dict)  # absolute targets per case, in `unit`
    rounds: int = 5
    on_gpu: bool = False

    def run(self) -> dict[str, list[float]]:
        with ExitStack() as stack:
            runners = {name: _start_worker(case, self.on_gpu, stack) for name, case in self.cases.items()}
            rounds = [{name: run_round() for name, run_round in runners.items()} for _ in range(self.rounds)]
        return {name: [measurements[name] * UNIT_FACTORS[self.unit] for measurements in rounds] for name in runners}

    def format_report(self, measurements: dict[str, list[float]]) -> Iterator[str]:
        yield f"\n{self.title} ({self.unit})"
        for name, values in measurements.items():
            yield _format_line(name, values, 0, self.at_most.get(name, float("inf")))
        for numerator, denominator, at_least, at_most in self.ratios:
            ratios = [
                one / other for one, other in zip(measurements[numerator], measurements[denominator], strict=True)
            ]
            yield _format_line(f"{numerator} / {denominator}", ratios, at_least, at_most)


def time_rounds(work: Callable[[], object], call_count: int, units_per_call: int = 1) -> Iterator[float]:
    """Call `work` once to warm up, then yield the seconds per unit of each round of `call_count` calls."""
    work()
    while True:
        start_time = time.perf_counter()
        for _ in range(call_count):
            work()
        yield (time.perf_counter() - start_time) / call_count / units_per_call


def _format_line(name: str, values: list[float], at_least: float, at_most: float) -> str:
    median = statistics.median(values)
    target = f"at least {at_least}" if at_least else f"at most {at_most}" if at_most < float("inf") else ""
    status = target and f"{target}: {'met' if at_least <= median <= at_most else 'MISSED'}"
    return f"  {name:44}{median:9.3g}  {f'({min(values):.3g} to {max(values):.3g})':22}{status}".rstrip()


def _start_worker(case: Case, on_gpu: bool, stack: ExitStack) -> Callable[[], float]:
    working_directory = stack.enter_context(tempfile.TemporaryDirectory())
    log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
    command = [case.python, os.path.realpath(__file__), case.function, json.dumps(case.kwargs)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
    environment = os.environ | (GPU_ENVIRONMENT if on_gpu else CPU_ENVIRONMENT)
    process = stack.enter_context(subprocess.Popen(command, cwd=working_directory, env=environment, text=True, **pipes))

    def run_round() -> float:
        print(file=process.stdin, flush=True)
        if not (response := process.stdout.readline()):
            log.seek(0)
            raise RuntimeError(f"{case.function} failed:\n{log.read()[-3000:]}")
        return float(response)

    return run_round


def _run_worker(function: str, kwargs: str) -> None:
    result_pipe = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # keeps library output out of the result pipe
    measurements = None
    for _ in sys.stdin:
        measurements = measurements or pkgutil.resolve_name(function)(**json.loads(kwargs))
        print(next(measurements), file=result_pipe, flush=True)


if __name__ == "__main__":
    _run_worker(*sys.argv[1:])
