"""The files of a run."""

from __future__ import annotations

import csv
import io
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

from filelock import FileLock, Timeout

from torchrl_suf.config.settings import TRAINING_COMMANDS, RolloutSettings, RunSettings
from torchrl_suf.config.validation import validate_settings
from torchrl_suf.core.spaces import Spaces
from torchrl_suf.core.storage import FORMAT_VERSION, StateDict, get_partial_path, require_known_format, write_atomically
from torchrl_suf.core.trust import Reference, is_import_name
from torchrl_suf.data.formats.collected import COLLECTED_DIRECTORY
from torchrl_suf.data.limits import read_metadata
from torchrl_suf.data.loading import Dataset, Datasets, DatasetSource
from torchrl_suf.data.roles import Columns
from torchrl_suf.errors import InputError, require_new_directory
from torchrl_suf.networks import Networks
from torchrl_suf.runs.migrations import migrate_config
from torchrl_suf.simulation.env_factory import NO_ENV, EnvConfig
from torchrl_suf.simulation.infos import SuccessRule

PACKAGES = ("torchrl-suf", "torch", "torchrl", "tensordict", "gymnasium", "gymnasium-robotics", "mujoco")
DATASET, PRETRAINING, BASE_RUN, BASE_ONNX = "dataset.hdf5", "pretrained.safetensors", "base", "base.onnx"
PRETRAININGS = "pretrainings"  # the directory of a study that holds its shared pre-trainings
RESERVED = ".reserved"
INITIALIZING_MARKER = ".unbegun"  # marks a directory while the inputs are copied into it, until it has its config.json


@dataclass(frozen=True)
class Config:
    """The content of `config.json`: the settings with their defaults filled in, and derived facts.

    The names of the fields, here and in the settings, are the stored keys. Renaming one needs a migration.
    """

    settings: Any  # one of TRAINING_COMMANDS
    spaces: Spaces
    # By phase, the hyperparameters that have no flag. A format-1 run has none, and takes the defaults.
    resolved_hyperparameters: dict[str, StateDict] = field(default_factory=dict)
    own_networks: list[str] = field(default_factory=list)
    dataset_checksum: int | None = None
    residual_sizes: dict[str, int] | None = None  # its `inputs`, and the base's `chunk_length`
    versions: dict[str, str] = field(default_factory=lambda: {package: version(package) for package in PACKAGES})
    fingerprints: dict[str, str] = field(default_factory=dict)  # of the `env` and the `base` that were Python objects
    original_format_version: int = FORMAT_VERSION  # that the run was created with
    dataset_columns: dict[str, list[str]] = field(default_factory=dict)  # the order of each vector's named columns
    dataset_format_version: int = FORMAT_VERSION  # whose rules select and order the dataset's columns
    run_id: str = field(default_factory=lambda: uuid4().hex)  # under which the user's trust in its code is recorded
    default_time_limit: int | None = None  # not stored: what `resume` applies if the environment declares none

    @property
    def command(self) -> str:
        return next(name for name, cls in TRAINING_COMMANDS.items() if isinstance(self.settings, cls))

    @property
    def env(self) -> EnvConfig | None:
        settings = self.settings
        if settings.env == NO_ENV:
            return None
        return EnvConfig(
            settings.env,
            settings.env_kwargs,
            ends_on_success=self.command == "decorate" and settings.reward == "success",
            physical=settings.physical,
            success=SuccessRule(settings.success_key, settings.success_at),
            run_id=self.run_id,
            default_time_limit=self.default_time_limit,
        )

    def inherit_env_settings[Settings: RunSettings | RolloutSettings](self, settings: Settings) -> Settings:
        """A later command's `settings`, over those of a run with no environment. `env` holds them for any other."""
        stored = self.settings
        if self.env is not None:
            return settings
        return replace(
            settings,
            physical=settings.physical or stored.physical,
            env_kwargs=stored.env_kwargs | settings.env_kwargs,
            success_key=settings.success_key or stored.success_key,
        )

    @property
    def base_reference(self) -> Reference | None:
        name = self.settings.base if self.command == "decorate" else None
        return Reference(self.run_id, name) if name is not None and is_import_name(name) else None

    def open_datasets(
        self, sources: Sequence[DatasetSource], columns: Columns, display_names: tuple[str, ...] = ()
    ) -> Datasets:
        """With their columns in the order that this run's networks read."""
        version = self.dataset_format_version
        return Datasets(sources, columns, display_names, column_order=self.dataset_columns, format_version=version)

    def record_columns(self, dataset: Dataset | None, earlier: Config | None) -> Config:
        """`earlier` is the run whose networks this one loads."""
        names = ({} if earlier is None else earlier.dataset_columns) | ({} if dataset is None else dataset.column_names)
        version = FORMAT_VERSION if earlier is None else earlier.dataset_format_version
        return replace(self, dataset_columns=names, dataset_format_version=version)

    def require_networks(self, networks: Networks, roles: tuple[str, ...] = ("actor", "critic", "value")) -> None:
        for role in roles:
            if role in self.own_networks and role not in networks.get_custom_roles():
                hint = f"pass it again, as networks=Networks({role}=...)"
                raise InputError(f"the run used your own {role} network: {hint}")


