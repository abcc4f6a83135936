"""The `evaluate` and `collect` commands, which run a policy outside training."""

import os
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from torchrl_suf.collectors.step_collector import require_finite
from torchrl_suf.commands.inputs import RuntimeObjects
from torchrl_suf.config.settings import CollectSettings, EvaluateSettings, RolloutSettings
from torchrl_suf.config.validation import create_settings
from torchrl_suf.core.arrays import map_leaves, stack
from torchrl_suf.core.seeds import Stream, derive_seed, use_seed
from torchrl_suf.core.signals import defer_signals
from torchrl_suf.core.spaces import Spaces
from torchrl_suf.data.formats.minari_writer import MinariWriter
from torchrl_suf.errors import InputError, TrainingError, describe_error, require_new_directory
from torchrl_suf.exporters.videos import record_video
from torchrl_suf.inference.algorithms import build_residual_controller
from torchrl_suf.inference.policy_loader import load_policy, open_base
from torchrl_suf.inference.stored_bases import find_base
from torchrl_suf.networks import Networks
from torchrl_suf.policies.modules import BasePolicy
from torchrl_suf.runs.directory import Run
from torchrl_suf.simulation.env_factory import EnvConfig
from torchrl_suf.simulation.episodes import (
    MAX_PARALLEL_EPISODES,
    Agent,
    Episode,
    EpisodeRunner,
    create_random_policy,
    summarize_episodes,
)
from torchrl_suf.simulation.infos import MAX_EPISODES_WITHOUT_SUCCESS_KEY

POLICY = "policy"


def evaluate(
    run: str | os.PathLike[str], *, networks: Networks | None = None, base: object = None, **keywords: object
) -> dict[str, float]:
    """Measure the policy of a run on episodes with seeds that the run has not used.

    Args:
        run: The run directory.
        networks: The custom networks that the run was trained with, if any.
        base: The base policy, if the run decorated a Python object.
        **keywords: The fields of `EvaluateSettings`.

    Returns:
        `episodes`, `return`, `return_std`, `episode_length` and, if the environment reports it, `success`.

    Raises:
        InputError: A setting is invalid, or the environment does not match the policy.
    """
    objects = RuntimeObjects.extract_from(keywords, networks=networks)
    settings = create_settings(EvaluateSettings, run=Path(run), **keywords)
    with objects.resources:
        env_config, agents = _load_agents(settings.run, settings, objects, base)
        if settings.video is not None:
            seeds = _derive_seeds(settings.seed, 0, min(settings.episodes, settings.video_episodes))
            record_video(settings.video, env_config, agents, seeds)
        agent, needs_key = agents[POLICY], bool(settings.success_key)
        with defer_signals():
            episodes = list(_run_episodes(env_config, agent, settings.seed, settings.episodes, needs_key=needs_key))
    scores = summarize_episodes(episodes)
    if env_config.ends_on_success or env_config.success.key is not None:  # failed episodes may omit the key
        scores.setdefault("success", 0.0)
    return {"episodes": len(episodes)} | scores


def collect(
    policy: str | os.PathLike[str], *, networks: Networks | None = None, base: object = None, **keywords: object
) -> Path:
    """Write the episodes of a policy as a Minari dataset.

    Args:
        policy: A run directory, or `"random"` for uniformly random actions.
        networks: The custom networks that the run was trained with, if any.
        base: The base policy, if the run decorated a Python object.
        **keywords: The fields of `CollectSettings`. `out` is required.

    Returns:
        The directory of the dataset.

    Raises:
        InputError: A setting is invalid, `out` is not empty, or the environment does not match the policy.
        TrainingError: The environment failed. The finished episodes are saved.
    """
    objects = RuntimeObjects.extract_from(keywords, networks=networks)
    settings = create_settings(CollectSettings, policy=os.fspath(policy), **keywords)
    require_new_directory(settings.out)
    with objects.resources:
        if policy != "random":
            env_config, agents = _load_agents(Path(settings.policy), settings, objects, base)
            agent = agents[POLICY]
        elif settings.env is None:
            raise InputError("a random policy needs --env")
        else:
            env_config = objects.open_env(settings, None)
            agent = create_random_policy(env_config, settings.seed)
        needs_key = bool(settings.success_key)
        write_episodes(settings.out, env_config, agent, settings.seed, settings.episodes, settings.steps, needs_key)
    return settings.out


