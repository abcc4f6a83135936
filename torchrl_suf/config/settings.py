"""Every setting, declared once: for flags, `--help`, Python keywords and `config.json`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional

from torchrl_suf.config.validation import (
    BELOW_ONE,
    BOUNDS,
    ENSEMBLE,
    FINITE,
    FRACTION,
    MAX_BATCH,
    MAX_COUNT,
    MAX_LAYERS,
    MAX_STEPS,
    NON_EMPTY,
    NON_NEGATIVE,
    POSITIVE,
    WIDTHS,
)


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    out: Path
    """The run directory. It must be new or empty."""
    env: str | None = None
    """A Gymnasium id, `module:id`, `module:factory` or `none`. Default: the dataset's, or the earlier run's."""
    env_kwargs: dict[str, object] = field(default_factory=dict)
    """Keyword arguments for `gymnasium.make`, or for the factory."""
    physical: bool = False
    """The environment is one real system: never copy or probe it, and update only between its episodes."""
    success_key: str | None = None
    """The key of `info` that reports success. Default: the earlier run's, or else `success` or `is_success`."""
    success_at: Literal["auto", "any", "last"] = "auto"
    """The step at which an episode must succeed. `auto` is the earlier run's, or else `last` for `is_success` alone."""
    seed: Annotated[int, NON_NEGATIVE] = 0
    """Seeds every random number generator of the run."""
    checkpoint_every: Annotated[int | None, POSITIVE] = None
    """Steps between checkpoints, besides those that are written every two minutes. Default: only those."""
    logger: Literal["tensorboard", "wandb"] | None = None
    """Also send the metrics to this logger. Default: only metrics.csv."""
    progress: bool = True
    """Show a progress bar."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:1` and so on. `auto` is CUDA if there is a GPU."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """Of the hidden layers in training. `auto` is bf16 if the hardware supports it natively."""
    compile: bool = True
    """Compile the updates."""
    threads: Annotated[int | None, POSITIVE, MAX_COUNT] = None
    """CPU threads. Default: PyTorch's."""


