"""The environment recorded in a dataset. Datasets are untrusted, so references to code or files are rejected."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torchrl_suf.errors import InputError
from torchrl_suf.simulation.env_factory import EnvConfig
from torchrl_suf.simulation.task_presets import RecordedTimeLimit

logger = logging.getLogger(__name__)

REGISTERED_ID = re.compile(r"([\w-]+/)?\w[\w.-]*")
PLAIN_TEXT = re.compile(r"[\w +-]*")  # without the separators of import references, paths and URLs
REFERENCE_KEY = re.compile(
    r"entry_?point|wrapper|module|import|plugin|factory|callable|callback|pickle|path|file|xml|urdf|env_(id|name)"
    r"|(^|_)(id|cls|class|fn|func|function|dir|directory|url|host|cmd|command|script|code)($|_)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class RecordedEnv:
    id: str
    kwargs: Mapping[str, object]
    time_limit: object  # unvalidated
    measure_longest_episode: Callable[[], int]
    physical: bool = False


def build_env_config(recorded: RecordedEnv) -> EnvConfig | None:
    """Returns None unless the environment can be created from a registered id and plain keyword values."""
    if not REGISTERED_ID.fullmatch(recorded.id):
        return None
    kwargs = {key: value for key, value in recorded.kwargs.items() if key != "max_episode_steps"}
    if references := [key for key, value in kwargs.items() if _may_name_code_or_file(key, value)]:
        cause = f"its {', '.join(references)} may name code or a file: give it with --env and --env-kwargs"
        logger.warning("the dataset's environment %s is not used, because %s", recorded.id, cause)
        return None
    if (limit := recorded.time_limit) is not None:
        if not isinstance(limit, int | float) or limit < 1 or not float(limit).is_integer():
            raise InputError(f"the recorded max_episode_steps must be a positive integer, not {limit!r}")
        kwargs["max_episode_steps"] = RecordedTimeLimit(max(limit, recorded.measure_longest_episode()))
    return EnvConfig(recorded.id, kwargs, physical=recorded.physical)


def merge_env_configs(configs: Sequence[EnvConfig]) -> EnvConfig | None:
    """Merges the environments of several datasets, with the longest time limit. Returns None if they conflict."""
    if len({config.id for config in configs}) != 1:
        return None
    kwargs = {key: value for config in configs for key, value in config.kwargs.items()}
    for key in kwargs:
        values = [config.kwargs[key] for config in configs if key in config.kwargs]
        if key == "max_episode_steps":
            kwargs[key] = max(values)
        elif any(value != values[0] for value in values):
            logger.warning("the datasets record different values of %s: give --env and --env-kwargs", key)
            return None
    return EnvConfig(configs[0].id, kwargs, physical=any(config.physical for config in configs))


def _may_name_code_or_file(key: str, value: object) -> bool:
    if isinstance(value, Mapping):
        return any(
            _may_name_code_or_file(key, name) or _may_name_code_or_file(f"{key}_{name}", part)
            for name, part in value.items()
        )
    if isinstance(value, list):
        return any(_may_name_code_or_file(key, part) for part in value)
    return isinstance(value, str) and bool(REFERENCE_KEY.search(key) or not PLAIN_TEXT.fullmatch(value))
