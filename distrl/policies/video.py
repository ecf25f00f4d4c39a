"""Filming an env, into an MP4 or a GIF. Frames go to ffmpeg as they come."""

import contextlib
import os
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
_FAILED = "ffmpeg could not write the video: it stopped early. Check the disk's space."
_FORMATS = {
    # Players want this pixel format, and it wants even sides.
    ".mp4": (None, "yuv420p", "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -movflags +faststart -f mp4"),
    # A palette for each frame, since one for all would keep every frame in memory. Frames are
    # whole, since ffmpeg would take equal indices into two palettes for equal colours.
    ".gif": (
        "gif",
        "pal8",
        "-vf split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"
        " -gifflags 0 -f gif",
    ),
}


class Film:
    def __init__(self, file: Path, suffix: str) -> None:
        self._ffmpeg = extras.require("imageio_ffmpeg", "a video")
        self._imageio = extras.require("imageio", "a video").v2
        self._file, self._suffix, self._frames = file.absolute(), suffix, 0
        self._writer: Any = None

    def add(self, frame: Array, fps: float) -> None:
        if self._writer is None:
            self._writer, self._shape = self._start(float(fps)), frame.shape
        if frame.shape != self._shape:
            raise InputError(
                f"the env rendered a frame of {frame.shape} after one of {self._shape}. "
                "Keep one size."
            )
        try:
            self._writer.append_data(frame)
        except OSError:
            raise RunError(_FAILED) from None
        self._frames += 1

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def is_whole(self) -> bool:
        """imageio ignores ffmpeg's exit status, so a full disk shows only in the file."""
        try:
            frames, _ = self._ffmpeg.count_frames_and_secs(self._file)
        except RuntimeError:
            return False
        with self._file.open("rb") as file:
            file.seek(-2, os.SEEK_END)  # Part of a GIF's last frame counts as a frame.
            return frames >= self._frames and (self._suffix != ".gif" or file.read() == b"\0;")

    def _start(self, fps: float) -> Any:
        codec, pixels, options = _FORMATS[self._suffix]
        return self._imageio.get_writer(
            self._file,
            format="mp4",  # Picks ffmpeg for a GIF too: Pillow would keep every frame in memory.
            fps=min(fps, FASTEST_GIF) if self._suffix == ".gif" else fps,
            codec=codec,
            pixelformat=pixels,
            macro_block_size=1,
            ffmpeg_log_level="error",
            output_params=options.split(),
        )


@contextlib.contextmanager
def filming(file: Path) -> Iterator[Film]:
    """The file appears, whole, if the block succeeds."""
    files.require_suffix(file, tuple(_FORMATS), "a video")
    with files.replacing(file) as partial:
        with contextlib.closing(Film(partial, file.suffix.lower())) as film:
            yield film
        if not film.is_whole():
            raise RunError(_FAILED)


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