@dataclass(frozen=True, kw_only=True)
class DataRunSettings(RunSettings):
    dataset: tuple[str, ...] = ()
    """One or more files, directories or Minari ids. With --pretrained, `finetune` defaults to that run's."""
    columns: dict[str, str | list[str]] = field(default_factory=dict)
    """Maps roles to columns with nonstandard names, as in '{"observation": ["angle", "speed"], "action": "torque"}'."""
    action_low: Annotated[tuple[float, ...] | None, FINITE] = None
    """With no environment, the lower action bound: one value, or one per dimension. Default: the dataset's minimum."""
    action_high: Annotated[tuple[float, ...] | None, FINITE] = None
    """With no environment, the upper action bound: one value, or one per dimension. Default: the dataset's maximum."""


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(DataRunSettings):
    """Pre-train on a dataset, then fine-tune online."""

    method: str = "auto"
    """`auto` is the safest. `torchrl-suf methods` lists the others. Many defaults below depend on the method."""
    backbone: Literal["reach", "iql", "td3bc", "cql", "cal-ql", "xql", "none"] | None = None
    """The offline algorithm. Default: that of --pretrained, or else the method's: reach for auto, and iql for suf."""
    pretrained: Path | None = None
    """An earlier run whose pre-training is reused. Default: pre-train in this run."""
    pretrain_steps: Annotated[int | None, NON_NEGATIVE, MAX_STEPS] = None
    """Offline updates. Default: 30,000 for reach, 250,000 for wsrl, and otherwise 100,000."""
    pretrain_keep: Literal["last", "best"] = "last"
    """Fine-tune from the last offline update, or from the best of the evaluations every --pretrain-eval-every."""
    steps: Annotated[int | None, NON_NEGATIVE, MAX_STEPS] = None
    """Online environment steps, summed over the sub-environments. Default: 50,000, or 0 with no environment."""
    critic_utd: Annotated[float | None, POSITIVE, MAX_COUNT] = None
    """Critic updates per environment step. Default: 2 for auto, 20 for suf."""
    actor_utd: Annotated[float | None, POSITIVE, MAX_COUNT] = None
    """Actor updates per environment step. Default: 0.5 for auto, 0.25 for suf."""
    update_every: Annotated[int | None, POSITIVE, MAX_BATCH] = None
    """Environment steps between two rounds of updates. Default: 10 for auto, 1,000 for apl, and otherwise 1."""
    offline_ratio: Annotated[float | None, FRACTION] = None
    """The probability that a row of an online minibatch comes from the dataset. Default: 0.5 for auto and suf."""
    warmup_steps: Annotated[int | None, NON_NEGATIVE] = None
    """Environment steps before the first online update; random ones with no backbone. Default: 0 for auto and suf."""
    envs: Annotated[int | None, POSITIVE, MAX_COUNT] = None
    """Sub-environments that collect in parallel. Default: 1, or a vector environment's num_envs."""

    hidden: Annotated[tuple[int, ...] | None, WIDTHS] = None
    """The widths of every network's hidden layers. Default: those of --pretrained, or else 256 256."""
    critics: Annotated[int | None, ENSEMBLE] = None
    """The number of critics. Default: that of --pretrained, or else 2 for auto and suf."""
    layer_norm: Literal["none", "critics", "all"] | None = None
    """The networks that have LayerNorm. auto's critics always do. Default: that of --pretrained, or the method's."""
    batch_size: Annotated[int | None, POSITIVE, MAX_BATCH] = None
    """Transitions per minibatch. Default: 256."""
    gamma: Annotated[float | None, FRACTION] = None
    """The discount factor. Default: 0.99."""
    tau: Annotated[float | None, POSITIVE, FRACTION] = None
    """The Polyak coefficient of the target networks. Default: 0.005."""
    critic_lr: Annotated[float | None, POSITIVE] = None
    """Adam's learning rate for the critics. Default: 3e-4."""
    actor_lr: Annotated[float | None, POSITIVE] = None
    """Adam's learning rate for the actor and the temperature. Default: 1e-4 for wsrl, and otherwise 3e-4."""
    actor_ramp_steps: Annotated[int | None, NON_NEGATIVE] = None
    """Steps of the actor's learning-rate warm-up, which auto delays equally. Default: auto 2,000, suf 10,000."""
    initial_temperature: Annotated[float | None, POSITIVE] = None
    """Of CQL, whose learned one carries over, or else of SAC. Default: 0.01 after IQL or XQL, and otherwise 1."""
    reward_scale: Annotated[float | None, POSITIVE] = None
    """Multiplies every reward. Default: to a root mean square of 1 in the dataset, or with no backbone 1."""
    iql_expectile: Annotated[float, FRACTION] = 0.7
    """The expectile of Q that IQL's value network learns."""
    iql_beta: Annotated[float, POSITIVE] = 3.0
    """Multiplies the advantage in IQL's actor weights."""
    td3bc_alpha: Annotated[float, NON_NEGATIVE] = 2.5
    """The weight of Q against behavior cloning in TD3+BC."""
    cql_weight: Annotated[float, NON_NEGATIVE] = 5.0
    """The weight of CQL's penalty."""
    cql_units: Literal["raw", "scaled"] = "raw"
    """The rewards that CQL's penalty refers to: the environment's times any --reward-scale, or those of unit size."""
    cql_samples: Annotated[int, POSITIVE, MAX_COUNT] = 10
    """Actions from each of the three proposals in CQL's penalty."""
    hyperparameters: dict[str, object] = field(default_factory=dict)
    """Hyperparameters of the method that have no flag, as in '{"n_steps": 3}'. config.json lists them."""
    pretrain_hyperparameters: dict[str, object] = field(default_factory=dict)
    """The same for the backbone."""

    eval_every: Annotated[int, POSITIVE] = 5000
    """Environment steps between evaluations."""
    early_eval_every: Annotated[int | None, POSITIVE] = None
    """The same until step 2 * --eval-every, where a collapse is most likely. Default: --eval-every."""
    pretrain_eval_every: Annotated[int, POSITIVE] = 25_000
    """Offline updates between evaluations."""
    eval_episodes: Annotated[int | None, NON_NEGATIVE, MAX_BATCH] = None
    """Episodes per evaluation. Default: 10, or 0 with --physical."""


