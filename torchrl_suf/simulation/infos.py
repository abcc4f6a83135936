"""Reads success, operator interventions and the executed action from a step's `info`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from torchrl_suf.core.arrays import to_numpy

EXECUTED_ACTION_KEY = "executed_action"  # set if a safety filter or an operator changed the action
INTERVENTION_KEY = "is_intervention"
LAST_STEP_SUCCESS_KEY = "is_success"  # Gymnasium-Robotics and Stable-Baselines3 read it at an episode's last step
DEFAULT_SUCCESS_KEYS = ("success", LAST_STEP_SUCCESS_KEY)
MAX_EPISODES_WITHOUT_SUCCESS_KEY = 48  # an environment may set it only on success, which may be rare

type Info = Mapping[str, object]


@dataclass(frozen=True)
class SuccessRule:
    """Specifies how an episode's success is read from `info`.

    Attributes:
        key: The `info` key, or `None` to try `DEFAULT_SUCCESS_KEYS`.
        at: Whether success at `"any"` step counts or only at the `"last"`. `"auto"` is `"last"` for `is_success` only.
    """

    key: str | None = None
    at: Literal["auto", "any", "last"] = "auto"

    @property
    def keys(self) -> tuple[str, ...]:
        """The candidate success keys, in order of precedence."""
        return DEFAULT_SUCCESS_KEYS if self.key is None else (self.key,)

    @property
    def info_keys(self) -> tuple[str, ...]:
        """All keys that are read from `info`."""
        return (*self.keys, INTERVENTION_KEY, EXECUTED_ACTION_KEY)

    def uses_last_step(self, found_key: str | None) -> bool:
        """Return whether only the last step counts, given the success key that was found in `info`."""
        return self.at == "last" or (self.at == "auto" and (found_key or self.key) == LAST_STEP_SUCCESS_KEY)

    def describe_missing_key(self, episode_count: int, found_keys: Sequence[str]) -> str:
        """Return the error message for a success key that is absent from `episode_count` episodes."""
        expected = " or ".join(f'info["{key}"]' for key in self.keys)
        return (
            f"the environment gave no {expected} in {episode_count} episodes; its info has "
            f"{', '.join(found_keys) or 'no keys'}. Start again with --success-key, and set that key at every step"
        )


def split_infos(infos: Info | Sequence[Info], env_indices: Sequence[int], keys: Sequence[str]) -> list[Info]:
    """Return the `info` of each sub-environment, from a dict of masked arrays (only `keys`) or a list of dicts."""
    if not isinstance(infos, Mapping):
        return [infos[index] for index in env_indices]
    columns = {key: to_numpy(infos[key]) for key in keys if key in infos}
    masks = {key: to_numpy(infos[f"_{key}"]) for key in columns if f"_{key}" in infos}
    return [
        {
            key: values[index] if values.ndim else values.item()
            for key, values in columns.items()
            if key not in masks or masks[key][index]
        }
        for index in env_indices
    ]
