"""`imitate`: behavior cloning, which gives a base for `decorate`."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial

from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_suf.commands.inputs import RuntimeObjects, open_inputs, resolve_episode_count, save_in_memory_dataset
from torchrl_suf.config.settings import ImitateSettings
from torchrl_suf.config.validation import create_settings
from torchrl_suf.core.seeds import Stream, derive_seed, use_seed
from torchrl_suf.data import MixedReplayBuffer
from torchrl_suf.data.loading import DatasetSource
from torchrl_suf.data.memory import map_rows
from torchrl_suf.data.normalizer import Normalizer
from torchrl_suf.data.transitions import compute_checksum
from torchrl_suf.data.windows import compute_episode_bounds, get_window_indices
from torchrl_suf.methods.builtin_methods import CLONING_MODELS
from torchrl_suf.methods.cloning import BehaviorCloningModel
from torchrl_suf.policies.modules import ClonedPolicy, PolicyModule
from torchrl_suf.runs.directory import Config, Run
from torchrl_suf.runs.stored_normalizer import restore_normalizer
from torchrl_suf.simulation.task_presets import get_task_preset
from torchrl_suf.trainers import Update, UpdateRatioHook
from torchrl_suf.trainers.targets import WeightAverage
from torchrl_suf.training.device import apply_resource_settings, resolve_device
from torchrl_suf.training.evaluator import Evaluator
from torchrl_suf.training.loop import TrainingPlan, start_training
from torchrl_suf.training.phase import Phase

DEFAULT_EVALUATION_COUNT = 5
DEFAULT_EVAL_EPISODES = 50


def imitate(dataset: DatasetSource | Sequence[DatasetSource], **settings: object) -> Run:
    """Clones the behavior in `dataset`, and returns the run.

    Args:
        dataset: Anything that `load_dataset` takes.
        **settings: The command's flags, as the fields of `ImitateSettings`. `out` is required. `env` may also be an
            environment, or a function that creates one.
    """
    objects = RuntimeObjects.extract_from(settings, dataset)
    requested = create_settings(ImitateSettings, **settings)
    run = Run.new(requested.out)
    with apply_resource_settings(requested), objects.resources:
        return start_training(run, plan_imitation(run, None, requested, objects))


def plan_imitation(
    run: Run, stored: Config | None, requested: ImitateSettings, objects: RuntimeObjects
) -> TrainingPlan:
    """`stored` is the config of `run`, if it is resumed."""
    device, hidden_dtype = resolve_device(requested)
    earlier = None if stored is None else (run, stored)
    inputs = open_inputs(
        requested, objects, earlier, lambda env: get_task_preset(env).apply_to(env), keep_incomplete_rows=True
    )
    spaces, model_class = inputs.spaces, CLONING_MODELS[requested.model]
    default_sizes = model_class.sizes[requested.size]._asdict()
    sizes = {name: getattr(requested, name) or value for name, value in default_sizes.items()}
    settings = replace(
        inputs.settings,
        **sizes,
        eval_every=requested.eval_every or -(-sizes["steps"] // DEFAULT_EVALUATION_COUNT),
        eval_episodes=resolve_episode_count(requested.eval_episodes, inputs.env, DEFAULT_EVAL_EPISODES),
    )
    config = Config(settings, spaces, dataset_checksum=compute_checksum(inputs.transitions))
    config = config.record_columns(inputs.dataset, None)
    normalizer = Normalizer(spaces).fit(inputs.transitions).to(device)
    if stored is not None:
        restore_normalizer(normalizer, run)
    transitions = map_rows(normalizer, inputs.transitions, device=device)
    with use_seed(derive_seed(settings.seed, Stream.INITIAL_WEIGHTS)):
        model = model_class(spaces, settings, hidden_dtype).to(device)
        model.fit_actions(transitions["action"])

    def iterate_phases(evaluator: Evaluator) -> Generator[Phase]:
        with use_seed(derive_seed(settings.seed, Stream.PRETRAINING)):
            yield _build_phase(config, model, normalizer, transitions)

    write_inputs = partial(save_in_memory_dataset, settings.dataset, inputs.dataset, run)
    return TrainingPlan(config, inputs.env, settings.model, iterate_phases, write_inputs)


def _build_phase(
    config: Config, model: BehaviorCloningModel, normalizer: Normalizer, transitions: TensorDictBase
) -> Phase:
    settings, observations, actions = config.settings, transitions["observation"], transitions["action"]

    def compute_loss(batch: TensorDictBase) -> Tensor:
        histories = observations[get_window_indices(batch, range(1 - model.history, 1))]
        return model.compute_loss(histories, actions[get_window_indices(batch, model.action_offsets)])

    average = WeightAverage(model) if model.acts_with_average else None
    optimizer, scheduler = model.build_optimizer(settings)
    update = Update(compute_loss, optimizer, targets=average, scheduler=scheduler)
    indices = compute_episode_bounds(transitions)
    buffer = MixedReplayBuffer(indices, 1, offline_ratio=1, batch_size=settings.batch_size, device=actions.device)
    policy = PolicyModule(model if average is None else average.module, normalizer)
    return Phase(
        name="pretrain",
        module=nn.ModuleDict({"model": model, "policy": policy}),
        policy=policy,
        agent=ClonedPolicy(policy, config.spaces),
        hook=UpdateRatioHook({"imitation": update}, buffer, compile=settings.compile),
        total_steps=settings.steps,
        eval_every=settings.eval_every,
        keep_best="policy",
    )
