"""Reads the time limit that an environment enforces. `spec` is unreliable: `make_vec` keeps the registered limit."""

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

LIMIT_ATTRIBUTE = "_max_episode_steps"  # of Gymnasium's `TimeLimit`, and of ManiSkill's


def get_time_limit(env: gym.Env | VectorEnv) -> int | None:
    """Return the time limit, or `None` if there is none or it differs between sub-environments."""
    if not isinstance(env, VectorEnv):
        outer = getattr(env, LIMIT_ATTRIBUTE, None)
        inner = get_time_limit(env.env) if isinstance(env, gym.Wrapper) else None
        return min((int(limit) for limit in (outer, inner) if limit), default=None)
    vector = env.unwrapped
    if isinstance(vector, SyncVectorEnv):
        limits = set(map(get_time_limit, vector.envs))
    elif isinstance(vector, AsyncVectorEnv) and all(vector.call("has_wrapper_attr", LIMIT_ATTRIBUTE)):
        limits = set(vector.get_attr(LIMIT_ATTRIBUTE))
    else:
        limits = {getattr(vector, "max_episode_steps", None)}
    return limits.pop() if len(limits) == 1 else None
