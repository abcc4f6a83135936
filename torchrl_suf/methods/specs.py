"""Resolves an algorithm's config from its class defaults, its presets, the flags and `--hyperparameters`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from torchrl_suf.config.settings import DecorateSettings, FinetuneSettings
from torchrl_suf.config.validation import create_settings
from torchrl_suf.errors import InputError
from torchrl_suf.methods.action_adapter import ActionAdapter, DirectAdapter
from torchrl_suf.methods.algorithm import Algorithm
from torchrl_suf.methods.config import AlgorithmConfig

# The flags of `decorate` whose names differ from their config fields.
DECORATE_FLAGS = {"critic_lr": "lr", "critic_utd": "utd", "warmup_steps": "warmup"}
# The fields that only the other phase reads.
UNUSED_FIELDS = {
    "online": ("pretrain_actor_lr_scale", "pretrain_actor_utd", "max_pretraining_reach"),
    "pretrain": ("actor_lr_scale", "delay_critic_targets", "warmup_action", "separate_temperature_update"),
}

type MethodSettings = FinetuneSettings | DecorateSettings
type Values = dict[str, Any]


@dataclass(frozen=True)
class AlgorithmSpec:
    """An algorithm on an adapter, with the presets that override the defaults of their config."""

    algorithm_class: type[Algorithm]
    adapter_class: type[ActionAdapter] = DirectAdapter
    presets: Mapping[str, object] = field(default_factory=dict)
    phase: str = "online"

    @cached_property
    def config_class(self) -> type[AlgorithmConfig]:
        return _combine_config_classes(self.algorithm_class.config_class, self.adapter_class.config_class)

    @property
    def defaults(self) -> Values:
        # `getattr` follows the MRO, while the fields of a dataclass with two parents take the first parent's defaults.
        class_defaults = {each.name: getattr(self.config_class, each.name) for each in fields(self.config_class)}
        return {**class_defaults, **self.presets}

    def apply_defaults[Settings: MethodSettings](self, settings: Settings) -> Settings:
        """`settings` with each flag that is `None` set to this algorithm's default."""
        defaults = self.defaults
        if isinstance(settings, DecorateSettings):
            defaults["layer_norm"] = defaults["layer_norm"] != "none"
        flags = _map_flags(settings)
        unset = {flags[name]: value for name, value in defaults.items() if name in flags}
        return replace(settings, **{flag: value for flag, value in unset.items() if getattr(settings, flag) is None})

    def build_config(self, settings: MethodSettings, hyperparameters: Mapping[str, object]) -> AlgorithmConfig:
        """`hyperparameters` holds values for the fields that the command has no flag for."""
        flags, defaults, settings = _map_flags(settings), self.defaults, self.apply_defaults(settings)
        names, known_names = [each.name for each in fields(self.config_class)], self._list_hyperparameters(settings)
        for name in hyperparameters:
            if name in flags:
                raise InputError(f"hyperparameters must not contain {name}: use the flag or keyword {flags[name]}")
            if name not in known_names:
                owner = f"the {self.phase} phase of {self.algorithm_class.__name__}"
                raise InputError(f"{owner} has no hyperparameter {name!r}; it has {', '.join(sorted(known_names))}")
        values = {name: getattr(settings, flags[name]) if name in flags else defaults[name] for name in names}
        if isinstance(settings, DecorateSettings):  # whose flags scale the actor's rates with the critics'
            values["layer_norm"] = "critics" if settings.layer_norm else "none"
            for rate in ("lr", "utd"):
                values[f"actor_{rate}"] *= values[f"critic_{rate}"] / defaults[f"critic_{rate}"]
        return create_settings(self.config_class, **values | {**hyperparameters})

    def resolve_hyperparameters(self, settings: MethodSettings, requested: Mapping[str, object]) -> Values:
        """The value of every field that the algorithm reads and that the command has no flag for."""
        config = self.build_config(settings, requested)
        return {name: getattr(config, name) for name in self._list_hyperparameters(settings)}

    def _list_hyperparameters(self, settings: MethodSettings) -> list[str]:
        excluded = {*_map_flags(settings), *UNUSED_FIELDS[self.phase], *self.algorithm_class.unused_fields}
        return [each.name for each in fields(self.config_class) if each.name not in excluded]


def _map_flags(settings: MethodSettings) -> dict[str, str]:
    """From the name of a config field to the setting that gives its value."""
    renamed = DECORATE_FLAGS if isinstance(settings, DecorateSettings) else {}
    return {name: name for name in vars(settings)} | renamed


def _combine_config_classes(first: type[AlgorithmConfig], second: type[AlgorithmConfig]) -> type[AlgorithmConfig]:
    if issubclass(first, second) or issubclass(second, first):
        return first if issubclass(first, second) else second
    return type(first.__name__, (first, second), {})
