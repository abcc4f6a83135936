"""Loads transitions from paths, Minari ids or arrays."""

import csv
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from xml.etree.ElementTree import ParseError

import h5py
from minari.storage import get_dataset_path
from tensordict import TensorDict

from torchrl_suf.data.columns import read_named_arrays
from torchrl_suf.data.endings import infer_terminations, split_episodes
from torchrl_suf.data.episodic import restrict_selection
from torchrl_suf.data.formats.collected import COLLECTED_DIRECTORY, read_collected
from torchrl_suf.data.formats.csv import read_csv
from torchrl_suf.data.formats.d3rlpy import read_d3rlpy
from torchrl_suf.data.formats.hdf5 import open_hdf5
from torchrl_suf.data.formats.imitation import read_imitation_directory
from torchrl_suf.data.formats.in_memory import read_arrays
from torchrl_suf.data.formats.maniskill import read_maniskill
from torchrl_suf.data.formats.minari import read_minari
from torchrl_suf.data.formats.npz import read_npz
from torchrl_suf.data.formats.parquet import read_lerobot, read_parquet
from torchrl_suf.data.formats.robomimic import read_robomimic
from torchrl_suf.data.formats.xlsx import read_xlsx
from torchrl_suf.data.limits import MAX_ROWS, require_at_most
from torchrl_suf.data.reader import DatasetReader
from torchrl_suf.data.recorded_env import build_env_config, merge_env_configs
from torchrl_suf.data.roles import FORMAT_VERSION, Columns, ColumnSelection, require_same_units
from torchrl_suf.data.transitions import TransitionBuilder
from torchrl_suf.errors import InputError
from torchrl_suf.simulation.env_factory import EnvConfig

MINARI_ID = re.compile(r"\w[-\w/]*-v\d+")
IN_MEMORY_NAME = "<arrays>"  # the name of an in-memory source in settings and messages
# The exceptions that the parsing libraries raise for a corrupt file.
BUILTIN_ERRORS = (OSError, EOFError, LookupError, ValueError, TypeError, AttributeError, AssertionError, RecursionError)
CORRUPTION_ERRORS = (*BUILTIN_ERRORS, NotImplementedError, zipfile.BadZipFile, zlib.error, csv.Error, ParseError)

DatasetSource = str | os.PathLike[str] | Mapping[str, object]


def load_dataset(source: DatasetSource | Sequence[DatasetSource], columns: Columns | None = None) -> TensorDict:
    """Read and concatenate datasets: files, directories, Minari ids, dicts of arrays or TensorDicts.

    Returns one row per step, in episode order and in the file's own units, as float32: `observation`, `action`, and
    under `next` the `observation`, `reward` (if the data has it), `done`, `terminated` and `truncated`, and
    `success` if the data has it.

    `columns` maps roles to nonstandard column names, as in `{"observation": ["angle", "speed"], "action": "torque"}`.
    """
    with closing(Datasets(validate_sources(source), columns or {})) as datasets:
        return datasets.read().transitions


def validate_sources(source: DatasetSource | Sequence[DatasetSource]) -> list[DatasetSource]:
    sources: list[DatasetSource] = []
    for item in source if isinstance(source, list | tuple) else [source]:
        if not isinstance(item, str | os.PathLike | Mapping):
            raise InputError(f"a dataset must be a path, a dict of arrays or a TensorDict, not {type(item).__name__}")
        sources.append(item)
    return sources


def get_source_names(sources: Sequence[DatasetSource]) -> tuple[str, ...]:
    return tuple(IN_MEMORY_NAME if isinstance(source, Mapping) else os.fspath(source) for source in sources)


@dataclass(frozen=True)
class Dataset:
    transitions: TensorDict
    incomplete_row_count: int  # rows without a next observation; dropped unless `keep_incomplete_rows` is set
    source_without_rewards: str | None  # the label of the first source without rewards
    column_names: dict[str, list[str]] = field(default_factory=dict)  # of each vector concatenated from columns


