"""Filming an env, into an MP4 or a GIF. Frames go to ffmpeg as they come."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from distrl.arrays import Array
from distrl.config import extras
from distrl.errors import InputError, RunError
from distrl.storage import files

USUAL_FPS = 30
FASTEST_GIF = 50
"""Browsers play a GIF that is faster than this at a tenth of the speed."""
_FORMATS = {
    # Players want this pixel format, and it wants even sides.
    ".mp4": "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -pix_fmt yuv420p -movflags +faststart -f mp4",
    # A palette for each frame, since one for all would keep every frame in memory. Frames are
    # whole, since ffmpeg would take equal indices into two palettes for equal colours.
    ".gif": "-vf split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"
    " -gifflags 0 -f gif",
}


class Film:
    def __init__(self, program: str, suffix: str, file: Path, errors: Any) -> None:
        self._program, self._suffix, self._file, self._errors = program, suffix, file, errors
        self._process: subprocess.Popen[bytes] | None = None
        self._shape: tuple[int, ...] = ()

    def add(self, frame: Array, fps: float) -> None:
        if self._process is None:
            self._process, self._shape = self._start(frame, fps), frame.shape
        if frame.shape != self._shape:
            raise InputError(
                f"the env rendered a frame of {frame.shape} after one of {self._shape}. "
                "Keep one size."
            )
        assert self._process.stdin is not None
        try:
            self._process.stdin.write(frame.tobytes())
        except BrokenPipeError:
            self.finish()

    def finish(self) -> None:
        assert self._process is not None
        self._process.communicate()
        if self._process.returncode:
            self._errors.seek(0)
            cause = self._errors.read().decode(errors="replace").strip()[-300:]
            raise RunError(f"ffmpeg could not write the video: {cause}")

    def abandon(self) -> None:
        if self._process is not None and self._process.returncode is None:
            self._process.kill()
            self._process.communicate()

    def _start(self, frame: Array, fps: float) -> subprocess.Popen[bytes]:
        fps = min(fps, FASTEST_GIF) if self._suffix == ".gif" else fps
        height, width, _ = frame.shape
        source = f"-loglevel error -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {fps} -i -"
        words = [*source.split(), *_FORMATS[self._suffix].split(), "-y", f"file:{self._file}"]
        return subprocess.Popen([self._program, *words], stdin=subprocess.PIPE, stderr=self._errors)


@contextlib.contextmanager
def filming(file: Path) -> Iterator[Film]:
    """The file appears, whole, if the block succeeds."""
    files.require_suffix(file, tuple(_FORMATS), "a video")
    program = extras.require("imageio_ffmpeg", "video", "a video").get_ffmpeg_exe()
    with files.replacing(file) as partial, tempfile.TemporaryFile() as errors:
        film = Film(program, file.suffix.lower(), partial, errors)
        try:
            yield film
            film.finish()
        finally:
            film.abandon()


class Filmed(gym.Wrapper[Any, Any, Any, Any]):
    """Adds a frame after each reset and each step."""

    def __init__(self, env: gym.Env[Any, Any], film: Film) -> None:
        super().__init__(env)
        self._film = film

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(**options)
        self._shoot()
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        self._shoot()
        return result

    def _shoot(self) -> None:
        try:
            frame = np.asarray(self.env.render())
        except NotImplementedError:
            frame = np.asarray(None)
        if frame.dtype.kind == "f" and frame.size and frame.max() <= 1:
            frame = frame * 255
        if frame.ndim == 2:
            frame = frame[..., None].repeat(3, axis=2)
        if frame.ndim != 3 or frame.shape[2] not in (3, 4):
            raise InputError(
                "the env's render() gave no picture. With render_mode='rgb_array', make it return "
                "an array of [height, width, 3]."
            )
        fps = self.metadata.get("render_fps") or USUAL_FPS
        self._film.add(frame[..., :3].astype(np.uint8), fps)
