"""Creates environments from a JSON-serializable configuration, or from the user's instance or factory."""

from __future__ import annotations

import contextlib
import io
import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.vector import VectorEnv
from torchrl.envs import EnvBase

from torchrl_suf.config.settings import InspectSettings, RolloutSettings, RunSettings
from torchrl_suf.core.signals import defer_signals, handle_signals
from torchrl_suf.core.spaces import Spaces
from torchrl_suf.core.trust import Reference
from torchrl_suf.errors import PYTHON_OBJECT_PLACEHOLDER, InputError, format_exception
from torchrl_suf.simulation.from_torchrl import FromTorchRL
from torchrl_suf.simulation.infos import SuccessRule
from torchrl_suf.simulation.partial_resets import is_maniskill, require_partial_resets
from torchrl_suf.simulation.time_limits import get_time_limit

logger = logging.getLogger(__name__)

NO_ENV = "none"
ENV_PACKAGES = ("gymnasium_robotics", "mani_skill")  # imported if an id is not yet registered
TIME_LIMIT_KEY = "max_episode_steps"  # the one keyword that `BatchedEnv` can apply to any environment
ENV_TYPES = (gym.Env, VectorEnv, EnvBase)

type EnvInstance = gym.Env | VectorEnv | EnvBase
type EnvSource = EnvInstance | Callable[..., object]


class EnvMetadata(NamedTuple):
    """The properties of an environment that are known without running an episode."""

    spaces: Spaces
    env_count: int | None  # the fixed `num_envs`, or `None` if any number of instances can be created
    time_limit: int | None


