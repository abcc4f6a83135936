"""Labels the environment, base and dataset of a run. Labels are equal only if the contents are known to be equal."""

import json
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from torchrl_suf.config.settings import DecorateSettings, FinetuneSettings
from torchrl_suf.data.loading import IN_MEMORY_NAME
from torchrl_suf.errors import PYTHON_OBJECT_PLACEHOLDER
from torchrl_suf.runs.directory import Config, Run
from torchrl_suf.runs.fingerprints import INCOMPLETE_SUFFIX, compute_stored_base_fingerprint
from torchrl_suf.runs.loggers import ENV_KWARGS_IN_PATH


class Labeler:
    """Labels each content with its first name, and a number if another content already has that name.

    The numbers are sequential, because a digest would allow brute-forcing a secret in `env_kwargs`.
    """

    def __init__(self) -> None:
        self._labels: dict[tuple[str, Hashable], tuple[str, ...]] = {}
        self._name_counts: Counter[tuple[str, tuple[str, ...]]] = Counter()
        self._path_numbers: dict[str, int] = {}
        self._kwargs_numbers: dict[str, int] = {}

    def redact_path(self, path: str) -> str:
        """Replace the values of `env_kwargs` in a study's directory names with sequential numbers."""
        numbers = self._path_numbers
        return ENV_KWARGS_IN_PATH.sub(lambda m: f"env_kwargs={numbers.setdefault(m[0], len(numbers) + 1)}", path)

    def label_settings(self, run: Run, config: Config) -> FinetuneSettings | DecorateSettings:
        """Return the settings with labels as `env`, `base` and `dataset`, and as the only key of `env_kwargs`."""
        settings = config.settings
        (env,) = self._get_label("env", (settings.env,), _get_identity(run, settings.env, config, "env"))
        settings = replace(settings, env=env, env_kwargs=self._label_kwargs(settings.env_kwargs))
        if settings.dataset:
            names = (f"arrays {config.dataset_checksum}",) if IN_MEMORY_NAME in settings.dataset else settings.dataset
            identity = names if config.dataset_checksum is None else config.dataset_checksum
            settings = replace(settings, dataset=self._get_label("dataset", names, identity))
        if config.command == "decorate" and settings.base is not None:
            identity = compute_stored_base_fingerprint(run) or _get_identity(run, settings.base, config, "base")
            settings = replace(settings, base=self._get_label("base", (settings.base,), identity)[0])
        return settings

    def _label_kwargs(self, kwargs: dict[str, object]) -> dict[str, None]:
        if not kwargs:
            return {}
        number = self._kwargs_numbers.setdefault(json.dumps(kwargs, sort_keys=True), len(self._kwargs_numbers) + 1)
        return {f"env_kwargs #{number} ({', '.join(sorted(kwargs))})": None}

    def _get_label(self, role: str, names: tuple[str, ...], identity: Hashable) -> tuple[str, ...]:
        if (role, identity) not in self._labels:
            names = tuple(map(self.redact_path, names))
            self._name_counts[role, names] += 1
            count = self._name_counts[role, names]
            self._labels[role, identity] = names if count == 1 else (*names[:-1], f"{names[-1]} #{count}")
        return self._labels[role, identity]


def _get_identity(run: Run, name: str, config: Config, role: str) -> Hashable:
    """A Python object without a complete fingerprint is not known to equal any other."""
    fingerprint = config.fingerprints.get(role)
    is_unknown = name == PYTHON_OBJECT_PLACEHOLDER and (fingerprint is None or fingerprint.endswith(INCOMPLETE_SUFFIX))
    return run.path if is_unknown else (name, fingerprint)
