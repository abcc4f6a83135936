"""Records the `module:name` references that the user has passed, so that a file alone never triggers an import.

Each record is an empty file in the user's data directory, named by a digest of the reference, its keyword arguments
and the run or study that it was passed for.
"""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from platformdirs import user_data_path

logger = logging.getLogger(__name__)


def is_import_name(name: str) -> bool:
    """Return whether `name` has the form `module:name` and is not an existing path."""
    return re.fullmatch(r"[\w.]+:[\w.]+", name) is not None and not Path(name).exists()


@dataclass(frozen=True)
class Reference:
    """A `module:name` reference with its keyword arguments, trusted only within `scope`."""

    scope: str  # a run's id, or a study file's path
    name: str
    kwargs: Mapping[str, object] = field(default_factory=dict)

    @property
    def is_trusted(self) -> bool:
        return self._path.exists()

    def record_trust(self) -> None:
        """Mark the reference as trusted. A write failure is logged, not raised."""
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.touch()
        except OSError as error:
            logger.warning("later commands need %s again, because its use cannot be recorded: %s", self.name, error)

    @property
    def _path(self) -> Path:
        digest = sha256(json.dumps([self.scope, self.name, self.kwargs], sort_keys=True).encode()).hexdigest()
        return user_data_path("torchrl-suf", appauthor=False) / "trusted" / digest