@dataclass(frozen=True)
class EnvConfig:
    """Specifies how to create an environment and how to interpret its episodes.

    Attributes:
        id: A Gymnasium id, `module:id`, `module:factory`, or the placeholder for a Python object.
        kwargs: Keyword arguments for `gymnasium.make` or the factory.
        ends_on_success: Whether success terminates an episode.
        physical: Whether the environment controls hardware, and so is opened only once per command.
        env_object: An instance or a factory passed from Python, used instead of `id`.
        success: How success is read from `info`.
        run_id: The id of the run that stored this configuration.
        inherited_keys: The keys of `kwargs` that come from that run.
        default_time_limit: The time limit for an environment that declares none.
    """

    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    ends_on_success: bool = False
    physical: bool = False
    env_object: EnvSource | None = field(default=None, compare=False, repr=False)
    success: SuccessRule = field(default_factory=SuccessRule)
    run_id: str | None = field(default=None, compare=False)
    inherited_keys: frozenset[str] = field(default=frozenset(), compare=False)
    default_time_limit: int | None = None

    @property
    def reference(self) -> Reference | None:
        """The `module:name` reference that a stored run would import, if any."""
        return Reference(self.run_id, self.id, self.kwargs) if self.run_id is not None and ":" in self.id else None

    @property
    def requested_time_limit(self) -> int | None:
        """The positive `max_episode_steps` in `kwargs`, if any."""
        limit = self.kwargs.get(TIME_LIMIT_KEY)
        return int(limit) if limit and limit > 0 else None  # `gymnasium.make` takes -1 for no limit

    @property
    def is_batched(self) -> bool:
        """Whether one instance simulates several sub-environments on tensors, as ManiSkill does on a GPU."""
        return self.kwargs.get("num_envs", 1) > 1

    @property
    def is_shared_instance(self) -> bool:
        """Whether every call of `open` yields the same instance."""
        return isinstance(self.env_object, ENV_TYPES)

    def with_kwargs(self, **kwargs: object) -> EnvConfig:
        """Return a copy with `kwargs` added or overridden."""
        return replace(self, kwargs=self.kwargs | kwargs)

    def get_settings(self) -> dict[str, Any]:
        """Return the run settings that describe this environment."""
        success = {"success_key": self.success.key, "success_at": self.success.at}
        return {"env": self.id, "env_kwargs": self.kwargs, "physical": self.physical} | success

    @contextlib.contextmanager
    def keep_open(self) -> Iterator[EnvConfig]:
        """Handle signals for the duration of a command, and keep a physical system open so that it connects once."""
        with handle_signals():
            if not self.physical:
                yield self
            elif not isinstance(self.env_object, ENV_TYPES):
                with self.open() as env:
                    yield replace(self, env_object=env)
            else:
                try:
                    yield self
                except KeyboardInterrupt:  # it would otherwise end the caller's program with the system still running
                    _close_env(self.env_object)
                    raise

    @contextlib.contextmanager
    def open(self) -> Iterator[gym.Env | VectorEnv]:
        """Yield a Gymnasium environment or vector environment. Close it on exit unless it is the user's instance."""
        with contextlib.ExitStack() as exit_stack:
            with defer_signals() if self.physical else contextlib.nullcontext():  # so that it gets closed
                env = self.env_object if isinstance(self.env_object, ENV_TYPES) else self._create_env()
                if not self.is_shared_instance:
                    exit_stack.callback(_close_env, env, self.physical)
            yield _convert_to_gymnasium(env, self.success)

    def read_metadata(self) -> EnvMetadata:
        """Validate the environment without stepping it. Only a vector environment of an unknown class is reset."""
        with self.open() as env:
            env_count = getattr(env.unwrapped, "num_envs", 1)
            if self.physical and env_count > 1:
                raise InputError(f"a physical system is one environment, but this one has {env_count}")
            if not self.is_shared_instance and (self.env_object is not None or ":" in self.id):
                self._require_distinct_instances(env)
            is_fixed = self.is_shared_instance or isinstance(env, VectorEnv)
            spaces = Spaces.from_env(env)
            if isinstance(env, VectorEnv):
                require_partial_resets(env)
            time_limit = min(filter(None, [get_time_limit(env), self.requested_time_limit]), default=None)
            return EnvMetadata(spaces, env_count if is_fixed else None, time_limit)

    def _require_distinct_instances(self, first: gym.Env | VectorEnv) -> None:
        """Reject a factory that returns a singleton: evaluation would silently interrupt the training episodes."""
        with self.open() as second:
            if _unwrap_env(first) is _unwrap_env(second):
                raise InputError("the factory returns the same environment every time: pass that one, or --physical")

    def _create_env(self) -> EnvInstance:
        try:
            factory = self.env_object if callable(self.env_object) else _import_factory(self.id)
            if factory is None:
                self._import_env_packages()
            env = gym.make(self.id, **self.kwargs) if factory is None else factory(**self._select_kwargs(factory))
        except gym.error.UnregisteredEnv as error:
            raise InputError(f"{error} If a module of yours has it, give --env module:id or module:factory") from error
        except Exception as error:
            # Gymnasium appends the values of the keyword arguments, which may be credentials.
            cause = format_exception(error).partition(" with kwargs (")[0]
            if (inherited := ", ".join(sorted(self.inherited_keys))) and isinstance(error, TypeError):
                cause += f". It inherits {inherited} from the run: null in env_kwargs drops one"
            raise InputError(f"the environment {self.id} cannot be made: {cause}") from error
        if not isinstance(env, ENV_TYPES):
            raise InputError(f"{self.id} gave a {type(env).__name__}, not a Gymnasium or a TorchRL environment")
        return env

    def _select_kwargs(self, factory: Callable[..., object]) -> dict[str, object]:
        """Omit the time limit unless `factory` accepts it, and the inherited keys if it has no parameters."""
        parameters = signature(factory).parameters if self.kwargs else {}
        takes_limit = TIME_LIMIT_KEY in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        omitted = (set() if takes_limit else {TIME_LIMIT_KEY}) | (set() if parameters else self.inherited_keys)
        return {key: value for key, value in self.kwargs.items() if key not in omitted}

    def _import_env_packages(self) -> None:
        for package in ENV_PACKAGES:
            if ":" not in self.id and self.id not in gym.registry and find_spec(package) is not None:
                with contextlib.redirect_stderr(io.StringIO()):  # these packages print notices on import
                    import_module(package)


def extract_env_object(settings: dict[str, object]) -> EnvSource | None:
    """Replace an instance or a factory in `settings["env"]` with a JSON-serializable placeholder, and return it."""
    env_object = settings.get("env")
    if env_object is None or isinstance(env_object, str):
        return None
    if not (isinstance(env_object, ENV_TYPES) or callable(env_object)):
        type_name = type(env_object).__name__
        raise InputError(f"env must be an id, an environment or a function that makes one, not {type_name}")
    settings["env"] = PYTHON_OBJECT_PLACEHOLDER
    return env_object