def write_episodes(
    directory: Path,
    env_config: EnvConfig,
    agent: Agent,
    seed: int,
    episodes: int,
    steps: int | None = None,
    needs_key: bool = False,
) -> None:
    """Run `agent`, and append each finished episode to a new Minari dataset.

    Args:
        directory: The directory of the dataset.
        env_config: The environment.
        agent: The policy.
        seed: The seed from which those of the episodes are derived.
        episodes: The number of episodes.
        steps: If given, replaces `episodes`: whole episodes are written until they total this many steps.
        needs_key: Raise `InputError` if `info` never contains the success key.
    """
    with env_config.open() as env:
        Spaces.from_env(env)  # rejects spaces that `load_dataset` could not read
        writer = MinariWriter(directory, env, env_config.id if env_config.physical else None)
    episode_stream = _run_episodes(env_config, agent, seed, episodes, steps, record=True, needs_key=needs_key)
    try:
        with defer_signals(), closing(episode_stream):
            writer.write_episodes(map(_require_finite_observations, episode_stream))
    except (Exception, KeyboardInterrupt) as error:
        if not writer.episode_count:
            raise
        note = f"{writer.episode_count} finished episodes are saved in {directory}"
        if isinstance(error, KeyboardInterrupt):
            raise KeyboardInterrupt(f"stopped; {note}") from None
        if isinstance(error, OSError):
            raise OSError(error.errno, f"{error.strerror or error}; {note}") from error
        raise TrainingError(f"{describe_error(error)}; {note}") from error


def _require_finite_observations(episode: Episode) -> Episode:
    """One non-finite observation would make the whole dataset unreadable."""
    map_leaves(require_finite, stack(episode.observations))
    return episode


def _load_agents(
    path: Path, settings: RolloutSettings, objects: RuntimeObjects, base: object
) -> tuple[EnvConfig, dict[str, Agent]]:
    """Return the environment of the run at `path`, and its agents by name: `base` if it has one, then `POLICY`."""
    run = Run.open(path)
    config = run.read_config()
    if config.command == "decorate":
        base = open_base(find_base(run, config, base, may_import=True))
    policy = load_policy(run, settings.which, explore=settings.explore, networks=objects.networks, base=base)
    env_config = objects.open_env(config.inherit_env_settings(settings), config.env)
    spaces = env_config.read_metadata().spaces
    if not policy.spaces.is_compatible_with(spaces):
        raise InputError(f"{env_config.id} has other observations or actions than the policy of {path}")
    if policy.spaces.from_data and policy.module.scaling is not None:
        policy.module.scaling.set_env_bounds(spaces)
    if base is None:
        return env_config, {POLICY: policy}
    base_policy = BasePolicy(spaces, build_residual_controller(config.settings, spaces, base))
    return env_config, {"base": base_policy, POLICY: policy}


def _derive_seeds(seed: int, first_index: int, count: int) -> list[int]:
    return [derive_seed(seed, Stream.POST_TRAINING, index) for index in range(first_index, first_index + count)]


def _run_episodes(
    env_config: EnvConfig,
    agent: Agent,
    seed: int,
    episodes: int,
    steps: int | None = None,
    record: bool = False,
    needs_key: bool = False,
) -> Generator[Episode]:
    """Yield episodes as `write_episodes` describes. With `record`, they include their observations and actions."""
    remaining, episode_count = episodes if steps is None else steps, 0
    with closing(EpisodeRunner(env_config, remaining)) as runner, use_seed(derive_seed(seed, Stream.POST_TRAINING)):
        while remaining > 0:
            seeds = _derive_seeds(seed, episode_count, min(MAX_PARALLEL_EPISODES, remaining))
            for episode in runner.run_episodes(agent, seeds, record):
                yield episode
                remaining, episode_count = remaining - (1 if steps is None else len(episode.rewards)), episode_count + 1
                if remaining <= 0:
                    break
            is_check_due = remaining <= 0 or episode_count >= MAX_EPISODES_WITHOUT_SUCCESS_KEY
            if needs_key and is_check_due and runner.batched_env.success_key is None:
                found_keys = sorted(runner.batched_env.info_keys)
                raise InputError(env_config.success.describe_missing_key(episode_count, found_keys))
