"""Identifies the physical systems on which datasets were collected, from metadata alone."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from minari.storage import get_dataset_path

from torchrl_suf.data.limits import read_metadata
from torchrl_suf.data.loading import MINARI_ID, DatasetSource

METADATA_FILES = ("config.json", "data/metadata.json", "metadata.json")  # written by runs and by `collect`


def find_physical_envs(sources: Iterable[DatasetSource]) -> set[str]:
    """Returns the names of the physical environments of `sources`, without module prefixes."""
    names = set()
    for source in sources:
        if isinstance(source, Mapping):
            continue
        path = Path(source).expanduser()
        if not path.exists() and MINARI_ID.fullmatch(os.fspath(source)):
            path = get_dataset_path(os.fspath(source))
        for file in METADATA_FILES:
            with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):  # reported when loading
                if (metadata := read_metadata(path / file))["physical"] is True:
                    names.add(str(metadata["env"]).rpartition(":")[2])
    return names
