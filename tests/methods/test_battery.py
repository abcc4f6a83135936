"""What every method of `finetune` and `decorate` must do."""

import json

import numpy as np
import pytest
import torch
from builders import DEVICES, read_collected
from paths import TESTS
from residual_toys import biased_reach
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from toys import collect_rollout

from torchrl_suf import decorate, evaluate, finetune, imitate, load_policy, resume
from torchrl_suf.core.storage import load_state
from torchrl_suf.methods import list_methods
from torchrl_suf.trainers import Update, UpdateRatioHook

METHODS = list_methods()
CASES = [f"{command} {name}" for command, methods in METHODS.items() for name in methods]
CASES += ["finetune apl cql", "finetune sung cql"]
MACHINE = {"compile": False, "progress": False, "device": "cpu", "precision": "fp32"}
# The words in the names of the tensors that each update may change. It must change some with the first word.
OWNED_TENSORS = {
    "critic": ("qvalue_network", "value_network"),
    "actor": ("actor_network", "log_alpha", "reach.reach", "actor_updates", "ascents"),
    "temperature": ("log_alpha",),
    "vae": ("vae",),
}
PARAMETER_TRACES = TESTS / "parameter_traces.json"
# Scaled down to the length of these runs.
HYPERPARAMETERS = {
    "finetune apl": {"min_recent_rows": 4},
    "finetune sung": {"vae_width": 16},
    "decorate jsrl": {"steps_per_score": 64, "stage_steps": 1},
    "decorate auto": {"reach_doubling_steps": 200},
}
DELAYED_TARGETS = ("finetune apl", "finetune sung", "finetune td3")

