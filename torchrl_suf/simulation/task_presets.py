"""Per-task defaults for `imitate` and `decorate`, from Tables 2 and 8 of the Policy Decorator paper."""

import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torchrl_suf.simulation.env_factory import EnvConfig


class RecordedTimeLimit(int):
    """A `max_episode_steps` read from a dataset. A preset overrides it, unlike a value that the user sets."""


class Exploration(NamedTuple):
    """The residual bound and the horizon of the exploration schedule."""

    bound: float
    horizon: int


@dataclass(frozen=True)
class Preset:
    """Default environment arguments and exploration settings for one task."""

    env_kwargs: dict[str, object] = field(default_factory=dict)
    single: Exploration = field(default=Exploration(0.1, 100_000))  # for Behavior Transformer bases
    chunked: Exploration | None = None  # for Diffusion Policy bases, if the paper reports values

    def apply_to(self, config: EnvConfig) -> EnvConfig:
        """Return `config` with this preset's `env_kwargs` as defaults."""
        recorded_keys = {key for key, value in config.kwargs.items() if isinstance(value, RecordedTimeLimit)}
        overrides = {key: value for key, value in self.env_kwargs.items() if key in recorded_keys}
        return replace(config, kwargs=self.env_kwargs | config.kwargs | overrides)

    def get_exploration(self, chunk_length: int) -> Exploration:
        """Return the exploration settings for a base that outputs `chunk_length` actions per call."""
        return self.chunked if chunk_length > 1 and self.chunked is not None else self.single


def _build_preset(control_mode: str, *explorations: Exploration) -> Preset:
    """Return the preset of a ManiSkill task."""
    kwargs = {"max_episode_steps": 200, "obs_mode": "state", "render_backend": "none", "control_mode": control_mode}
    return Preset(kwargs, *explorations)


PRESETS = {
    "AdroitHandDoor": Preset({"max_episode_steps": 300}, Exploration(0.3, 100_000)),
    "AdroitHandPen": Preset({"max_episode_steps": 200}, Exploration(0.3, 100_000), Exploration(0.2, 100_000)),
    "AdroitHandHammer": Preset({"max_episode_steps": 400}, Exploration(0.3, 100_000), Exploration(0.1, 100_000)),
    "AdroitHandRelocate": Preset({"max_episode_steps": 400}, Exploration(0.2, 100_000), Exploration(0.1, 300_000)),
    "StackCube": _build_preset("pd_ee_delta_pos", Exploration(0.03, 1_000_000)),
    "PegInsertionSide": _build_preset("pd_ee_delta_pose", Exploration(0.3, 8_000_000), Exploration(0.1, 30_000)),
    "TurnFaucet": _build_preset("pd_ee_delta_pose", Exploration(0.2, 500_000), Exploration(0.1, 100_000)),
    # ManiSkill 3 has no PushChair. This is the most similar mobile-robot task, with PushChair's values.
    "OpenCabinetDrawer": _build_preset("pd_joint_delta_pos", Exploration(0.2, 4_000_000), Exploration(0.2, 300_000)),
    "PushCube": _build_preset("pd_ee_delta_pos"),  # not in the paper
}


def get_task_preset(config: EnvConfig) -> Preset:
    """Return the preset for `config.id`, ignoring its module, version and `Sparse` suffix, or the default preset."""
    return PRESETS.get(re.sub(r"^.*:|(Sparse)?-v\d+$", "", config.id), Preset())
