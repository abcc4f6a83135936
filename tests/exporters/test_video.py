import os
import subprocess
import sys
from typing import ClassVar

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
from toys import collect_rollout

from torchrl_suf import decorate, evaluate, finetune
from torchrl_suf.core.storage import load_state, save_state
from torchrl_suf.errors import InputError

CPU_SETTINGS = {"compile": False, "progress": False, "device": "cpu", "precision": "fp32", "eval_episodes": 0}


class BrightnessEnv(gym.Env):
    """Each action increases the brightness of the frame, and an episode terminates at 200."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.brightness = 0.0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.brightness += 100 * action[0]
        return np.zeros(1, np.float32), -1.0, self.brightness > 199, False, {}

    def render(self):
        return np.full((64, 48, 3), self.brightness, np.uint8)


def read_frames(path):
    reader = imageio_ffmpeg.read_frames(path)
    width, height = next(reader)["size"]
    return np.array([np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader])


def compute_constant_action(observation):
    return np.float32([0.5])


@pytest.fixture
def decorated_run(tmp_path):
    """A run whose residual doubles the base's action."""
    run = decorate(compute_constant_action, env=BrightnessEnv, bound=0.5, steps=0, out=tmp_path / "run", **CPU_SETTINGS)
    state = load_state(run.checkpoint)
    state["policies"]["best"]["actor.network.head.bias"].fill_(50)
    save_state(run.checkpoint, state)
    return run


@pytest.mark.parametrize("name", ["video.mp4", "-video.webm"])
def test_video_shows_the_base_left_of_the_policy(name, decorated_run, tmp_path):
    settings = {"env": BrightnessEnv, "base": compute_constant_action, "episodes": 2}
    assert evaluate(decorated_run, video=tmp_path / name, **settings) == evaluate(decorated_run, **settings)
    left, right = read_frames(tmp_path / name)[:, 50, [20, 76], 0].T
    assert left == pytest.approx([0, 50, 100, 150, 200, 200] * 2, abs=4)
    assert right == pytest.approx([0, 100, 200, 200, 200, 200] * 2, abs=4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"video": "video.avi"}, "must end in"),
        ({"video": "old.mp4"}, "never overwritten"),
        ({"physical": True}, "physical"),
        ({"env": BrightnessEnv()}, "render_mode"),
    ],
)
def test_video_rejects_invalid_settings(settings, message, decorated_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.mp4").touch()
    with pytest.raises(InputError, match=message):
        evaluate(
            decorated_run, **{"env": BrightnessEnv, "base": compute_constant_action, "video": "video.mp4"} | settings
        )


@pytest.mark.slow
@pytest.mark.parametrize("env", ["Pendulum-v1", "Hopper-v5"])
def test_headless_video_renders_or_names_the_missing_packages(env, quick, tmp_path):
    run = finetune(**quick | {"dataset": collect_rollout(env, 50), "env": env, "env_kwargs": {"max_episode_steps": 12}})
    flags = ["--episodes", "1", "--video", tmp_path / "video.mp4"]
    command = [sys.executable, "-m", "torchrl_suf", "evaluate", run, *flags]
    headless_variables = {name: value for name, value in os.environ.items() if name not in ("DISPLAY", "MUJOCO_GL")}
    result = subprocess.run(command, env=headless_variables, capture_output=True, text=True)
    if env == "Hopper-v5" and result.returncode == 2:
        assert "apt install libegl1" in result.stderr
        return
    frames = read_frames(tmp_path / "video.mp4")[:, 60:].astype(float)
    assert frames[0].std() > 10 and abs(frames[-1] - frames[0]).max() > 30
