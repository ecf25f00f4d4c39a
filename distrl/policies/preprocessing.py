"""What lies between the user's env and a policy: images, masks and the form of an action."""

import re
from typing import Any

import numpy as np

from distrl.arrays import MASK, Array
from distrl.config.settings import EnvSettings
from distrl.envs.spaces.codec import Codec
from distrl.errors import InputError
from distrl.redaction import masked


def given_mask(
    codec: Codec, observation: Any, mask: Any, stacked: bool = True, batched: bool = False
) -> Any:
    """The one that was given, or else the observation's own."""
    source = codec.mask_source
    if mask is not None or source is None:
        return mask
    if source != "observation":
        where = f"info['{MASK}']" if source == "info" else "env.action_masks()"
        raise InputError(f"this policy was trained with action masks. Pass action_mask={where}.")
    try:
        if stacked and codec.stack > 1:
            return np.asarray(observation[MASK])[:, -1] if batched else observation[MASK][-1]
        return observation[MASK]
    except (LookupError, TypeError, ValueError):
        raise InputError(f"the observation has no `{MASK}`. Give it as the env does.") from None


def for_env(codec: Codec, action: Array) -> Any:
    """From a batch of one."""
    if (actions := codec.actions).kind != "continuous":
        return actions.for_envs(action)[0]
    return np.asarray(actions.decode(action)[0])


def is_atari(settings: EnvSettings, codec: Codec) -> bool:
    """Told without the env, which a deployed policy may lack."""
    stacks_unasked = settings.frame_stack == "auto" and codec.stack > 1
    return stacks_unasked or bool(re.search("ale/|noframeskip", str(settings.id).lower()))


def image_steps(settings: EnvSettings, codec: Codec) -> dict[str, dict[str, Any]]:
    """For each image that distrl prepares: its `resize`, and whether it gets `grayscale`."""
    by_default, steps = is_atari(settings, codec), {}
    resizes = isinstance(settings.resize, tuple) or (settings.resize == "auto" and by_default)
    greys = settings.grayscale is True or (settings.grayscale == "auto" and by_default)
    for part in codec.parts:
        if part.kind == "image" and (resizes or greys):
            steps[part.key] = {"resize": part.shape[1:] if resizes else None, "grayscale": greys}
    return steps


def preprocessing(settings: EnvSettings, codec: Codec) -> list[str]:
    """What lies between the user's env and the network, in order, as sentences."""
    steps = []
    if is_atari(settings, codec):
        steps.append(
            "Repeat each action for 4 frames, and take the brighter of the last two at each pixel."
        )
    if wrappers := masked(settings.wrappers, settings.not_secret, "env.wrappers")[0]:
        steps.append(f"Apply these Gymnasium wrappers, in order: {wrappers}.")
    for key, image in image_steps(settings, codec).items():
        if image["grayscale"]:
            steps.append(
                f"Turn `{key}` grey: 0.299 R + 0.587 G + 0.114 B, as cv2.COLOR_RGB2GRAY does."
            )
        if size := image["resize"]:
            steps.append(
                f"Resize `{key}` to a height of {size[0]} and a width of {size[1]}, by averaging "
                "areas, as cv2.INTER_AREA does. Do not scale its values."
            )
    if codec.stack > 1:
        steps.append(
            f"Stack the last {codec.stack} observations, oldest first, on the second axis. "
            "At an episode's start, repeat its first. A mask is not stacked."
        )
    return steps
