"""Serializes the state of a run, to compare an interrupted run with an uninterrupted one."""

import json
from pathlib import Path

import torch
from builders import read_collected

from torchrl_suf.core.storage import load_state
from torchrl_suf.runs.directory import Run


class SimulatedKill(BaseException):
    """Simulates SIGKILL: no `except Exception` handler catches it."""


def serialize_run_state(run):
    """Return the weights, optimizer state, metrics and collected transitions of `run` as JSON."""
    state = load_state(Run(Path(run)).checkpoint)
    transitions = read_collected(Run(Path(run))).to_dict() if Run(Path(run)).collected.exists() else None
    return json.dumps(
        [state["phase"], state["policies"], state["selection"], state["record"]["rows"], transitions],
        sort_keys=True,
        default=torch.Tensor.tolist,
    )
