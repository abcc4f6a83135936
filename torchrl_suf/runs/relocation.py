"""Finds the dataset of a stored run after the directory that holds both has moved."""

import logging
from contextlib import closing, suppress
from itertools import islice, product
from pathlib import Path

from torchrl_suf.data.memory import map_rows
from torchrl_suf.data.transitions import compute_checksum
from torchrl_suf.errors import InputError
from torchrl_suf.runs.directory import Config, Run

logger = logging.getLogger(__name__)

MAX_COMBINATIONS = 16  # of candidate paths; each is read in full


def locate_dataset(run: Run, config: Config, time_limit: int | None) -> tuple[str, ...]:
    """Return the dataset paths of `config`, with each missing path replaced by its new location.

    Raises:
        InputError: No files under the ancestors of `run` have the stored checksum.
    """
    stored_paths = config.settings.dataset
    missing_paths = [path for path in stored_paths if not Path(path).exists()]
    if not missing_paths:
        return stored_paths
    candidates = [_list_candidates(Path(path), run) if path in missing_paths else [path] for path in stored_paths]
    combinations = list(islice(product(*candidates), MAX_COMBINATIONS))
    for paths in combinations:
        # `time_limit` is the current environment's, and the run may have read the dataset without one.
        if any(_has_stored_checksum(paths, config, limit) for limit in dict.fromkeys([time_limit, None])):
            logger.info("the dataset of %s has moved to %s", run.path, ", ".join(paths))
            return paths
    if combinations:
        cause = f"the checksum of {', '.join(combinations[0])} differs from the one stored in {run.config}"
        raise InputError(f"the dataset {', '.join(missing_paths)} does not exist, and {cause}")
    path = next(path for path, found in zip(stored_paths, candidates, strict=True) if not found)
    raise InputError(f"the dataset {path} does not exist, nor is it under a parent directory of {run.path}")


def _list_candidates(stored_path: Path, run: Run) -> list[str]:
    """List the suffixes of `stored_path` that exist under an ancestor of `run`: longest first, then nearest."""
    ancestors = [*run.path.resolve().parents, *run.path.absolute().parents]  # they differ through a symbolic link
    parts = stored_path.parts
    paths = (ancestor.joinpath(*parts[start:]) for start in range(1, len(parts)) for ancestor in ancestors)
    return list(dict.fromkeys(str(path.resolve()) for path in paths if path.exists()))


def _has_stored_checksum(paths: tuple[str, ...], config: Config, time_limit: int | None) -> bool:
    with suppress(InputError), closing(config.open_datasets(paths, config.settings.columns)) as datasets:
        transitions = datasets.read(time_limit, keep_incomplete_rows=config.command == "imitate").transitions
        config.spaces.require_matching_shapes(transitions)
        if config.command != "decorate":
            transitions = map_rows(config.spaces.flatten_transitions, transitions)
        return compute_checksum(transitions) == config.dataset_checksum
    return False