def resolve_env_config(
    settings: RunSettings | RolloutSettings | InspectSettings,
    recorded: EnvConfig | None,
    env_object: EnvSource | None = None,
) -> EnvConfig | None:
    """Return the environment named in `settings`, or else `recorded`, with `settings.env_kwargs` applied on top.

    A run's `physical` and `env_kwargs` apply to any environment id. A dataset's apply only to its own id.
    """
    try:
        kwargs = json.loads(json.dumps(settings.env_kwargs))  # the values that `resume` will read from `config.json`
    except TypeError as error:
        raise InputError(f"env_kwargs must be plain JSON data: {error}") from error
    if (name := settings.env) == NO_ENV:
        return None
    if isinstance(env_object, ENV_TYPES) and kwargs.keys() - {TIME_LIMIT_KEY}:
        raise InputError(f"env_kwargs other than {TIME_LIMIT_KEY} cannot be applied to an environment instance")
    if recorded is not None and (name is None or name.split(":")[-1] == recorded.id.split(":")[-1]):
        config = replace(recorded, id=_select_trusted_id(recorded, name), env_object=env_object)
    elif name is None:
        return None
    else:
        config = replace(recorded if recorded and recorded.run_id else EnvConfig(name), id=name, env_object=env_object)
    if config.id == PYTHON_OBJECT_PLACEHOLDER and env_object is None:
        raise InputError("the run's environment came from Python: pass it again as env=..., or name one with --env")
    config = replace(config, inherited_keys=frozenset(config.kwargs.keys() - kwargs.keys() if config.run_id else ()))
    dropped = {key for key in config.kwargs if key in kwargs and kwargs[key] is None}
    kwargs = {key: value for key, value in (config.kwargs | kwargs).items() if key not in dropped}
    if not isinstance(kwargs.get(TIME_LIMIT_KEY) or 0, int | float):
        raise InputError(f"{TIME_LIMIT_KEY} must be a number, not {kwargs[TIME_LIMIT_KEY]!r}")
    key, at = (vars(settings).get(field) for field in ("success_key", "success_at"))  # `inspect` has neither
    success = config.success if key in (None, config.success.key) else SuccessRule(key)
    success = success if at is None or at == "auto" else replace(success, at=at)
    return replace(config, kwargs=kwargs, physical=config.physical or settings.physical, success=success)


def _select_trusted_id(recorded: EnvConfig, name: str | None) -> str:
    """Return the id to use, given a `name` that is `None` or differs from `recorded.id` at most in its module."""
    reference = recorded.reference
    if name is not None and ":" in name:
        if reference is not None and name == reference.name:
            reference.record_trust()
        return name
    if reference is None or reference.is_trusted:
        return recorded.id
    if name is None:
        with_kwargs = f" with its env_kwargs {', '.join(recorded.kwargs)}" if recorded.kwargs else ""
        raise InputError(
            f"the run names the code {recorded.id}, which you have not given for it: "
            f"to import and call that{with_kwargs}, give --env {recorded.id}"
        )
    return name


def require_env(config: EnvConfig | None) -> EnvConfig:
    """Return `config`, or raise `InputError` if it is `None`."""
    if config is None:
        raise InputError("nothing names an unwrapped environment: give one with --env")
    return config


def _import_factory(name: str) -> Callable[..., object] | None:
    """Return the callable that `module:name` refers to, or `None` if `name` is a registered id."""
    module, _, attribute = name.rpartition(":")
    found = getattr(import_module(module), attribute, None) if module else None
    return found if callable(found) and attribute not in gym.registry else None


def _close_env(env: EnvInstance, is_physical: bool = True) -> None:
    with defer_signals() if is_physical else contextlib.nullcontext():
        try:
            env.close(raise_if_closed=False) if isinstance(env, EnvBase) else env.close()
        except Exception as error:  # it must neither mask an earlier exception nor fail a finished run
            logger.warning("the environment's close failed: %s", format_exception(error))


def _unwrap_env(env: gym.Env | VectorEnv) -> EnvInstance:
    return env.base_env if isinstance(env, FromTorchRL) else env.unwrapped


def _convert_to_gymnasium(env: EnvInstance, success: SuccessRule) -> gym.Env | VectorEnv:
    if isinstance(env, EnvBase):
        return FromTorchRL(env, success.info_keys)
    if isinstance(env, gym.Env) and is_maniskill(env.unwrapped) and env.unwrapped.get_wrapper_attr("num_envs") == 1:
        wrapper = import_module("mani_skill.utils.wrappers.gymnasium").CPUGymWrapper  # removes the batch dimension
        return env if isinstance(env, wrapper) else wrapper(env)
    return env
