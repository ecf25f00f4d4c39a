"""Whatever the config reader is given, it ends in settings or in an `InputError`."""

import contextlib
import json
from pathlib import Path

from hypothesis import example, given
from hypothesis import strategies as st

from distrl.config import yamltext
from distrl.config.entries import SECTIONS
from distrl.config.settings import Config
from distrl.errors import InputError
from distrl.registry import BUILT_IN, read_config

GROUPS = [*SECTIONS.items(), *(("agent", kind.Settings) for kind in BUILT_IN.values())]
NAMES = {f"{group}.{name}" for group, kind in GROUPS for name in kind.model_fields}
TOPS = [*Config.model_fields, "extends", "agent.name", "env.id", "env.kwargs", "env.wrappers"]
KEYS = st.builds(
    str.__add__,
    st.sampled_from(sorted(NAMES)) | st.sampled_from(TOPS),
    st.sampled_from(["", "", "", "", ".end", ".", ".0", ".a.b"]),
)
ODD = [
    *("1", "-1", "0.5", "1e999", ".nan", "9" * 400, "0x" + "f" * 4000, "0x", "0o", "1_", "._"),
    *("true", "null", "auto", "nec", "''", "=", "<<", "*a", "&a b", "2024-13-45", "²"),
    *('"\\0"', '"\\ud83d"', '"\\UFFFFFFFF"', '"\\0.py:A"', "~no-one", "~no-one/a.py:A", "a" * 300),
    *("!!binary /w==", "!!set {a}", "!!omap [a: 1]", "!!omap [a: 1, a: 1]", "!!pairs [a: 1]"),
    *("!!bool x", "!!int ''", "!!float ''", "!!str [a]", "!!map a", "!!timestamp a", "!a b"),
]
VALUES = st.recursive(
    st.sampled_from(ODD),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]")
        | st.dictionaries(st.sampled_from(["start", "end", "steps"]) | inner, inner, max_size=3)
        .map(lambda pairs: ", ".join(f"{key}: {value}" for key, value in pairs.items()))
        .map("{{{}}}".format)
    ),
    max_leaves=4,
)
TEXTS = st.text('a1 #:/\\"\n\t\0\x85é\u2028\N{MOUSE}')
SIGNS = [*"\n\r\t :-?,[]{}#&*!|>'\"%\\a1\x85\u2028\ufeff", "---", "...", "%YAML 1.1", "seed: "]


def read(data, *overrides):
    """What is accepted can be saved, and reads back the same."""
    Path("any.yaml").write_bytes(data)
    config = None
    with contextlib.suppress(InputError):
        config = read_config("any.yaml", overrides)
    if config is not None:
        Path("any.yaml").write_text(yamltext.dump(config.saved()), encoding="utf-8")
        assert read_config("any.yaml").saved() == config.saved()


@given(st.binary(max_size=30) | st.lists(st.sampled_from(SIGNS)).map("".join).map(str.encode))
def test_any_bytes(data):
    read(data)
    read(b"agent.name: dqn\n" + data)


@given(st.sampled_from(list(BUILT_IN)), KEYS | VALUES, VALUES)
@example("dqn", "extends", "~no-one")
@example("dqn", "seed", "0x" + "f" * 4000)
@example("dqn", '"\\ud83d"', "1")
@example("dqn", "env.kwargs", "{!!binary /w==: 1}")
def test_any_value_for_any_key(agent, key, value):
    read(f"agent: {{name: {agent}}}\n{key}: {value}".encode())
    read(f"agent.name: {agent}".encode(), f"{key}={value}")


@given(st.dictionaries(TEXTS, TEXTS | st.integers() | st.floats(allow_nan=False), max_size=3))
def test_json_is_read_as_json_reads_it(value):
    assert yamltext.parse(json.dumps(value).encode(), "any.json").value == value
