"""The built-in methods. One that differs from another only in its hyperparameters is a preset here."""

from torchrl_suf.methods.apl import APLOnCQL, APLOnTD3BC
from torchrl_suf.methods.bet import BehaviorTransformer
from torchrl_suf.methods.cal_ql import CalibratedSAC, CalQL
from torchrl_suf.methods.cloning import BehaviorCloningModel, MLPCloningModel
from torchrl_suf.methods.cql import CQL
from torchrl_suf.methods.diffusion import DiffusionPolicy
from torchrl_suf.methods.dipo import DIPO
from torchrl_suf.methods.ensemble_sac import EnsembleSAC
from torchrl_suf.methods.iql import IQL
from torchrl_suf.methods.jsrl import JSRL
from torchrl_suf.methods.optimal_transport import OptimalTransportDDPG
from torchrl_suf.methods.pex import PEX
from torchrl_suf.methods.presets import NO_BACKBONE, Backbone, DecorateMethod, FinetuneMethod
from torchrl_suf.methods.proto import PROTO
from torchrl_suf.methods.reach import Auto, AutoFromGaussian, Reach
from torchrl_suf.methods.resfit import ResFiT
from torchrl_suf.methods.residual_adapters import (
    ChunkAdapter,
    ClippedSumAdapter,
    NarrowedBoundAdapter,
    ResidualAdapter,
    RollInAdapter,
    TunedBaseAdapter,
)
from torchrl_suf.methods.residual_reach import ResidualReach
from torchrl_suf.methods.rot import ROT
from torchrl_suf.methods.sac import SAC
from torchrl_suf.methods.sung import SUNGOnCQL, SUNGOnTD3BC
from torchrl_suf.methods.td3 import TD3, TD3BC
from torchrl_suf.methods.xql import XQL

CLONING_MODELS: dict[str, type[BehaviorCloningModel]] = {
    "mlp": MLPCloningModel,
    "bet": BehaviorTransformer,
    "diffusion": DiffusionPolicy,
}

BACKBONES = {
    "iql": Backbone(IQL),
    "reach": Backbone(Reach, {"pretrain_steps": 30_000, "force_critic_layer_norm": True}),
    "td3bc": Backbone(TD3BC),
    "cql": Backbone(CQL, {"initial_temperature": 1.0}),
    "cal-ql": Backbone(CalQL, {"initial_temperature": 1.0}),
    "xql": Backbone(XQL, {"layer_norm": "critics"}),
    NO_BACKBONE: Backbone(
        None, {"warmup_steps": 5000, "warmup_action": "uniform", "offline_ratio": 0.0, "initial_temperature": 1.0}
    ),
}

_SUF, _ALGORITHMS_PAGE = "doi:10.1609/aaai.v38i11.29083", "docs/reference/algorithms.md"
_DECORATOR, _CAL_QL, _RLPD, _SAC = "arXiv:2412.13630", "arXiv:2303.05479", "arXiv:2302.02948", "arXiv:1812.05905"
_GAUSSIAN = ("iql", "cql", "cal-ql", "xql")
_UNCONSTRAINED = dict.fromkeys(_GAUSSIAN, SAC) | dict.fromkeys(("td3bc", "reach"), TD3)
_RAMP = {"actor_ramp_steps": 10_000}
_REDQ = {"critic_utd": 20.0, "critics": 10}

FINETUNE = {
    "auto": FinetuneMethod(
        "Short steps along the critics' action gradient: the safest",
        _ALGORITHMS_PAGE,
        {"reach": Auto, "td3bc": Auto} | dict.fromkeys(_GAUSSIAN, AutoFromGaussian),
    ),
    "suf": FinetuneMethod(
        "No constraint, many critic updates and few actor updates",
        _SUF,
        _UNCONSTRAINED,
        _RAMP | {"critic_utd": 20.0, "actor_utd": 1 / 4},
    ),
    "unconstrained": FinetuneMethod(
        "No constraint, and one update of each network per step", _SUF, _UNCONSTRAINED, _RAMP
    ),
    "constrained": FinetuneMethod(
        "The backbone's loss, continued online",
        _SUF,
        {name: backbone.offline for name, backbone in BACKBONES.items() if backbone.offline},
        _RAMP,
    ),
    "pex": FinetuneMethod("Q selects between the frozen policy and a new one", "arXiv:2302.00935", {"iql": PEX}),
    "proto": FinetuneMethod(
        "SAC with a KL penalty towards its Polyak average",
        "arXiv:2305.15669",
        dict.fromkeys(("xql", *_GAUSSIAN), PROTO),
    ),
    "apl": FinetuneMethod(
        "The constraint on all data, and none on recent steps",
        "arXiv:2303.07693",
        {"td3bc": APLOnTD3BC, "cql": APLOnCQL},
    ),
    "sung": FinetuneMethod(
        "Explores and constrains by a VAE's uncertainty", "arXiv:2306.07541", {"td3bc": SUNGOnTD3BC, "cql": SUNGOnCQL}
    ),
    "cal-ql": FinetuneMethod("CQL, with the return-to-go as a lower bound", _CAL_QL, {"cal-ql": CalQL, "cql": CalQL}),
    "wsrl": FinetuneMethod(
        "A warm-up, and then SAC without the dataset",
        "arXiv:2412.07762",
        {"cql": EnsembleSAC, "cal-ql": EnsembleSAC},
        {"warmup_steps": 5000, "offline_ratio": 0.0, "critic_utd": 4.0, "actor_lr": 1e-4}
        | {"critics": 10, "layer_norm": "all", "pretrain_steps": 250_000}
        | {"backup_entropy": False, "target_entropy_per_dimension": -1.0, "critic_reduction": "min"},
    ),
    "rlpd": FinetuneMethod(
        "REDQ with LayerNorm, and half of each minibatch from the dataset",
        _RLPD,
        {NO_BACKBONE: EnsembleSAC},
        _REDQ | {"layer_norm": "critics", "offline_ratio": 0.5},
    ),
    "redq": FinetuneMethod("SAC from scratch, with 10 critics", "arXiv:2101.05982", {NO_BACKBONE: EnsembleSAC}, _REDQ),
    "sac": FinetuneMethod("Soft actor-critic, from scratch", _SAC, dict.fromkeys((NO_BACKBONE, *_GAUSSIAN), SAC)),
    "td3": FinetuneMethod(
        "TD3, from scratch",
        "arXiv:1802.09477",
        {NO_BACKBONE: TD3, "td3bc": TD3},
        {"actor_utd": 1 / 2, "delay_critic_targets": True},
    ),
}

