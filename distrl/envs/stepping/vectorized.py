"""Stepping a vector env, under any of Gymnasium's autoreset modes."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from distrl.arrays import MASK, Array, Observation, as_numbers
from distrl.config import usercode
from distrl.envs import vectors
from distrl.envs.infos import vector_numbers
from distrl.envs.spaces.codec import Codec
from distrl.envs.stepping.calls import explain, lacks_attribute
from distrl.envs.stepping.restarts import Restarter
from distrl.envs.stepping.steppers import StepResults
from distrl.errors import DistrlError, InputError, UserCodeError
from distrl.watchdog import Watchdog


class VectorizedEnvs:
    def __init__(
        self,
        vector: vectors.Vector,
        codec: Codec,
        watchdog: Watchdog,
        restarter: Restarter,
        make: Callable[[], Any],
    ) -> None:
        self.restarter, self._make = restarter, make
        self._codec, self._watchdog = codec, watchdog
        self._count, self._mode = vector.num_envs, vectors.autoreset_mode(vector)
        self._no_lives, self._attributes = np.zeros(self._count, int), dict[str, Any]()
        self._use(vector)

    def reset(self, seeds: Sequence[int | None]) -> StepResults:
        # Its envs take the seeds s, s + 1, ..., which must all stay within 31 bits.
        try:
            return self._reset(seeds[0] and seeds[0] // 2)
        except UserCodeError as error:
            return self.restarter.restart(slice(None), error, self._remake)

    def step(self, actions: Array, ended: Array, playing: Array) -> StepResults:
        given, nest = self._codec.actions.decode(actions), self._codec.actions.nest
        given = nest.build_batch(iter(given.T)) if nest else given
        try:
            observation, *outcome, info = self._call("step", given)
            over = np.logical_or(*outcome[1:])
            if self._mode == AutoresetMode.DISABLED and over.any():
                info = _copied(info)  # The reset may overwrite its arrays.
            raw = self._raw(observation, outcome, info, over)
            if self._mode == AutoresetMode.NEXT_STEP or not over.any():
                return raw
            return (
                self._same_step(raw, info, over) if self._is_same_step else self._by_hand(raw, over)
            )
        except UserCodeError as error:
            return self.restarter.restart(slice(None), error, self._remake)

    def set_attributes(self, attributes: dict[str, Any]) -> None:
        self._attributes = self._attributes | attributes
        with usercode.running("setting an attribute of the env"):
            for name, value in attributes.items():
                if not vectors.set_attribute(self._vector, name, value):
                    raise lacks_attribute(name)

    def close(self) -> None:
        self._call("close")

    @property
    def _is_same_step(self) -> bool:
        return self._mode == AutoresetMode.SAME_STEP

    def _use(self, vector: vectors.Vector) -> None:
        self._vector = vector
        self._masks = vectors.masks_method(vector) if self._codec.mask_source == "method" else None
        self.set_attributes(self._attributes)

    def _same_step(self, raw: StepResults, info: dict[str, Any], over: Array) -> StepResults:
        last, infos = {key: values.copy() for key, values in raw.frames.items()}, {}
        for index in over.nonzero()[0].tolist():
            seen, infos[index] = vectors.final_of(info, index)
            for part in self._codec.parts:
                last[part.key][index] = part.encode(part.shaped(part.pick(seen))[None])[0]
            if source := self._codec.mask_source:
                # A method can no longer be asked for the last observation's mask.
                mask = {"observation": seen, "info": infos[index]}.get(source, {}).get(MASK)
                last[MASK][index] = True if mask is None else self._codec.encode_mask(mask, True)

        def numbers(key: str) -> Array:
            values = raw.numbers(key)
            for index, own in infos.items():
                values[index] = vector_numbers(own, key, 1)[0]
            return values

        return raw._replace(
            frames=last,
            info=lambda index: infos[index] if index in infos else raw.info(index),
            numbers=numbers,
            reset_frames=raw.frames,
        )

    def _by_hand(self, raw: StepResults, over: Array) -> StepResults:
        observation, info = self._call("reset", options={"reset_mask": over})
        fresh = {key: values.copy() for key, values in raw.frames.items()}
        for key, values in self._frames(observation, info, ~over).items():
            fresh[key][over] = values[over]
        return raw._replace(reset_frames=fresh)

    def _reset(self, seed: int | None) -> StepResults:
        observation, info = self._call("reset", seed=seed)
        zeros = np.zeros(self._count)
        return self._raw(observation, [zeros] * 3, info, zeros > 0)

    def _remake(self, seed: int) -> StepResults:
        with contextlib.suppress(DistrlError):
            self.close()
        with usercode.running("making the env"):
            self._use(self._make())
        return self._reset(seed)._replace(remade=np.ones(self._count, bool))

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        self._watchdog.enter_env()
        try:
            return getattr(self._vector, method)(*arguments, **keywords)
        except (Exception, SystemExit) as error:
            raise explain(error, method) from None
        finally:
            self._watchdog.leave_env()

    def _raw(self, observation: Any, outcome: list[Any], info: Any, over: Array) -> StepResults:
        reward, terminated, truncated = map(np.array, outcome, (float, bool, bool))
        if not reward.shape == terminated.shape == truncated.shape == (self._count,):
            raise InputError(
                f"the vector env gave rewards, terminations and truncations of the shapes "
                f"{reward.shape}, {terminated.shape} and {truncated.shape}. Give one of each for "
                f"each of its {self._count} envs."
            )
        return StepResults(
            self._frames(observation, info, over),
            reward,
            terminated,
            truncated,
            np.array(info.get("lives", self._no_lives)),
            functools.partial(vectors.info_of, info),
            lambda key: vector_numbers(info, key, self._count),
        )

    def _frames(self, observation: Any, info: Any, may_lack_mask: Array) -> Observation:
        frames = {
            part.key: part.encode(part.pick(observation).reshape(self._count, *part.env_shape))
            for part in self._codec.parts
        }
        if source := self._codec.mask_source:
            with usercode.running("the env's action_masks"):
                given = self._masks() if self._masks else None
            given = given if self._masks else (info if source == "info" else observation).get(MASK)
            frames[MASK] = self._flags(given, may_lack_mask)
        return frames

    def _flags(self, given: Any, may_lack_mask: Array) -> Array:
        codec, array = self._codec, as_numbers(given)
        if given is None:
            if not may_lack_mask.all():
                raise InputError(f"`{MASK}` came from reset but not from step. Give it in both.")
            return np.ones((self._count, codec.actions.mask_size), bool)
        if array is not None and (flags := codec.ready_masks(array, self._count)) is not None:
            return flags
        rows = list(given) if self._masks and isinstance(given, tuple) else given
        return np.array(
            [
                codec.encode_mask(vectors.row_of(rows, index), is_over)
                for index, is_over in enumerate(may_lack_mask.tolist())
            ]
        )


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(inner) for key, inner in value.items()}
    return value.copy() if isinstance(value, np.ndarray | list) else value