@dataclass(frozen=True, kw_only=True)
class ImitateSettings(DataRunSettings):
    """Clone the behavior in a dataset, as a base for `decorate`."""

    model: Literal["mlp", "bet", "diffusion"] = "mlp"
    """An MLP, a Behavior Transformer or a Diffusion Policy."""
    size: Literal["small", "paper"] = "small"
    """Sets the next four defaults: `small` for a CPU, `paper` as in the Policy Decorator paper."""
    steps: Annotated[int | None, POSITIVE, MAX_STEPS] = None
    """Updates. Default: at --size small, 3,000 for bet and otherwise 10,000."""
    batch_size: Annotated[int | None, POSITIVE, MAX_BATCH] = None
    """Windows of steps per minibatch. Default: at --size small, 256 for mlp and otherwise 64."""
    lr: Annotated[float | None, POSITIVE] = None
    """AdamW's learning rate. Default: at --size small, 1e-3."""
    width: Annotated[int | None, POSITIVE, MAX_COUNT] = None
    """Of the hidden layers, the transformer or the U-Net's first level. Default: 256, 128 or 48 at --size small."""
    clusters: Annotated[int, POSITIVE, MAX_COUNT] = 8
    """The Behavior Transformer's action clusters."""
    eval_every: Annotated[int | None, POSITIVE] = None
    """Updates between evaluations. Default: a fifth of --steps."""
    eval_episodes: Annotated[int | None, NON_NEGATIVE, MAX_BATCH] = None
    """Episodes per evaluation. Default: 50, or 0 with --physical."""


