"""A TorchRL script that runs IQL and then SAC. The lines marked `SUF` turn it into SUF.

python trainers/iql_then_suf.py --dataset hopper-medium.hdf5 --env Hopper-v5
"""

import torch
import tyro
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torch.optim import Adam
from torchrl.collectors import Collector
from torchrl.envs import DoubleToFloat, GymEnv, TransformedEnv
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import IQLLoss, SACLoss, SoftUpdate
from torchrl.trainers import Trainer

from torchrl_suf import load_dataset
from torchrl_suf.data import MixedReplayBuffer
from torchrl_suf.trainers import Update, UpdateRatioHook, hand_over


def main(dataset: str, env: str, pretrain_steps: int = 30_000, steps: int = 30_000, compile: bool = True) -> None:
    torch.manual_seed(0)
    environment = TransformedEnv(GymEnv(env), DoubleToFloat())
    environment.set_seed(0)
    spec = environment.action_spec_unbatched
    observation_size, action_size = environment.observation_spec["observation"].shape[-1], spec.shape[-1]

    def build_mlp(input_size, output_size):
        return MLP(input_size, output_size, num_cells=[256, 256], activation_class=nn.ReLU)

    def build_critics():
        return [
            ValueOperator(build_mlp(observation_size + action_size, 1), ["observation", "action"]) for _ in range(2)
        ]

    gaussian = nn.Sequential(build_mlp(observation_size, 2 * action_size), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(gaussian, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": spec.low, "high": spec.high},
    )
    data = load_dataset(dataset)
    margin = 1e-3 * (spec.high - spec.low)  # a tanh-Gaussian has no density on its bounds
    data["action"] = data["action"].clamp(spec.low + margin, spec.high - margin)
    buffer = MixedReplayBuffer(data, capacity=steps, offline_ratio=0.5, batch_size=256)  # SUF

    value = ValueOperator(build_mlp(observation_size, 1), ["observation"])
    iql = IQLLoss(actor, build_critics(), value, loss_function="l2", expectile=0.7, temperature=3.0)
    offline_update = Update(iql, Adam(iql.parameters(), lr=3e-4), targets=SoftUpdate(iql, tau=0.005))
    UpdateRatioHook({"iql": offline_update}, buffer, compile=compile).advance(pretrain_steps)  # or your own loop

    sac = SACLoss(actor, build_critics(), loss_function="l2", alpha_init=0.01)
    targets = SoftUpdate(sac, tau=0.005)
    hand_over(iql, sac)  # SUF: without it, SAC starts from untrained critics

    def actor_and_temperature_loss(batch):
        loss, metadata = sac.actor_loss(batch)
        return loss + sac.alpha_loss(metadata["log_prob"]).mean()

    critic_optimizer = Adam(sac.qvalue_network_params.parameters(), lr=3e-4)
    actor_optimizer = Adam([*actor.parameters(), sac.log_alpha], lr=3e-4)
    updates = {  # SUF
        "critic": Update(sac.qvalue_v2_loss, critic_optimizer, rate=20, targets=targets),
        "actor": Update(actor_and_temperature_loss, actor_optimizer, rate=1 / 4),
    }
    trainer = Trainer(
        collector=Collector(environment, actor, frames_per_batch=4, auto_register_policy_transforms=False),
        total_frames=steps,
        frame_skip=1,
        optim_steps_per_batch=0,
        loss_module=sac,
    )
    hook = UpdateRatioHook(updates, buffer, compile=compile)  # SUF
    hook.register(trainer)
    trainer.train()
    print(hook.counts, hook.modes)


if __name__ == "__main__":
    tyro.cli(main)