SLOW = ("decorate dipo", "decorate sac-lora")  # for their bases
every_case = pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case in SLOW)) for case in CASES]
)
MAIN_CASES = ("finetune auto", "finetune suf", "decorate auto", "decorate policy-decorator")
every_case_mostly_slow = pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case not in MAIN_CASES)) for case in CASES]
)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Clones of a policy that mostly fails, each trained on first use."""
    directory, log = tmp_path_factory.mktemp("bases"), collect_rollout("Reach-v0", 800, biased_reach)

    def base(model, steps):
        if not (out := directory / f"{model}-{steps}").exists():
            sizes = {"width": 16, "steps": steps, "lr": 5e-3, "batch_size": 32}
            imitate(log, env="Reach-v0", model=model, out=out, eval_episodes=0, **sizes, **MACHINE)
        return out

    return base


@pytest.fixture
def start(case, bases, target_data, tmp_path):
    """Starts a run of the case: by default one of a few updates."""
    command, name, *backbone = case.split()
    method = METHODS[command][name]

    def run(out="run", base_steps=2, model=None, goal=0, **settings):
        common = {
            "method": name,
            "out": tmp_path / out,
            "hidden": (16,),
            "batch_size": 16,
            "eval_episodes": 2,
            "hyperparameters": HYPERPARAMETERS.get(f"{command} {name}", {}),
        } | MACHINE
        if command == "finetune":
            own = {"env": "Target-v0", "backbone": (*backbone, None)[0], "pretrain_steps": 4, "steps": 24}
            own |= {"warmup_steps": 11, "update_every": 2, "critic_utd": 1, "actor_utd": 1, "actor_ramp_steps": 0}
            return finetune(target_data, **common | own | settings)
        own = {"env": "Reach-v0", "decisions": 128, "envs": 4, "warmup": 32, "utd": 1 / 8, "pretrain_steps": 2}
        own |= {"critic_width": 32}
        own |= {"utd": 1 / 24, "batch_size": 4} if name == "dipo" else {}
        model = model or {"dipo": "diffusion", "sac-lora": "bet"}.get(name, "mlp")
        base = bases(model, base_steps) if method.takes_base else None
        dataset = () if method.dataset == "refused" else collect_demonstrations(goal)
        return decorate(base, dataset, **common | own | settings)

    return run


def collect_demonstrations(goal):
    log = collect_rollout("Reach-v0", 80, lambda point: (goal - point).clip(-1, 1))
    return log | {"rewards": np.linalg.norm(log["next_observations"] - goal, axis=1) < 0.15}


def load_trained_weights(run):
    return load_state(run.checkpoint)["phase"]["loss"]


def select_tensors(state):
    return {name: values for name, values in state.items() if torch.is_tensor(values)}


@every_case
def test_each_update_changes_only_its_own_networks(case, start, monkeypatch):
    own = (
        OWNED_TENSORS | {"actor": (*OWNED_TENSORS["actor"], "target_qvalue")}
        if case in DELAYED_TARGETS
        else OWNED_TENSORS
    )
    trainers, changed = {}, {}
    register, apply_gradient_step = UpdateRatioHook.register, Update.apply_gradient_step

    def record_register(hook, trainer):
        trainers.update({id(update): (name, trainer.loss_module) for name, update in hook.updates.items()})
        changed.update({name: set() for name in hook.updates})
        register(hook, trainer)

    def record_gradient_step(update, *args):
        name, module = trainers[id(update)]
        before = {key: values.clone() for key, values in select_tensors(module.state_dict()).items()}
        outputs = apply_gradient_step(update, *args)
        after = module.state_dict()
        changed[name] |= {key for key in before if not torch.allclose(before[key], after[key], 0, 0, equal_nan=True)}
        assert all(parameter.grad is None for parameter in module.parameters())
        return outputs

    monkeypatch.setattr(UpdateRatioHook, "register", record_register)
    monkeypatch.setattr(Update, "apply_gradient_step", record_gradient_step)
    start()
    changed.pop("imitation", None)  # of the base
    assert changed.keys() >= {"critic", "actor"}
    for name, keys in changed.items():
        assert any(OWNED_TENSORS[name][0] in key and "target_" not in key for key in keys)
        assert not [key for key in keys if key != "reach" and not any(word in key for word in own[name])]


@every_case
def test_parameter_trace_matches_the_recording(case, start, request):
    """A refactoring must not change what is learned. After a change that should, give `--record-traces`."""
    trace, before = [], []

    def flatten(optimizer, get_tensor):
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        return torch.cat([get_tensor(p).detach().double().flatten() for p in parameters if p.grad is not None])

    def record_step(optimizer, *_):
        values, gradients = flatten(optimizer, lambda p: p), flatten(optimizer, lambda p: p.grad)
        trace.append([float(f"{tensor.norm():.6g}") for tensor in (values, values - before.pop(), gradients)])

    start("unused", **{"steps" if case.startswith("finetune") else "decisions": 0})  # which trains any base
    with (
        register_optimizer_step_pre_hook(lambda optimizer, *_: before.append(flatten(optimizer, lambda p: p))),
        register_optimizer_step_post_hook(record_step),
    ):
        start()
    recorded = json.loads(PARAMETER_TRACES.read_text())
    if request.config.getoption("--record-traces"):
        lines = (f"{json.dumps(name)}: {json.dumps(steps)}" for name, steps in (recorded | {case: trace}).items())
        PARAMETER_TRACES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        pytest.skip("recorded")
    np.testing.assert_allclose(trace, recorded[case], rtol=5e-3)  # processors round differently


@every_case_mostly_slow
@pytest.mark.parametrize("device", DEVICES)
def test_seed_determines_the_run_with_or_without_resume(case, device, start):
    whole = start(device=device)
    budget, half, end = ("steps", 14, 24) if case.startswith("finetune") else ("decisions", 64, 128)
    part = resume(start("part", device=device, **{budget: half}), steps=end)
    torch.testing.assert_close(
        select_tensors(load_trained_weights(whole)),
        select_tensors(load_trained_weights(part)),
        rtol=0,
        atol=0,
        equal_nan=True,
    )
    assert torch.equal(read_collected(whole)["action"], read_collected(part)["action"])
    other = start("other", seed=1, **{budget: 2})
    assert not torch.equal(read_collected(other)["observation"][:2], read_collected(whole)["observation"][:2])


@every_case_mostly_slow
def test_load_policy_returns_the_evaluated_policy(start, monkeypatch):
    agents = []
    monkeypatch.setattr(
        "torchrl_suf.training.evaluator.Evaluator.evaluate_best", lambda _, phase: agents.append(phase.agent)
    )
    loaded, points = load_policy(start(), "last"), np.random.default_rng(0).uniform(-1, 1, (6, 2))

    def actions(policy):
        policy.reset()
        torch.manual_seed(0)
        return np.array([policy(point) for point in points])

    assert actions(loaded) == pytest.approx(actions(agents[-1]), abs=1e-6)


@every_case
@pytest.mark.slow
def test_compiled_equals_eager(case, start, request):
    if case == "decorate dipo":  # its updates hold nine passes of the U-Net: too much for Inductor in a test
        request.getfixturevalue("without_inductor")
    eager, compiled = start(), start("compiled", compile=True)
    assert set(compiled.summary["update_modes"].values()) == {"compiled"}
    torch.testing.assert_close(
        select_tensors(load_trained_weights(compiled)),
        select_tensors(load_trained_weights(eager)),
        rtol=1e-3,
        atol=2e-4,
        equal_nan=True,
    )


@every_case
@pytest.mark.slow
def test_method_learns_a_toy_task(case, start, bases, without_inductor):
    common = {"compile": True, "hidden": (32, 32), "batch_size": 64, "tau": 0.05, "eval_episodes": 20}
    if case.startswith("finetune"):
        rates = {"actor_lr": 3e-3, "critic_lr": 3e-3, "gamma": 0.5, "critic_utd": 1, "actor_utd": 1, "cql_weight": 0.1}
        run = start(**common, **rates, steps=1200, warmup_steps=50, update_every=10, initial_temperature=0.01)
        first, last = run.summary["initial_return"], evaluate(run, which="last", episodes=20)["return"]
        assert first < -3 and last > -1.5
        return
    rates = {"lr": 3e-3, "gamma": 0.8, "utd": 0.5, "initial_temperature": 0.01, "pretrain_steps": 100}
    own = {
        "decorate resfit": {"lr": 3e-2, "bound": 1, "utd": 1},
        "decorate policy-decorator": {"bound": 0.5, "horizon": 500},
        "decorate jsrl": {"decisions": 5000},
        "decorate dipo": {
            "decisions": 700,
            "warmup": 300,
            "eval_every": 200,
            "lr": 1e-2,
            "batch_size": 32,
            "compile": False,
            "model": "diffusion",
        },
    }.get(case, {"bound": 0.5} if case.split()[1] in ("auto", "dawn") else {})
    settings = {"base_steps": 400, "model": "mlp", "decisions": 3000, "warmup": 400} | common | rates | own
    if case in ("decorate fish", "decorate rot"):  # which see no reward, and only follow the demonstrations
        # With the critics' learning rate, FISH's actor saturates before they have learned anything.
        rates = {"hyperparameters": {"actor_lr": 1e-4}} if case == "decorate fish" else {"lr": 1e-3, "decisions": 8000}
        run = start(**settings | rates, bound=2, goal=-0.5)
        policy, point = load_policy(run, "last"), np.zeros(2)
        for _ in range(8):
            point = point + 0.5 * policy(point)
        assert point.max() < -0.3  # where the base settles at 0.2
        return
    run = start(**settings)
    if case == "decorate dipo":  # too slow to be trained to the end
        assert (
            evaluate(run, which="last", episodes=200)["return"]
            > evaluate(bases("diffusion", 400), episodes=200)["return"] + 1
        )
        return
    assert run.summary["initial_success"] < 0.6
    assert evaluate(run, which="last", episodes=50)["success"] > 0.8