class Datasets:
    """Open sources whose metadata is available before `read` loads their transitions. Call `close` afterwards.

    Named columns are read in `column_order`, which is an earlier `Dataset.column_names`, or else in the order of the
    first source that has them. `format_version=1` selects and orders them as runs of that version did.
    """

    def __init__(
        self,
        sources: Sequence[DatasetSource],
        columns: Columns,
        display_names: tuple[str, ...] = (),
        *,
        column_order: Mapping[str, Sequence[str]] | None = None,
        format_version: int = FORMAT_VERSION,
    ) -> None:
        if not sources:
            raise InputError("give a dataset with --dataset")
        resolved = [source if isinstance(source, Mapping) else _resolve_path(source) for source in sources]
        names = get_source_names(resolved)
        self.names = display_names or names
        self._labels = [f"{name} (source {i + 1})" if names.count(name) > 1 else name for i, name in enumerate(names)]
        self._format_version = format_version
        self._readers: list[DatasetReader] = []
        self._column_names: dict[str, list[str]] = {}
        selection = ColumnSelection(columns, column_order or {}, format_version)
        with ExitStack() as files:
            for label, source in zip(self._labels, resolved, strict=True):
                with _label_errors(label):
                    self._readers.append(reader := _open_source(source, selection, files))
                    require_at_most(sum(opened.row_count for opened in self._readers), MAX_ROWS, "rows")
                self._column_names = reader.column_names | self._column_names
                if not selection.column_order:
                    selection = replace(selection, order_source=label)
                selection = replace(selection, column_order={**self._column_names, **selection.column_order})
            if format_version > 1:
                role_names = zip(self._labels, (reader.role_names for reader in self._readers), strict=True)
                require_same_units([("the stored run", column_order or {}), *role_names])
            # `columns` is shared by all sources, so each role needs to apply to only one of them.
            if ignored_roles := frozenset.intersection(*(reader.ignored_roles for reader in self._readers)):
                raise InputError(f"{self._labels[0]}: columns cannot select the {min(ignored_roles)} in this format")
            self.close = files.pop_all().close
        self.first_seed = self._readers[0].first_seed

    @cached_property
    def env(self) -> EnvConfig | None:
        """The recorded environment. Computed lazily, because it scans every episode."""
        env_configs = []
        for label, reader in zip(self._labels, self._readers, strict=True):
            with _label_errors(label):
                if reader.env is not None and (env_config := build_env_config(reader.env)) is not None:
                    env_configs.append(env_config)
        return merge_env_configs(env_configs)

    def read(self, time_limit: int | None = None, keep_incomplete_rows: bool = False) -> Dataset:
        row_count = sum(reader.row_count for reader in self._readers)
        builder = TransitionBuilder(row_count, keep_incomplete_rows, sort_entries=self._format_version > 1)
        source_without_rewards = None
        split_sources = {}
        for label, reader in zip(self._labels, self._readers, strict=True):
            if reader.columns is not None:
                with _label_errors(label):
                    split_sources[label] = split_episodes(reader.columns, reader.row_count)
        pooled = dict(zip(split_sources, infer_terminations(list(split_sources.values()), time_limit), strict=True))
        for label, reader in zip(self._labels, self._readers, strict=True):
            with _label_errors(label):
                builder.add_source(label, [pooled[label]] if label in pooled else reader.read(time_limit))
            source_without_rewards = source_without_rewards or (None if builder.has_rewards else label)
        with _label_errors(", ".join(self._labels)):
            transitions = builder.build_tensordict()
        return Dataset(transitions, builder.incomplete_row_count, source_without_rewards, self._column_names)


def _resolve_path(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if path.exists():
        return path.resolve()
    if not MINARI_ID.fullmatch(str(source)):
        raise InputError(f"the dataset {source} does not exist")
    if not (path := get_dataset_path(str(source))).exists():
        raise InputError(f"{source} is neither a file nor a local Minari dataset; try `minari download {source}`")
    return path.resolve()


@contextmanager
def _label_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except CORRUPTION_ERRORS as error:
        raise InputError(f"the dataset {name} cannot be read: {type(error).__name__}: {error}") from error


def _open_source(source: Path | Mapping[str, object], selection: ColumnSelection, files: ExitStack) -> DatasetReader:
    if isinstance(source, Mapping):
        return read_arrays(source, selection)
    directory = source.parent if source.name in ("metadata.json", "main_data.hdf5") else source
    for candidate in (directory / "data", directory):
        if (candidate / "metadata.json").is_file():
            return read_minari(candidate, restrict_selection(selection))
    if (source / "meta" / "info.json").is_file():
        return read_lerobot(source, selection)
    if (source / COLLECTED_DIRECTORY).is_dir():
        return read_collected(source / COLLECTED_DIRECTORY, restrict_selection(selection))
    if (source / "state.json").is_file():
        return read_imitation_directory(source, selection)
    if not source.is_file():
        raise InputError("not the directory of a Minari, LeRobot or imitation dataset, or of a run with collected data")
    if h5py.is_hdf5(source):
        return _open_hdf5(files.enter_context(open_hdf5(source)), source, selection)
    match source.suffix.lower():
        case ".npz":
            return read_npz(source, selection)
        case ".parquet" | ".pq":
            return read_parquet([source], selection)
        case ".csv" | ".tsv" | ".txt":
            return read_csv(source, selection)
        case ".xlsx":
            return read_xlsx(source, selection)
    raise InputError("unsupported format: expected HDF5, or the suffix .npz, .parquet, .csv, .tsv, .txt or .xlsx")


def _open_hdf5(file: h5py.File, path: Path, selection: ColumnSelection) -> DatasetReader:
    if "num_episodes" in file and "columns" in file:
        return read_d3rlpy(file, restrict_selection(selection))
    if any(name.startswith("traj_") and isinstance(file[name], h5py.Group) for name in file):
        return read_maniskill(file, path, restrict_selection(selection))
    if isinstance(file.get("data"), h5py.Group):
        return read_robomimic(file, restrict_selection(selection, ["observation"]))
    if "discrete_action" in file and file["discrete_action"][()]:
        raise InputError("the actions are discrete; only continuous (Box) actions are supported")
    shapes = {name: getattr(node, "shape", None) for name, node in file.items()}
    return read_named_arrays(file, selection, shapes)  # D4RL and d3rlpy 1
