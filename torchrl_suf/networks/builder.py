"""Custom network factories, and the TensorDict module that TorchRL's losses require of an actor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import nn
from torchrl.modules import ProbabilisticActor, TanhNormal

from torchrl_suf.networks.actors import Actor, DeterministicActor

NetworkFactory = Callable[[int, int], nn.Module]


@dataclass(frozen=True)
class Networks:
    """Factories of custom networks.

    Each maps an input size and an output size to a new module. An omitted network is the default MLP.

    Attributes:
        actor: Takes the standardized observation. Tanh is applied to its actions afterward.
        critic: Takes the concatenated observation and action. The factory is called once per critic.
        value: IQL's state-value network.
    """

    actor: NetworkFactory | None = None
    critic: NetworkFactory | None = None
    value: NetworkFactory | None = None

    def get_custom_roles(self) -> list[str]:
        """Return the roles that have a custom factory."""
        return [role for role, factory in vars(self).items() if factory is not None]


def wrap_actor(actor: Actor, critic_keys: Sequence[str] = ("observation",)) -> TensorDictModuleBase:
    """Wrap `actor` as a TensorDict module that reads `observation` and writes `action`.

    A deterministic actor also receives the other `critic_keys`, because `TD3Loss` keeps only the actor's inputs.
    """
    if isinstance(actor, DeterministicActor):
        return TensorDictModule(actor, [key for key in critic_keys if key != "action"], ["action"])
    parameters = TensorDictModule(actor, ["observation"], ["loc", "scale"])
    return ProbabilisticActor(parameters, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True)
