"""What a name under `--method` or `--backbone` stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torchrl_suf.methods.algorithm import Algorithm
from torchrl_suf.methods.residual_adapters import ClippedSumAdapter, ResidualAdapter

NO_BACKBONE = "none"


@dataclass(frozen=True)
class Backbone:
    """An offline algorithm, and the defaults that it sets for itself and for the online algorithm."""

    offline: type[Algorithm] | None
    defaults: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class FinetuneMethod:
    """A method of `finetune`.

    Attributes:
        summary: Its line in `torchrl-suf methods`.
        paper: Its source.
        online: The algorithm for each backbone that it can continue. The first backbone is the default.
        defaults: Overrides the defaults of the algorithm's config, by field name.
    """

    summary: str
    paper: str
    online: Mapping[str, type[Algorithm]]
    defaults: Mapping[str, object] = field(default_factory=dict)

    @property
    def default_backbone(self) -> str:
        return next(iter(self.online))


@dataclass(frozen=True)
class DecorateMethod:
    """A method of `decorate`.

    Attributes:
        summary: Its line in `torchrl-suf methods`.
        paper: Its source.
        algorithm: The algorithm that learns.
        adapter: How its actor's output becomes an action.
        defaults: Overrides the defaults of the algorithm's config, by field name.
        dataset: Whether it learns from demonstrations.
        takes_base: If not, the residual is added to the midpoint of the action range.
    """

    summary: str
    paper: str
    algorithm: type[Algorithm]
    adapter: type[ResidualAdapter]
    defaults: Mapping[str, object] = field(default_factory=dict)
    dataset: Literal["refused", "optional", "needed"] = "refused"
    takes_base: bool = True


@dataclass(frozen=True)
class Method:
    """One algorithm as a method of both `finetune` and `decorate`, with the defaults of its config.

    Attributes:
        summary: Its line in `torchrl-suf methods`.
        paper: Its source.
        algorithm: The algorithm that learns online.
        backbones: The backbones that it can continue under `finetune`. The first is the default.
        adapter: How its actor's output becomes an action under `decorate`.
    """

    summary: str
    paper: str
    algorithm: type[Algorithm]
    backbones: Sequence[str]
    adapter: type[ResidualAdapter] = ClippedSumAdapter