@dataclass(frozen=True)
class _RunPath:
    """A descriptor for the path of the entry `name` in a run directory."""

    name: str

    def __get__(self, run: Run | None, owner: type | None = None) -> Path:
        return Path(self.name) if run is None else run.path / self.name


@dataclass(frozen=True)
class Run(os.PathLike[str]):
    """A run directory. It can be passed wherever a path can."""

    path: Path

    config = _RunPath("config.json")
    checkpoint = _RunPath("checkpoint.safetensors")
    pretraining = _RunPath(PRETRAINING)
    collected = _RunPath(COLLECTED_DIRECTORY)
    dataset = _RunPath(DATASET)  # the copy of a dataset that was given as arrays
    metrics_file = _RunPath("metrics.csv")
    summary_file = _RunPath("summary.json")

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def new(cls, path: Path) -> Self:
        """Writes nothing. The directory may be that of a run which was killed before it had begun."""
        run = cls(path)
        require_new_directory(path, allowed_paths=run._list_leftovers())
        return run

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        run = cls(Path(path).expanduser())
        if not run.config.is_file():
            raise InputError(f"{run.path} is not a run directory: it has no config.json")
        return run

    @property
    def summary(self) -> StateDict:
        return json.loads(self.summary_file.read_bytes())

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self.path / ".lock", blocking=False))
            except Timeout:
                raise InputError(f"another process is working in {self.path}") from None
            yield

    @contextmanager
    def create_directory(self) -> Iterator[None]:
        """Creates the directory, and holds its lock."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self.lock_directory():
            if self.config.exists():
                raise InputError(f"another run has just taken {self.path}")
            for entry in self._list_leftovers():
                if entry.is_dir():
                    shutil.rmtree(entry)
                elif entry.name != INITIALIZING_MARKER:
                    entry.unlink()
            (self.path / INITIALIZING_MARKER).touch()
            try:
                yield
            except Exception:
                if not (self.checkpoint.exists() or self.collected.exists()):
                    self._remove_unstarted()
                raise

    def reserve_space(self, byte_count: int) -> None:
        """Occupy disk space until `release_space`, so that a disk that fills meanwhile leaves room for a save."""
        write_atomically(self.path / RESERVED, bytes(byte_count))

    def release_space(self) -> None:
        (self.path / RESERVED).unlink(missing_ok=True)

    def _remove_unstarted(self) -> None:
        """A run that fails before its first checkpoint has nothing to resume, and a corrected command needs `--out`."""
        for name in (BASE_RUN, "logs"):
            shutil.rmtree(self.path / name, ignore_errors=True)
        for name in (self.config.name, self.metrics_file.name, DATASET, PRETRAINING, BASE_ONNX, INITIALIZING_MARKER):
            (self.path / name).unlink(missing_ok=True)

    def _list_leftovers(self) -> list[Path]:
        if self.config.exists() or not (self.path / INITIALIZING_MARKER).exists():
            return []
        copies = [self.path / name for name in (DATASET, PRETRAINING, BASE_RUN, BASE_ONNX)]
        paths = [self.path / INITIALIZING_MARKER, *copies, *map(get_partial_path, [*copies, self.config])]
        return [entry for entry in paths if entry.exists()]

    def read_config(self) -> Config:
        path = self.config
        try:
            stored = read_metadata(path)
            require_known_format(path, stored["format_version"])
            stored = dict(migrate_config(stored))
            settings_class = TRAINING_COMMANDS[stored["command"]]
            setting_values, config_values = _select_fields(settings_class, stored), _select_fields(Config, stored)
            known_keys = {"format_version", "command", *setting_values, *config_values}
            if unknown_keys := sorted(stored.keys() - known_keys):  # or a renamed setting would reset to its default
                raise InputError(f"{path} has keys that this release does not know: {', '.join(unknown_keys)}")
            settings = validate_settings(settings_class(**setting_values))
            config_values |= {"settings": settings, "spaces": Spaces(**stored["spaces"])}
            return Config(**config_values)
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged, or is not a run's: {error!r}") from error

    def write_config(self, config: Config) -> None:
        if not self.config.exists():  # a new run names only code that this user has just given, or had trusted
            for reference in filter(None, [config.env.reference if config.env else None, config.base_reference]):
                reference.record_trust()
        content = asdict(config)
        del content["default_time_limit"]
        header = {"format_version": FORMAT_VERSION, "command": config.command}
        self.write_json(self.config.name, header | content.pop("settings") | content)
        (self.path / INITIALIZING_MARKER).unlink(missing_ok=True)

    def write_json(self, name: str, content: StateDict) -> None:
        write_atomically(self.path / name, json.dumps(content, indent=2, default=os.fspath).encode())

    def write_metrics(self, rows: list[StateDict]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(dict.fromkeys(column for row in rows for column in row)))
        writer.writeheader()
        writer.writerows(rows)
        write_atomically(self.metrics_file, text.getvalue().encode())


def _select_fields(settings_class: type, stored: StateDict) -> StateDict:
    return {field.name: stored[field.name] for field in fields(settings_class) if field.name in stored}
