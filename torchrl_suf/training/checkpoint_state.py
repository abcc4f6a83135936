"""The base class of the dataclasses that a checkpoint stores."""

from dataclasses import dataclass, fields

from torchrl_suf.core.storage import StateDict


@dataclass
class CheckpointState:
    """Stores each public field under its `metadata["key"]`, or else its name. The keys are the checkpoint format."""

    def state_dict(self) -> StateDict:
        return {key: getattr(self, name) for key, name in self._get_field_names().items()}

    def load_state_dict(self, state: StateDict) -> None:
        """A field that an older checkpoint lacks keeps its value."""
        for key, value in state.items():
            setattr(self, self._get_field_names()[key], value)

    def _get_field_names(self) -> dict[str, str]:
        return {
            item.metadata.get("key", item.name): item.name for item in fields(self) if not item.name.startswith("_")
        }
