import json
import math
from pathlib import Path

import pytest

from distrl.config import presets, yamltext
from distrl.errors import InputError
from distrl.registry import read_config

SAMPLE = "extends: dqn\n# café\nagent:\n  gamma: 0.9\nreplay:\n  capacity: 5000\n"


def read(text=None, *overrides):
    if text is not None:
        Path("maze.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_config("dqn" if text is None else "maze.yaml", overrides)


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("learner.lr", "1e-4", 1e-4),
        ("learner.lr", "'1E-4'", 1e-4),
        ("replay.capacity", "1e6", 10**6),
        ("replay.capacity", "1_000_000", 10**6),
        ("replay.capacity", "'2.5e5'", 250_000),
        ("seed", "010", 10),
        ("agent.double", "True", True),
        ("agent.double", "no", False),
        ("agent.name", "DQN", "dqn"),
        ("learner.optimizer", "RMSprop", "rmsprop"),
        ("learner.device", "CPU", "cpu"),
        ("stop.steps", "None", None),
        ("stop.steps", "null", None),
        ("network.hidden", "[8, 1e2]", [8, 100]),
        ("env.kwargs", "{day: 2024-01-31, country: NO}", {"day": "2024-01-31", "country": "NO"}),
    ],
)
def test_values_are_read_as_meant(key, text, expected):
    for config in (read(None, f"{key}={text}"), read(f"extends: dqn\n{key}: {text}")):
        value = config
        for name in key.split("."):
            value = getattr(value, name)
        assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize("name", ["1e3", "true", "a: b #1", "[x]"])
def test_a_folders_name_stays_text(name):
    assert read(None, f"run_dir={name}").run_dir == name


@pytest.mark.parametrize(
    "data",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r\n").encode(),
        SAMPLE.encode("utf-16"),
        f"{SAMPLE}---".encode(),
        f"---\n# mine\n---\n{SAMPLE}...\n---\n# the end\n---\n".encode(),
        f"\N{BOM}{SAMPLE}".replace("\n", "\r\n").encode("utf-16-be"),
        SAMPLE.replace("\n", "\r").encode(),
        json.dumps(yamltext.parse(SAMPLE, "").value, separators=("\t,\t", ":\t")).encode("utf-16"),
        json.dumps(yamltext.parse(SAMPLE, "").value, indent="\t").encode(),
        b"extends: dqn\nagent.gamma: 0.9\nreplay: {capacity: 5000}\nstop:\n",
    ],
)
def test_a_file_is_read_however_it_was_saved(data):
    assert read(data) == read(SAMPLE)


def test_an_emoji_that_json_escaped_is_one_character():
    kwargs = {"\N{MOUSE}": "\N{CHEESE WEDGE}"}
    assert read(json.dumps({"extends": "dqn", "env.kwargs": kwargs})).env.kwargs == kwargs


