"""A run's dataset and environment, checked against each other before anything is trained or written."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace

from tensordict import TensorDictBase

from torchrl_suf.config.settings import DataRunSettings, DecorateSettings, RolloutSettings, RunSettings
from torchrl_suf.core.spaces import Spaces
from torchrl_suf.data import loading
from torchrl_suf.data.formats.in_memory import write_transitions
from torchrl_suf.data.loading import IN_MEMORY_NAME, Dataset, Datasets, DatasetSource
from torchrl_suf.data.memory import map_rows
from torchrl_suf.data.provenance import find_physical_envs
from torchrl_suf.data.transitions import create_empty_transitions
from torchrl_suf.errors import InputError
from torchrl_suf.networks import Networks
from torchrl_suf.runs.directory import Config, Run
from torchrl_suf.runs.relocation import locate_dataset
from torchrl_suf.simulation import env_factory
from torchrl_suf.simulation.env_factory import NO_ENV, EnvConfig, EnvMetadata, require_env, resolve_env_config

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RuntimeObjects:
    """What Python callers pass and `config.json` cannot hold, and what a command keeps open until it ends."""

    env: object = None
    sources: Sequence[DatasetSource] = ()  # of the dataset, in place of the names in the settings
    networks: Networks = field(default_factory=Networks)
    resources: ExitStack = field(default_factory=ExitStack)

    @classmethod
    def extract_from(
        cls,
        settings: dict[str, object],
        dataset: DatasetSource | Sequence[DatasetSource] = (),
        networks: Networks | None = None,
    ) -> RuntimeObjects:
        """Replaces the objects in an entry point's keywords with names that `config.json` can hold."""
        sources = loading.validate_sources(dataset)
        settings |= {"dataset": loading.get_source_names(sources)} if sources else {}
        name, is_physical = settings.get("env"), settings.get("physical")
        if isinstance(name, str) and not is_physical and name.rpartition(":")[2] in find_physical_envs(sources):
            logger.info("the dataset was collected on %s as a physical system, so --physical applies", name)
            settings["physical"] = True
        return cls(env_factory.extract_env_object(settings), sources, networks or Networks())

    def open_env(self, settings: RunSettings | RolloutSettings, recorded: EnvConfig | None) -> EnvConfig:
        """The environment of `settings`, or else the `recorded` one. It stays open until `resources` closes."""
        return self.resources.enter_context(require_env(resolve_env_config(settings, recorded, self.env)).keep_open())


@dataclass(frozen=True)
class Inputs[Settings: DataRunSettings]:
    settings: Settings  # completed from the dataset and the environment
    env: EnvConfig | None
    fixed_env_count: int | None  # of a vector environment that cannot be copied
    spaces: Spaces
    dataset: Dataset | None
    transitions: TensorDictBase  # the dataset: flat, in the environment's units


def save_in_memory_dataset(names: Sequence[str], dataset: Dataset | None, run: Run) -> None:
    """Copies a dataset that was given as arrays, so that the run can resume without it."""
    if dataset is not None and IN_MEMORY_NAME in names:
        write_transitions(run.dataset, dataset.transitions)


def open_datasets(
    settings: DataRunSettings | DecorateSettings,
    sources: Sequence[DatasetSource],
    earlier: tuple[Run, Config] | None,
    time_limit: int | None = None,
) -> Datasets:
    """The `sources`, or else the datasets that the settings name, with the columns in the order of the `earlier` run.

    For arrays, the name stands for the copy which that run has kept. `time_limit` is the environment's. It is needed
    to verify the checksum of a dataset that has moved with the run.
    """
    if earlier is None:
        return Datasets(sources or settings.dataset, settings.columns)
    run, config = earlier
    if not sources and IN_MEMORY_NAME in settings.dataset:
        return config.open_datasets([run.dataset], {}, display_names=settings.dataset)
    if not sources and config.settings.dataset == settings.dataset:
        sources = locate_dataset(run, config, time_limit)
    return config.open_datasets(sources or settings.dataset, settings.columns)


