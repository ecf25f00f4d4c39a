"""Whatever the spaces and the values, the codec converts faithfully or says why it cannot."""

import contextlib
import json

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from distrl.agents import Dqn, Ppo, Reinforce
from distrl.arrays import MASK
from distrl.envs.spaces.actions import DiscreteActions
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.parts import Part
from distrl.envs.spaces.reading import action_codec, observation_parts
from distrl.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=2)
DTYPES = st.sampled_from(["bool", "uint8", "int8", "int64", "uint64", "float16", "float64"])
KEYS = st.sampled_from(["a", "b", "a.b", MASK])
SPACES = st.recursive(
    st.one_of(
        st.builds(spaces.Box, st.just(0), st.just(1), SHAPES, DTYPES),
        st.builds(spaces.Discrete, st.integers(1, 300), start=st.integers(-2, 2)),
        st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 3), min_size=1, max_size=3)),
        st.builds(spaces.MultiBinary, st.sampled_from([1, 3, (2, 2), 20_000])),
        st.just(spaces.Text(3)),
    ),
    lambda inner: (
        st.lists(inner, max_size=2).map(spaces.Tuple)
        | st.dictionaries(KEYS, inner, max_size=2).map(spaces.Dict)
    ),
    max_leaves=3,
)
JUNK = st.recursive(
    st.one_of(
        st.sampled_from([None, "1", b"1", 1j, 10**400, object()]),
        st.integers(),
        st.floats(),
        arrays.arrays(DTYPES, SHAPES),
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


def values_for(space, leading):
    """Mostly of the right shape, in any dtype."""
    if isinstance(space, spaces.Dict):
        inner = {key: values_for(one, leading) for key, one in space.items()}
        return st.fixed_dictionaries(inner)
    if isinstance(space, spaces.Tuple):
        return st.tuples(*(values_for(one, leading) for one in space))
    shape = leading + (space.shape or ())
    return st.one_of(st.just(np.zeros(shape)), arrays.arrays(DTYPES, shape), JUNK)


@settings(max_examples=200)
@given(SPACES, st.sampled_from(["auto", "flat", "channels_last"]), st.integers(1, 2), st.data())
def test_an_observation_is_kept_or_refused(space, layout, stack, data):
    with contextlib.suppress(InputError):
        source = data.draw(st.sampled_from([None, None, "observation"]))
        codec = Codec(
            observation_parts(space, layout), action_codec(spaces.Discrete(2)), stack, source
        )
        assert Codec.from_json(json.loads(json.dumps(codec.to_json()))) == codec
        observation = data.draw(values_for(space, (stack,) if stack > 1 else ()) | JUNK)
        encoded = codec.encode_stacked(observation)
        for part in codec.parts:
            kept = part.decode(encoded[part.key][0]).ravel().astype(float)
            rounding = 1e-3 if part.dtype.startswith("float") else 0
            given = part.pick(observation).ravel().astype(float)
            assert kept == pytest.approx(given, rel=rounding, abs=rounding, nan_ok=True)


@settings(max_examples=200)
@given(SPACES, st.sampled_from([Dqn.actions, Reinforce.actions, Ppo.actions]), JUNK)
def test_an_action_is_in_its_space_and_any_mask_is_read_or_refused(space, kinds, mask):
    with contextlib.suppress(InputError):
        codec = Codec((Part((), "vector", (1,), "float32"),), action_codec(space, kinds))
        assert Codec.from_json(json.loads(json.dumps(codec.to_json()))) == codec
        actions = codec.actions
        chosen = actions.random(np.random.default_rng(0), 3)
        for action in actions.for_envs(chosen):
            is_box = isinstance(space, spaces.Box)
            assert space.contains(np.asarray(action, space.dtype) if is_box else action)
        if isinstance(actions, DiscreteActions):
            assert np.array_equal(actions.encode(actions.decode(chosen)), chosen)
        assert codec.encode_mask(mask).shape == (actions.mask_size,)
