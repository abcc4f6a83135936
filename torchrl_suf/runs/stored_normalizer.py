"""Restores the normalizer that a run was trained with, which a later release might fit differently."""

from torchrl_suf.core.storage import load_state, load_weights
from torchrl_suf.data.normalizer import Normalizer
from torchrl_suf.runs.directory import Run

PREFIX = "scaling."


def restore_normalizer(normalizer: Normalizer, run: Run) -> None:
    """Loads the normalizer of the last policy. A run without a checkpoint has no training to preserve."""
    if run.checkpoint.exists():
        weights = load_state(run.checkpoint, only="policies")["policies"]["last"]
        load_weights(normalizer, {key.removeprefix(PREFIX): weights[key] for key in weights if key.startswith(PREFIX)})