# The SAC of the Policy Decorator paper, which its baselines share.
_PAPER_SAC = {
    "separate_temperature_update": True,
    "max_grad_norm": 50,
    "clip_each_critic": True,
    "critic_head_gain": 0.01,
}
_POLICY_DECORATOR = _PAPER_SAC | {"warmup_action": "uniform"}
_UNBOUNDED = _POLICY_DECORATOR | {"bound": (1.0,), "horizon": 0}
_DAWN = {"warmup_steps": 20_000, "warmup_action": "zero", "horizon": 0, "initial_temperature": 0.01}

DECORATE = {
    "auto": DecorateMethod(
        "Short steps along the critics' action gradient, with a residual at each step",
        _ALGORITHMS_PAGE,
        ResidualReach,
        NarrowedBoundAdapter,
        dataset="optional",
    ),
    "policy-decorator": DecorateMethod(
        "SAC on a bounded residual, applied with rising probability", _DECORATOR, SAC, ChunkAdapter, _POLICY_DECORATOR
    ),
    "residual-rl": DecorateMethod(
        "SAC on a residual with no bound and no schedule", "arXiv:1812.03201", SAC, ChunkAdapter, _UNBOUNDED
    ),
    "dawn": DecorateMethod(
        "A warm-up of the base alone, and critics with LayerNorm",
        "arXiv:2602.10539",
        SAC,
        ChunkAdapter,
        _PAPER_SAC | _DAWN | {"layer_norm": "critics", "critic_blocks": 2},
    ),
    "resfit": DecorateMethod(
        "TD3 on a residual at each step", "arXiv:2509.19301", ResFiT, ClippedSumAdapter, dataset="optional"
    ),
    "jsrl": DecorateMethod(
        "The base starts each episode, for a decreasing number of steps",
        "arXiv:2204.02372",
        JSRL,
        RollInAdapter,
        _PAPER_SAC,
    ),
    "fish": DecorateMethod(
        "A residual that matches the demonstrations",
        "arXiv:2303.01497",
        OptimalTransportDDPG,
        ResidualAdapter,
        {"bound": (0.2,)},
        dataset="needed",
    ),
    "rot": DecorateMethod(
        "Tunes the base to match the demonstrations", "arXiv:2206.15469", ROT, TunedBaseAdapter, dataset="needed"
    ),
    "dipo": DecorateMethod(
        "Tunes a Diffusion Policy on improved actions", "arXiv:2305.13122", DIPO, TunedBaseAdapter, dataset="optional"
    ),
    "sac-lora": DecorateMethod("Tunes the base with SAC", _DECORATOR, SAC, TunedBaseAdapter, _PAPER_SAC),
    "rlpd": DecorateMethod(
        "sac-lora with LayerNorm, and half of each minibatch from the demonstrations",
        _RLPD,
        SAC,
        TunedBaseAdapter,
        _PAPER_SAC | {"layer_norm": "critics", "offline_ratio": 0.5},
        dataset="needed",
    ),
    "cal-ql": DecorateMethod(
        "sac-lora after Cal-QL of the critics", _CAL_QL, CalibratedSAC, TunedBaseAdapter, _PAPER_SAC, dataset="needed"
    ),
    "sac": DecorateMethod("SAC from scratch, with no base", _SAC, SAC, ChunkAdapter, _UNBOUNDED, takes_base=False),
}