@dataclass(frozen=True, kw_only=True)
class DecorateSettings(RunSettings):
    """Learn a bounded residual on a frozen policy. Most defaults are the method's."""

    base: str | None = None
    """A run directory, an ONNX file, or `module:name` for your own code. Default: none, which only sac accepts."""
    method: str = "auto"
    """`auto` is the safest, and `policy-decorator` is as published. `torchrl-suf methods` lists the others."""
    dataset: tuple[str, ...] = ()
    """Demonstrations, for the methods that learn from them: files, directories or Minari ids."""
    columns: dict[str, str | list[str]] = field(default_factory=dict)
    """Maps roles to columns with nonstandard names, as in '{"observation": ["angle", "speed"], "action": "torque"}'."""
    offline_ratio: Annotated[float | None, FRACTION] = None
    """The probability that a row of a minibatch comes from --dataset. Default: 0.25 for auto."""
    pretrain_steps: Annotated[int | None, NON_NEGATIVE, MAX_STEPS] = None
    """Updates of the critics alone, before the actor's first. Default: 20,000 for cal-ql, 10,000 for resfit."""
    steps: Annotated[int | None, NON_NEGATIVE, MAX_STEPS] = None
    """Simulator steps, summed over the sub-environments. Default: 300,000."""
    decisions: Annotated[int | None, NON_NEGATIVE, MAX_STEPS] = None
    """The budget in decisions, which --eval-every and --checkpoint-every then count too. Default: use --steps."""
    bound: Annotated[tuple[float, ...] | None, BOUNDS] = None
    """The largest residual, as a fraction of half the action range: one, or one per dimension. Default: auto 0.5."""
    narrow: bool = True
    """Under auto, narrow the bound of each action dimension in which the base's action varies little."""
    patience: Annotated[float | None, NON_NEGATIVE] = None
    """Truncate collecting episodes at this multiple of a slow success's length; 0 disables. Default: 1.5 for auto."""
    horizon: Annotated[int | None, NON_NEGATIVE] = None
    """Decisions until the residual always applies. Default: 0 for auto, and the task's for policy-decorator."""
    warmup: Annotated[int | None, NON_NEGATIVE] = None
    """Decisions before the first update. Default: 5,000 for auto, 8,000 for policy-decorator."""
    utd: Annotated[float | None, POSITIVE, MAX_COUNT] = None
    """Critic updates per decision. Default: 0.5 for auto, 0.25 for policy-decorator."""
    reward: Literal["auto", "success", "env"] = "auto"
    """`success` learns from the success in `info` alone. `auto` selects it if the environment reports one."""
    envs: Annotated[int | None, POSITIVE, MAX_COUNT] = None
    """Sub-environments that collect in parallel. Default: 16, or a vector environment's num_envs."""

    history: Annotated[int | None, POSITIVE, MAX_COUNT] = None
    """Give the base this many of the latest observations, stacked. Default: a stored base's own, or no stacking."""
    base_batched: bool | None = None
    """Whether the base accepts a batch of observations. Default: tested if it is a local neural network."""
    residual_keys: tuple[str, ...] | None = None
    """The entries of a dict observation that the residual reads. Default: all but images, or none with --features."""
    features: str | None = None
    """The name of a method of the base that gives features for the residual to read. Default: no features."""

    hidden: Annotated[tuple[int, ...] | None, WIDTHS] = None
    """The widths of every network's hidden layers. Default: 128 128 for auto, 256 256 256 for policy-decorator."""
    critics: Annotated[int | None, ENSEMBLE] = None
    """The number of critics. Default: 10 for resfit, and otherwise 2."""
    layer_norm: bool | None = None
    """Whether the critics have LayerNorm. Default: true for auto, dawn, resfit and rlpd."""
    critic_blocks: Annotated[int | None, NON_NEGATIVE, MAX_LAYERS] = None
    """Residual blocks in each critic, in place of the --hidden layers. Default: 2 for dawn, and otherwise 0."""
    critic_width: Annotated[int, POSITIVE, MAX_COUNT] = 512
    """The width of those blocks."""
    lora_rank: Annotated[int, NON_NEGATIVE, MAX_COUNT] = 8
    """The LoRA rank, for the methods that tune a copy of the base. With 0, all its weights are trained."""
    batch_size: Annotated[int | None, POSITIVE, MAX_BATCH] = None
    """Transitions per minibatch. Default: 128 for auto, 1,024 for policy-decorator."""
    gamma: Annotated[float | None, BELOW_ONE] = None
    """The discount factor per decision. Default: 0.99 for auto, 0.97 for policy-decorator."""
    n_steps: Annotated[int | None, POSITIVE, MAX_COUNT] = None
    """Decisions that a transition spans. Default: 5 for auto, 1 for policy-decorator."""
    tau: Annotated[float | None, POSITIVE, FRACTION] = None
    """The Polyak coefficient of the target networks. Default: 0.02 for auto, 0.01 for policy-decorator."""
    lr: Annotated[float | None, POSITIVE] = None
    """Adam's learning rate for the critics; the actor's scales with it. Default: 3e-4 for auto, and otherwise 1e-4."""
    initial_temperature: Annotated[float | None, POSITIVE] = None
    """SAC's initial temperature. Default: 0.01 for dawn, and otherwise 1."""
    hyperparameters: dict[str, object] = field(default_factory=dict)
    """Hyperparameters of the method that have no flag, as in '{"actor_lr": 1e-5}'. config.json lists them."""
    eval_every: Annotated[int, POSITIVE] = 50_000
    """Steps between evaluations."""
    eval_episodes: Annotated[int | None, NON_NEGATIVE, MAX_BATCH] = None
    """Episodes per evaluation. Default: 50, or 0 with --physical."""


TRAINING_COMMANDS = {"finetune": FinetuneSettings, "imitate": ImitateSettings, "decorate": DecorateSettings}


@dataclass(frozen=True, kw_only=True)
class ResumeSettings:
    """Continue a run from its last checkpoint."""

    run: Positional[Path]
    """The run directory."""
    steps: Annotated[int | None, NON_NEGATIVE, MAX_STEPS] = None
    """Extend the run to this many online steps, or decisions if it counts those. Default: its own budget."""
    env: str | None = None
    """The run's environment, if the run cannot create it by itself. Default: the stored one."""
    base: str | None = None
    """The run's base as `module:name`, if that is your own code. Default: the stored one."""


