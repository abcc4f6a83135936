"""Records episodes as video, without a display."""

import io
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from torchrl_suf.core.arrays import to_numpy
from torchrl_suf.core.seeds import use_seed
from torchrl_suf.core.storage import write_atomically
from torchrl_suf.errors import InputError, format_exception, import_extra
from torchrl_suf.simulation.env_factory import EnvConfig
from torchrl_suf.simulation.episodes import Agent, EpisodeRunner

CODECS = {".mp4": "libx264", ".webm": "libvpx-vp9"}
TARGET_FPS = 30
HEADLESS_MUJOCO_ADVICE = (
    "Without a display, MuJoCo needs EGL (on Debian and Ubuntu: apt install libegl1 libgl1-mesa-dri), "
    "or libosmesa6 and MUJOCO_GL=osmesa"
)


class _FrameRecorder(gym.Wrapper):
    """Stores the frames of the latest episode as JPEG images, subsampled to about `TARGET_FPS`."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        render_fps = env.metadata.get("render_fps") or TARGET_FPS
        self._stride, self._step_count = max(1, round(render_fps / TARGET_FPS)), 0
        self.fps = render_fps / self._stride
        self.frames: list[bytes] = []

    def reset(self, **kwargs: Any) -> tuple[object, dict[str, object]]:
        result, self.frames, self._step_count = self.env.reset(**kwargs), [], 0
        self.capture_frame()
        return result

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, dict[str, object]]:
        result, self._step_count = self.env.step(action), self._step_count + 1
        if self._step_count % self._stride == 0:
            self.capture_frame()
        return result

    def capture_frame(self) -> None:
        pixels = to_numpy(self.env.render())
        image = Image.fromarray(pixels.reshape(pixels.shape[-3:]).astype(np.uint8)).convert("RGB")
        image.save(file := io.BytesIO(), "JPEG", quality=95)
        self.frames.append(file.getvalue())


def record_video(path: Path, env_config: EnvConfig, agents: Mapping[str, Agent], seeds: Sequence[int]) -> None:
    """Record one episode per seed, with the agents side by side. A shorter episode repeats its last frame.

    Args:
        path: A new `.mp4` or `.webm` file.
        env_config: The environment, which must support `render_mode="rgb_array"`.
        agents: The agents from left to right, by label.
        seeds: The seed of each episode.

    Raises:
        InputError: `path` is unusable, or the environment is physical or cannot render.
    """
    ffmpeg = import_extra("imageio_ffmpeg", "--video", "video")
    if path.suffix.lower() not in CODECS:
        raise InputError(f"--video {path} must end in {' or '.join(CODECS)}")
    if path.exists():
        raise InputError(f"{path} already exists and is never overwritten")
    if env_config.physical:
        raise InputError("--video runs additional episodes, so it is not supported on a physical system")
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
    env_config = env_config.with_kwargs(num_envs=1) if env_config.is_batched else env_config
    kwargs = env_config.kwargs | {"render_mode": "rgb_array"}
    if kwargs.get("render_backend") == "none":  # the ManiSkill presets disable rendering
        del kwargs["render_backend"]
    with replace(env_config, kwargs=kwargs).open() as env, tempfile.TemporaryDirectory() as directory:
        recorder, temporary_path = _create_recorder(env), Path(directory, f"video{path.suffix}")
        width, height = size = Image.open(io.BytesIO(recorder.frames[0])).size
        options = {"codec": CODECS[path.suffix.lower()], "macro_block_size": 2, "ffmpeg_log_level": "error"}
        writer = ffmpeg.write_frames(temporary_path, (len(agents) * width, height), fps=recorder.fps, **options)
        with closing(EpisodeRunner(replace(env_config, env_object=recorder), 1)) as runner, closing(writer):
            writer.send(None)
            for seed in seeds:
                clips = {name: _record_episode(runner, recorder, agent, seed) for name, agent in agents.items()}
                for index in range(max(map(len, clips.values()))):
                    frames = [_label_frame(clip[min(index, len(clip) - 1)], name, size) for name, clip in clips.items()]
                    writer.send(np.hstack(frames))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, temporary_path.read_bytes())


def _create_recorder(env: object) -> _FrameRecorder:
    """Wrap `env`, and verify that it renders by capturing one frame."""
    if not isinstance(env, gym.Env) or env.render_mode != "rgb_array":
        raise InputError('--video needs a single Gymnasium environment that supports render_mode="rgb_array"')
    recorder = _FrameRecorder(env)
    try:
        recorder.reset(seed=0)
    except Exception as error:
        advice = f". {HEADLESS_MUJOCO_ADVICE}" if hasattr(env.unwrapped, "mujoco_renderer") else ""
        raise InputError(f"the environment cannot render: {format_exception(error)}{advice}") from error
    return recorder


def _record_episode(runner: EpisodeRunner, recorder: _FrameRecorder, agent: Agent, seed: int) -> list[bytes]:
    with use_seed(seed):
        next(runner.run_episodes(agent, [seed]))
    recorder.capture_frame()  # subsampling may have skipped the last step
    return recorder.frames


def _label_frame(frame: bytes, label: str, size: tuple[int, int]) -> np.ndarray:
    image, font = ImageOps.pad(Image.open(io.BytesIO(frame)), size), ImageFont.load_default(max(10, size[1] // 22))
    ImageDraw.Draw(image).text((6, 4), label, "white", font, stroke_width=2, stroke_fill="black")
    return np.asarray(image)
