"""What is likely a mistake in an env or its settings, though it does not stop a run."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from distrl.arrays import Array, Observation
from distrl.envs.infos import metric_name
from distrl.envs.source import EnvSource
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.parts import Part
from distrl.errors import InputError, did_you_mean

SMALLEST_PICTURE = 36
"""The network standardises a smaller image, so the bounds of that do not matter."""
_MEANT = {
    **dict.fromkeys(("yes", "on", "true"), "true"),
    **dict.fromkeys(("no", "off", "false"), "false"),
    **dict.fromkeys(("none", "nil", "null"), "null"),
}


def on_arguments(source: EnvSource) -> list[str]:
    """Words that other languages read as values, and YAML 1.2 as text.

    Where the parameter's default shows that no text is meant, a new run is refused.
    """
    defaults = {f"env.kwargs.{key}": value for key, value in source.defaults.items()}
    given = source.settings.kwargs
    wrappers = [one for one in source.settings.wrappers if not isinstance(one, str)]
    notes = []
    for name, text in (*_texts(given, "env.kwargs"), *_texts(wrappers, "env.wrappers")):
        meant = _MEANT.get(text.lower())
        if re.fullmatch(r"\([-\d., ]+\)", text):
            meant = f"[{text[1:-1].replace(' ', '').rstrip(',')}]"
        if not meant or isinstance(default := defaults.get(name, ...), str):
            continue
        is_no_text = isinstance(default, int | float | tuple | list)
        is_no_text |= default is None and text == "None"
        if is_no_text and source.earlier is None:
            raise InputError(
                f"{name} is the text {text!r}, and that parameter's default is {default!r}. Write "
                f"{meant}, without quotes."
            )
        notes.append(
            f"{name} reaches the env as the text {text!r}. Unless text is meant, write {meant}"
            f"{', without quotes' * (text.lower() == meant)}."
        )
    return notes


def on_normalizers(names: list[str], are_kept: bool) -> list[str]:
    if not names:
        return []
    if are_kept:
        return [
            f"The policy began its training under {' and '.join(names)}, so that stays on, though "
            "its statistics are not saved. A new run does without: distrl standardises "
            "observations and scales rewards itself."
        ]
    return [
        f"distrl standardises observations and scales rewards itself, so it bypasses "
        f"{' and '.join(names)}, with any clip that follows. The policy takes raw observations, "
        "and scores are in the env's own reward. Remove these wrappers, also where you use the "
        "policy."
    ]


def on_summed_info(summed: list[str], seen: list[str]) -> list[str]:
    """A key may come only with rare events, so one that is missing proves nothing by itself."""
    hints = {key: did_you_mean(key, seen) for key in summed if metric_name(key) not in seen}
    return [
        f"env.summed_info names {key}, which the env's info has not held so far.{hint}"
        for key, hint in hints.items()
        if hint
    ]


def on_values(codec: Codec, frames: Observation) -> list[str]:
    """`frames` are consecutive, and have not been rounded to float32."""
    notes = []
    for part in codec.parts:
        values = frames[part.key]
        if part.kind == "image":
            notes += _on_brightness(part, float(np.abs(values.astype(float)).max()))
        elif lost := [column for column in doubtful_columns(values) if _change(values[:, column])]:
            column = values[:, lost[0]]
            notes.append(
                f"Element {lost[0]} of {part.name} is about {column[0]:.6g} and changes by about "
                f"{_change(column):.2g}, which is lost in the network's float32. Subtract a fixed "
                "offset from it in the env, or give the difference that matters."
            )
    return notes


def doubtful_columns(values: Array) -> list[int]:
    """Those of [frames, columns] whose changes float32 blurs, or may once they change."""
    if values.dtype != np.float64:
        return []
    with np.errstate(over="ignore"):
        error = np.abs(values - values.astype(np.float32)).max(axis=0)
    error = np.maximum(error, np.abs(values[0]) >= 2**24)
    return [
        column
        for column in np.flatnonzero(error)[:1000].tolist()
        if error[column] > _change(values[:, column]) / 10
    ]


def _change(column: Array) -> float:
    """The usual size of a change, leaving out float64's own rounding. 0 if there is none."""
    changes = np.abs(np.diff(column))
    changes = changes[changes > 1e-14 * np.abs(column).max()]
    return float(np.median(changes)) if len(changes) else 0.0


def _on_brightness(part: Part, peak: float) -> list[str]:
    is_picture = max(part.shape[1:]) >= SMALLEST_PICTURE
    is_dark = part.scale < 1 and 0 < peak * part.scale < 0.01
    if is_dark and (is_picture or part.dtype.startswith("float")):
        effect = "almost black"
    elif is_picture and peak * part.scale > 20:
        effect = "far too bright"
    else:
        return []
    return [
        f"The values of {part.name} reach {peak:.3g}, and its space has it divided by "
        f"{1 / part.scale:g}, so the network sees a picture that is {effect}. Give "
        "observation_space the bounds that the values really have."
    ]


def _texts(value: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _texts(item, f"{name}.{key}")
    elif isinstance(value, list):
        for item in value:
            if not isinstance(item, str):  # A list of words is meant as that.
                yield from _texts(item, name)
