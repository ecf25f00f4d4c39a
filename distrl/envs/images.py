"""Resizing and greying the images in an env's observations."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from distrl.arrays import Array
from distrl.envs.spaces.parts import Channels, converted
from distrl.envs.spaces.reading import image_channels, leaves
from distrl.errors import InputError


class PrepareImages(gym.ObservationWrapper[Any, Any, Any]):
    """Converts every image, however deep in a Dict or Tuple. Each keeps its layout and type."""

    def __init__(
        self, env: gym.Env[Any, Any], size: tuple[int, int] | None, grayscale: bool, layout: str
    ) -> None:
        super().__init__(env)
        self._size, self._grayscale, self._layout = size, grayscale, layout
        if not any(image_channels(leaf, layout) for _, leaf in leaves(env.observation_space)):
            raise InputError(
                f"env.resize and env.grayscale need an image, and observation_space is "
                f"{env.observation_space}. Remove them, or set env.image_layout."
            )
        self.observation_space = self._space(env.observation_space)

    def observation(self, observation: Any) -> Any:
        return self._convert(observation, self.env.observation_space)

    def _convert(self, value: Any, space: spaces.Space[Any]) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: self._convert(value[key], inner) for key, inner in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(map(self._convert, value, space.spaces))
        channels = image_channels(space, self._layout)
        if channels is None:
            return value
        if np.shape(value) != space.shape:
            raise InputError(
                f"an image has shape {np.shape(value)}, and its space has {space.shape}. "
                "Make them agree."
            )
        return self._image(converted(np.asarray(value), space.dtype, "an image"), channels)

    def _space(self, space: spaces.Space[Any]) -> spaces.Space[Any]:
        if isinstance(space, spaces.Dict):
            return spaces.Dict({key: self._space(inner) for key, inner in space.items()})
        if isinstance(space, spaces.Tuple):
            return spaces.Tuple(map(self._space, space.spaces))
        channels = image_channels(space, self._layout)
        if channels is None:
            return space
        image = self._image(np.zeros(space.shape or (), space.dtype), channels)
        low, high = (space.low.min(), space.high.max()) if isinstance(space, spaces.Box) else (0, 1)
        return spaces.Box(
            np.full_like(image, low), np.full_like(image, high), dtype=image.dtype.type
        )

    def _image(self, image: Array, channels: Channels) -> Array:
        return prepared(image, channels, self._size, self._grayscale)


def prepared(
    image: Array, channels: Channels, size: tuple[int, int] | None, grayscale: bool
) -> Array:
    """An image with a channel axis keeps it, also when it is grey."""
    import cv2

    cv2.setNumThreads(1)
    pixels = np.moveaxis(image, 0, -1) if channels == "first" else np.atleast_3d(image)
    pixels = np.ascontiguousarray(pixels, np.uint8 if image.dtype == np.uint8 else np.float32)
    if grayscale and pixels.shape[2] != 1:
        if pixels.shape[2] != 3:
            raise InputError(
                f"env.grayscale needs RGB images, and these have {pixels.shape[2]} channels. "
                "Set env.grayscale=false."
            )
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
    if size is not None:
        # OpenCV averages areas over four channels at most.
        groups = [pixels[..., first : first + 4] for first in range(0, pixels.shape[2], 4)]
        pixels = np.dstack(
            [cv2.resize(one, size[::-1], interpolation=cv2.INTER_AREA) for one in groups]
        )
    if image.dtype.kind != "f" and pixels.dtype.kind == "f":
        pixels = pixels.round()
    pixels = pixels.astype(image.dtype, copy=False)
    if channels == "none":
        return pixels[..., 0]
    return np.moveaxis(pixels, -1, 0) if channels == "first" else pixels