@dataclass(frozen=True, kw_only=True)
class RolloutSettings:
    episodes: Annotated[int, POSITIVE, MAX_BATCH] = 100
    """The number of episodes."""
    which: Literal["best", "last"] = "best"
    """The run's best policy, or its latest."""
    explore: bool = False
    """Sample actions, as during collection."""
    env: str | None = None
    """A Gymnasium id, `module:id` or `module:factory`. Default: the run's."""
    env_kwargs: dict[str, object] = field(default_factory=dict)
    """Keyword arguments for `gymnasium.make`, on top of the run's."""
    physical: bool = False
    """The environment is one real system: never copy it. A run that was given --physical implies this."""
    success_key: str | None = None
    """The key of `info` that reports success. Default: the earlier run's, or else `success` or `is_success`."""
    success_at: Literal["auto", "any", "last"] = "auto"
    """The step at which an episode must succeed. `auto` is the earlier run's, or else `last` for `is_success` alone."""
    base: str | None = None
    """The run's base as `module:name`, if that is your own code. Default: the stored one."""
    seed: Annotated[int, NON_NEGATIVE] = 0
    """Seeds the episodes, which differ from those that the run was trained or evaluated on."""


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(RolloutSettings):
    """Measure a run's policy on fresh episodes."""

    run: Positional[Path]
    """The run directory."""
    video: Path | None = None
    """Record the first episodes to this new .mp4 or .webm file, with any base on the left. Default: no video."""
    video_episodes: Annotated[int, POSITIVE] = 3
    """The number of episodes in the video."""


@dataclass(frozen=True, kw_only=True)
class CollectSettings(RolloutSettings):
    """Save a policy's episodes as a Minari dataset."""

    policy: Positional[str]
    """A run directory, or `random`."""
    out: Path
    """The dataset's directory. It must be new or empty."""
    steps: Annotated[int | None, POSITIVE, MAX_STEPS] = None
    """Collect whole episodes until they hold this many steps. Default: use --episodes."""


@dataclass(frozen=True, kw_only=True)
class InspectSettings:
    """Show a dataset's episodes, returns, ranges and endings, and whether it agrees with an environment."""

    dataset: Positional[tuple[str, ...]]
    """One or more files, directories or Minari ids."""
    columns: dict[str, str | list[str]] = field(default_factory=dict)
    """Maps roles to columns with nonstandard names, as in '{"observation": ["angle", "speed"], "action": "torque"}'."""
    env: str | None = None
    """A Gymnasium id, `module:id` or `module:factory`, to compare the dataset with. Default: no comparison."""
    env_kwargs: dict[str, object] = field(default_factory=dict)
    """Keyword arguments for `gymnasium.make`, or for the factory."""
    physical: bool = False
    """The environment is one real system: read its spaces, and neither reset nor step it."""
    plot: Path | None = None
    """Plot the dataset to this new PNG file. Default: no plot."""


@dataclass(frozen=True, kw_only=True)
class DemoSettings:
    """Log a noisy pendulum controller, pre-train on the log, and fine-tune. It takes a few minutes."""

    out: Path | None = None
    """The run directory. Default: a new one under runs/."""
    seed: Annotated[int, NON_NEGATIVE] = 0
    """Seeds every random number generator of the demo."""


@dataclass(frozen=True, kw_only=True)
class MethodsSettings:
    """List the methods of finetune and decorate, each with its paper."""


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    """Run a grid of runs, or what is left of it."""

    study: Positional[Path]
    """A TOML file with `command`, `[settings]` and `[grid]`."""
    out: Path | None = None
    """The study's directory. Default: the file's `out`, or else its name under runs/."""
    workers: Annotated[int | None, POSITIVE, MAX_COUNT] = None
    """Concurrent runs on this machine. Default: as many as fill its cores."""
    ray: str | None = None
    """Run on the Ray cluster at this address, or with `auto` on this machine's cluster. Default: run locally."""
    trust: tuple[str, ...] = ()
    """The `module:name` references in the study that may be imported. They are remembered for this file."""


@dataclass(frozen=True, kw_only=True)
class ReportSettings:
    """Compare runs on one HTML page, with its figures and a CSV beside it."""

    directories: Positional[Annotated[tuple[Path, ...], NON_EMPTY]]
    """Runs, or directories that hold runs at any depth."""
    out: Path = Path("report")
    """A new directory, or that of an earlier report."""


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    """Write a run's policy as ONNX and as a torch.export program."""

    run: Positional[Path]
    """The run directory."""
    which: Literal["best", "last"] = "best"
    """The run's best policy, or its latest."""
    out: Path | None = None
    """A new directory. Default: export/ in the run's."""
    base: str | None = None
    """The run's base as `module:name`, if that is your own code. Default: the stored one."""