def test_the_infinity_of_json_dump_is_a_number():
    text = json.dumps({"number": -math.inf, "text": "Infinity"})
    assert yamltext.parse(text, "a.json").value == {"number": -math.inf, "text": "Infinity"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "replay:\n  capasity: 5",
            r"replay.capasity is not a setting \(maze.yaml, line 3\). Did you mean replay.cap",
        ),
        ("gamma: 0.9", r"line 2\). Did you mean agent.gamma\?"),
        ("repaly:\n  capacity: 5", r"repaly is not a setting.*line 2.*replay"),
        ("seed: 1\nseed: 2", r"^seed is given twice \(maze.yaml, lines 2 and 3\). Keep one"),
        ("stop.steps: 1\nstop:\n  steps: 2", r"stop.steps is given twice.*line 2.*line 4"),
        ("agent:\n\tgamma: 0.9", r"line 3: YAML allows no tab here. Use spaces"),
        ("agent:\n  gamma: 0,99", r"agent.gamma is 0,99 \(maze.yaml, line 3\).*Write 0.99"),
        ("stop.steps: 1,000,000", r"Write 1000000"),
        ("network.hidden: 64,64", r"Write \[64,64\]"),
        (
            "replay:\n  warmup: 11\n  capacity: 10",
            r"warmup \(11\) is above.*line 3.*Lower replay.warmup",
        ),
        (
            "agent.gamma: 1.5",
            r"agent.gamma is 1.5 \(maze.yaml, line 2\), but should be less than or equal to 1",
        ),
        ("learner.lr: .nan", r"learner.lr is NaN.*line 2.*finite"),
        ("agent.gamma: nan", r"agent.gamma is nan.*line 2.*finite"),
        ("stop.steps: true", r"stop.steps is true.*a number"),
        ("actors.count: 0", r"actors.count is 0.*greater than or equal to 1, or be 'auto'"),
        ("agent.epsilon: {start: 1, end: 0.1}", r"agent.epsilon.*should have `steps`"),
        ("agent.epsilon: {start: 2, end: 0, steps: 5}", r"between 0 and 1"),
        ("agent.tau: null", r"never move"),
        ("agent.name: dqm", r"dqm is not an agent.*line 2.*Did you mean dqn"),
        ("env: CartPole-v1", r"env is a group of settings.*env.id"),
        ("seed:\xa01\nrun_dir: a", "no-break space"),
        ("---\nseed: 1", "line 3: a second YAML document begins here. Remove the `---`"),
        ("init_from: ~nobody-at-all/a", r"init_from \(maze.yaml, line 2\) names a path that"),
        ("seed: [1", r"maze.yaml, line \d"),
        ("seed: !!python/object/apply:os.getpid []", r"line 2"),
    ],
)
def test_a_fault_is_named_with_its_key_line_and_remedy(text, message):
    with pytest.raises(InputError, match=message):
        read(f"extends: dqn\n{text}\n")


ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 60)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: maze.yaml", "in a circle"),
        ("extends: cartpool", r"line 1.*Did you mean cartpole"),
        ("# " + "x" * 1_000_000, "over 1 MB"),
        ("a: " + "[" * 100_000, "32 levels"),
        (ALIASES, "aliases expanded"),
        ("a: &a [*a]", "aliases expanded"),
        ("", "should hold settings"),
        ("seed: 1", "names no agent"),
        (b"extends: dqn\n# caf\xe9", "line 2: this is not UTF-8"),
        (SAMPLE.encode("utf-16-le"), "Save it as UTF-8"),
        ("extends: dqn".encode("utf-16-be"), "Save it as UTF-8"),
        (SAMPLE.encode("utf-32"), "Save it as UTF-8"),
        ("extends: dqn\x1b", r"no U\+001B. Remove"),
        ("agent:\r\n\tgamma: 0.9".encode("utf-16"), "line 2: YAML allows no tab"),
        ("```yaml\nextends: dqn\n```", "line 1: ``` is Markdown"),
        ('// mine\n{\n"extends": "dqn"}', "starts no comment"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_a_config_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("seed", "not KEY=VALUE"),
        ("seed=", "no value"),
        ("sead=1", "command line.*seed"),
        ("env.kwargs={size:9}", "size:9 .* a space after its colon"),
    ],
)
def test_a_bad_override_is_refused(word, message):
    with pytest.raises(InputError, match=message):
        read(None, word)


def test_extends_and_code_are_found_beside_the_file_that_names_them(tmp_path):
    (folder := tmp_path / "a b").mkdir()
    (folder / "maze.py").touch()
    (folder / "base.yaml").write_text("extends: dqn\nenv.id: maze.py:Maze\nseed: 1\nstop.steps: 5")
    config = read("extends: a b/base.yaml\nseed: 2", "seed=3", "seed=4")
    assert (config.seed, config.stop.steps, config.env.id) == (4, 5, f"{folder}/maze.py:Maze")


def test_a_mapping_replaces_a_setting_and_a_dotted_key_changes_a_part():
    text = "extends: dqn\nagent.epsilon: {start: 1, end: 0.1, steps: 5}"
    assert read(text, "agent.epsilon.end=0.5").agent.epsilon.model_dump() == {
        "start": 1,
        "end": 0.5,
        "steps": 5,
    }
    assert read(text, "agent.epsilon={start: 1, end: 0, factor: 0.9}").agent.epsilon.factor == 0.9
    assert read("agent.name: dqn", "replay.beta.end=0.8").replay.beta.start == 0.4
    parts = ("agent.epsilon.start=1", "agent.epsilon.end=0", "agent.epsilon.steps=9")
    assert read("agent.name: dqn", *parts).agent.epsilon.steps == 9


def test_one_way_to_move_the_target_turns_the_inherited_other_off():
    assert read(None, "agent.target_every_updates=7").agent.tau is None
    assert (
        read(
            "extends: dqn\nagent.target_every_updates: 7", "agent.tau=0.5"
        ).agent.target_every_updates
        is None
    )
    both = read(None, "agent.target_every_updates=7", "agent.tau=0.5").agent
    assert (both.target_every_updates, both.tau) == (7, 0.5)


@pytest.mark.parametrize("name", presets.files())
def test_a_presets_saved_settings_read_back_the_same(name):
    config = read_config(name)
    assert read(yamltext.dump(config.saved())) == config
    _, needs, reaches = presets.files()[name].read_text().splitlines()[:3]
    assert needs.startswith("# Needs: ")
    assert reaches.startswith("# Reaches: ")
