"""Networks and densities computed without the code under test."""

import torch
from builders import build_algorithm, make_transitions
from torch.distributions import Normal


def forward(parameters, x):
    weights = [values for key, values in parameters.items(True, True) if key[-1] != "noise"]
    for weight, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = (x @ weight.T + bias).relu()
    return x @ weights[-2].T + weights[-1]


def compute_critic_values(parameters, observation, action):
    return torch.stack([forward(one, torch.cat([observation, action], -1))[..., 0] for one in parameters.unbind(0)])


def compute_gaussian(loss, observation):
    loc, log_std = forward(loss.actor_network_params, observation).chunk(2, -1)
    return Normal(loc, log_std.clamp(-5, 2).exp())


def compute_log_density(normal, before_tanh):
    return (normal.log_prob(before_tanh) - (1 - before_tanh.double().tanh() ** 2).log().float()).sum(-1)


def sample_action(loss, observation):
    normal = compute_gaussian(loss, observation)
    before_tanh = normal.rsample()
    return before_tanh.tanh(), compute_log_density(normal, before_tanh)


def build_perturbed_algorithm(algorithm_class, **settings):
    built = build_algorithm(algorithm_class, **settings)
    for parameter in built.loss.parameters():
        parameter.data.add_(0.2 * torch.randn_like(parameter))
    return built, built.loss, make_transitions()