def warn_if_rewards_are_zero(dataset: Dataset, names: Sequence[str]) -> None:
    rewards = dataset.transitions.get(("next", "reward"), None)
    if rewards is not None and not rewards.any():
        cause = "all %d rewards in %s are 0, so the critics cannot learn from the dataset which actions are better"
        advice = "add the task's rewards, or use imitate and then decorate"
        logger.warning(f"{cause}: {advice}", len(rewards), ", ".join(names))


def open_inputs[Settings: DataRunSettings](
    settings: Settings,
    objects: RuntimeObjects,
    earlier: tuple[Run, Config] | None = None,
    prepare_env: Callable[[EnvConfig], EnvConfig] = lambda env: env,
    keep_incomplete_rows: bool = False,
) -> Inputs[Settings]:
    """Any value that `settings` omit comes from the `earlier` run, or else from the dataset."""
    config, recorded = (None, None) if earlier is None else (earlier[1], earlier[1].env)
    if config is not None:
        settings, stored = config.inherit_env_settings(settings), config.settings
        if not (objects.sources or settings.dataset):
            settings = replace(settings, dataset=stored.dataset, columns=settings.columns or stored.columns)

    def open_env(default: EnvConfig | None) -> tuple[EnvConfig, EnvMetadata] | tuple[None, None]:
        if (env := resolve_env_config(settings, default, objects.env)) is None:
            return None, None
        env = objects.resources.enter_context(prepare_env(env).keep_open())
        return env, env.read_metadata()

    env, metadata = (None, None) if recorded is None else open_env(recorded)
    time_limit = None if metadata is None else metadata.time_limit
    with closing(open_datasets(settings, objects.sources, earlier, time_limit)) as datasets:
        if recorded is None:
            env, metadata = open_env(datasets.env)
        spaces, fixed_env_count, time_limit = metadata or (None, None, None)
        dataset = datasets.read(time_limit, keep_incomplete_rows)
    if spaces is None:
        spaces = Spaces.from_transitions(dataset.transitions, settings.action_low, settings.action_high)
    elif settings.action_low or settings.action_high:
        raise InputError(
            "--action-low and --action-high are for a run with no environment; this one has its own bounds"
        )
    spaces.require_matching_shapes(dataset.transitions)
    if config is not None:
        spaces = spaces.adopt_entry_order(config.spaces)
    env_settings = {"env": NO_ENV} if env is None else env.get_settings()
    settings = replace(settings, dataset=datasets.names, **env_settings)
    return Inputs(settings, env, fixed_env_count, spaces, dataset, flatten_dataset(spaces, dataset.transitions))


def open_env_only[Settings: DataRunSettings](
    settings: Settings, objects: RuntimeObjects, recorded: EnvConfig | None
) -> Inputs[Settings]:
    env = objects.open_env(settings, recorded)
    spaces, fixed_env_count, _ = env.read_metadata()
    if not spaces.is_bounded:
        raise InputError("the environment's actions have no bounds, and there is no dataset to take their range from")
    transitions = create_empty_transitions(spaces.action_size, observation=spaces.observation_size)
    return Inputs(replace(settings, **env.get_settings()), env, fixed_env_count, spaces, None, transitions)


def flatten_dataset(spaces: Spaces, transitions: TensorDictBase) -> TensorDictBase:
    """A dict observation is copied, in slices of rows. Any other is only viewed."""
    if isinstance(transitions["observation"], TensorDictBase):
        return map_rows(spaces.flatten_transitions, transitions)
    return spaces.flatten_transitions(transitions)


def resolve_env_count(requested: int | None, fixed_count: int | None, env: EnvConfig, default: int) -> int:
    """The number of sub-environments that collect in parallel."""
    if fixed_count is not None and requested not in (None, fixed_count):
        raise InputError(f"envs={requested} conflicts with the environment's fixed num_envs={fixed_count}; omit envs")
    return fixed_count or requested or (env.kwargs["num_envs"] if env.is_batched else default)


def resolve_episode_count(requested: int | None, env: EnvConfig | None, default: int) -> int:
    """The episodes per evaluation. On a physical system the default is 0."""
    if env is None and requested:
        raise InputError("--eval-episodes needs an environment: give one with --env")
    return (0 if env is None or env.physical else default) if requested is None else requested
