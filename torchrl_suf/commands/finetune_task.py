"""The inputs, normalizer and resolved settings of a `finetune` run."""

import logging
from dataclasses import dataclass, replace

import torch

from torchrl_suf.commands.inputs import (
    Inputs,
    RuntimeObjects,
    open_env_only,
    open_inputs,
    resolve_env_count,
    resolve_episode_count,
    warn_if_rewards_are_zero,
)
from torchrl_suf.config.settings import FinetuneSettings
from torchrl_suf.data.normalizer import Normalizer
from torchrl_suf.data.transitions import compute_checksum
from torchrl_suf.errors import InputError
from torchrl_suf.inference.algorithms import build_algorithm_config, resolve_hyperparameters
from torchrl_suf.methods import Algorithm
from torchrl_suf.methods.action_adapter import DirectAdapter
from torchrl_suf.methods.presets import NO_BACKBONE
from torchrl_suf.methods.registry import find_finetune_method, find_specs
from torchrl_suf.networks import Networks
from torchrl_suf.runs.directory import Config, Run
from torchrl_suf.runs.fingerprints import compute_fingerprints
from torchrl_suf.training.device import resolve_device

logger = logging.getLogger(__name__)

# From the run in `--pretrained`. A different value is refused.
INHERITED_SETTINGS = ("backbone", "hidden", "critics", "layer_norm", "reward_scale")
DEFAULT_STEPS = 50_000
DEFAULT_EVAL_EPISODES = 10


@dataclass(frozen=True)
class Task:
    config: Config
    inputs: Inputs[FinetuneSettings]
    normalizer: Normalizer
    networks: Networks
    hidden_dtype: torch.dtype
    device: torch.device

    @property
    def has_backbone(self) -> bool:
        return self.config.settings.backbone != NO_BACKBONE

    def build_algorithm(self, phase: str) -> Algorithm:
        """The untrained algorithm of the phase `"pretrain"` or `"online"`."""
        config, spaces = build_algorithm_config(self.config, phase), self.config.spaces
        adapter = DirectAdapter(config, spaces, self.normalizer, self.networks, self.hidden_dtype, self.device)
        return find_specs(self.config.settings)[phase].algorithm_class(adapter)


def prepare_task(
    settings: FinetuneSettings, objects: RuntimeObjects, resumed: tuple[Run, Config] | None = None
) -> Task:
    device, hidden_dtype = resolve_device(settings)
    pretrained = None if resumed or settings.pretrained is None else _open_pretrained(settings, objects.networks)
    earlier = pretrained[1] if pretrained else None
    settings = apply_defaults(settings, earlier.settings if earlier else None)
    hyperparameters = resumed[1].resolved_hyperparameters if resumed else resolve_hyperparameters(settings, earlier)
    from_scratch = settings.backbone == NO_BACKBONE
    if from_scratch and not (settings.offline_ratio or settings.dataset or (resumed and resumed[1].settings.dataset)):
        inputs = open_env_only(settings, objects, resumed[1].env if resumed else None)
    else:
        inputs = open_inputs(settings, objects, resumed or pretrained)
    settings, env, spaces, transitions = inputs.settings, inputs.env, inputs.spaces, inputs.transitions
    if inputs.dataset is not None and (source := inputs.dataset.source_without_rewards) is not None:
        advice = "add a column `reward`, or use imitate and then decorate"
        raise InputError(f"finetune needs rewards, and {source} has none: {advice}")
    if inputs.dataset is not None and not resumed:
        warn_if_rewards_are_zero(inputs.dataset, settings.dataset)
    if env is None and (settings.steps or pretrained or from_scratch):
        raise InputError("online steps need an environment: give one with --env")
    if env is None and not resumed:
        logger.info("no environment: pre-training alone; continue later with --pretrained and --env")
    if from_scratch and len(transitions) and not settings.offline_ratio:
        logger.info("%s learns nothing from the dataset, unless --offline-ratio is above 0", settings.method)
    if earlier and not earlier.spaces.is_compatible_with(spaces):
        raise InputError(
            f"{settings.pretrained} was pre-trained on other observations or actions than {settings.env} has"
        )
    settings = replace(
        settings,
        steps=(DEFAULT_STEPS if env else 0) if settings.steps is None else settings.steps,
        envs=resolve_env_count(settings.envs, inputs.fixed_env_count, env, default=1) if env else None,
        eval_episodes=resolve_episode_count(settings.eval_episodes, env, DEFAULT_EVAL_EPISODES),
    )
    if settings.pretrain_keep == "best" and not (settings.eval_episodes or settings.pretrained):
        raise InputError("--pretrain-keep best needs evaluations: give --env and --eval-episodes")
    config = Config(
        settings,
        spaces,
        resolved_hyperparameters=hyperparameters,
        own_networks=objects.networks.get_custom_roles(),
        dataset_checksum=compute_checksum(transitions) if len(transitions) else None,
        fingerprints=compute_fingerprints(objects.env),
    ).record_columns(inputs.dataset, earlier)
    return Task(config, inputs, _fit_normalizer(inputs).to(device), objects.networks, hidden_dtype, device)


def apply_defaults(requested: FinetuneSettings, pretrained: FinetuneSettings | None) -> FinetuneSettings:
    if pretrained is not None:  # so that `config.json` describes the pre-training that took place
        names = (*INHERITED_SETTINGS, "pretrain_steps", "pretrain_keep", "pretrain_hyperparameters")
        requested = replace(requested, **{name: getattr(pretrained, name) for name in names})
    backbone = requested.backbone or find_finetune_method(requested.method).default_backbone
    settings = replace(requested, backbone=backbone)  # type: ignore[arg-type]
    settings = find_specs(settings)["online"].apply_defaults(settings)
    return replace(settings, pretrain_steps=0) if backbone == NO_BACKBONE else settings


def _fit_normalizer(inputs: Inputs[FinetuneSettings]) -> Normalizer:
    """A method that starts from scratch reads raw observations and rewards, as in its paper."""
    normalizer, settings = Normalizer(inputs.spaces), inputs.settings
    if settings.backbone != NO_BACKBONE:
        return normalizer.fit(inputs.transitions, settings.reward_scale)
    if len(inputs.transitions):
        normalizer.fit_action_range(inputs.transitions["action"])
    normalizer.reward_scale.fill_(settings.reward_scale or 1)
    return normalizer


def _open_pretrained(settings: FinetuneSettings, networks: Networks) -> tuple[Run, Config]:
    run = Run.open(str(settings.pretrained))
    config = run.read_config()
    if config.command != "finetune":
        raise InputError(f"--pretrained needs a run of finetune, but {run.path} is one of {config.command}")
    if config.settings.backbone == NO_BACKBONE:
        raise InputError(f"{run.path} learned from scratch, and has no pre-training")
    if not run.pretraining.exists():
        raise InputError(f"{run.path} has not finished its pre-training")
    config.require_networks(networks)
    for name in (*INHERITED_SETTINGS, "pretrain_hyperparameters"):
        requested, stored = getattr(settings, name), getattr(config.settings, name)
        if requested not in (None, {}, stored):
            raise InputError(f"{run.path} was pre-trained with {name} {stored}, not {requested}")
    return run, config
