"""`export --replay`, and `replay.prefill`, which takes such a file."""

import contextlib
import functools
from decimal import Decimal
from pathlib import Path

import duckdb
import gymnasium as gym
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import distrl
from distrl.envs.spaces.actions import ContinuousActions, DiscreteActions
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.parts import Part
from distrl.runtime.driver.starts import first_checkpoint
from distrl.runtime.plan import make_plan
from distrl.storage.transitions import reading
from distrl.storage.transitions.export import export_replay
from tests import tiny
from tests.support import QUICK, TINY


def exported(run, name="steps.parquet"):
    export_replay(run.path, Path(name), print)
    return pd.read_parquet(name)


class Lock(gym.Env):
    """Pays only after ten right digits in a row, which chance gives once in a million episodes."""

    observation_space, action_space = spaces.Discrete(11), spaces.Discrete(4)
    CODE = (2, 0, 3, 3, 1, 0, 2, 1, 3, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return 0, {}

    def step(self, action):
        is_wrong = action != self.CODE[self.place]
        self.place += not is_wrong
        return self.place, float(self.place == 10), is_wrong or self.place == 10, False, {}


def opened_lock():
    """As a user would write it."""
    rows = [
        {"observation": place, "action": digit, "reward": int(place == 9)}
        | {"next_observation": place + 1, "terminated": place == 9}
        for place, digit in enumerate(Lock.CODE)
    ]
    return pd.DataFrame(rows)


def test_pandas_and_duckdb_read_each_step_that_the_replay_holds_once(train):
    settings = {"env.id": f"{TINY}:Counter", "env.kwargs.ending": "truncated", "replay.shards": 2}
    settings |= {"agent.reward_scale": 0.1, "agent.reward_clip": 0.5, "replay.capacity": 333}
    run = train(settings | {"stop.steps": 700})
    steps = exported(run)
    now, then = np.stack(steps.observation), np.stack(steps.next_observation)
    assert len(steps) == len(np.unique(now, axis=0)) == run.summary["replay_size"] == 333
    assert (then - now == [0, 0, 1]).all()
    assert (steps.truncated == (then[:, 2] == 3 + now[:, 0] % 2 * 2)).all()
    query = "select sum(reward), bool_or(terminated), max(observation[3]) from 'steps.parquet'"
    assert duckdb.sql(query).fetchall() == [(333, False, 4)]


def test_observations_are_those_of_make_env(train):
    class Film(tiny.Counter):
        observation_space = spaces.Dict(
            picture=spaces.Box(0, 255, (8, 6, 3), np.uint8), step=spaces.Discrete(9, start=-2)
        )
        action_space = spaces.Discrete(2, start=5)

        def observe(self):
            picture = np.arange(144, dtype=np.uint8).reshape(8, 6, 3) + int(self.state[2])
            return {"picture": picture, "step": int(self.state[2]) - 2}

    run = train({"env.frame_stack": 3, "actors.envs_total": 1, "stop.steps": 30}, Film)
    steps, env = exported(run), distrl.load_policy(run, env=Film).make_env()
    observation, _ = env.reset()
    assert set(steps.action) == {5, 6}
    for _, row in steps[:3].iterrows():
        for side in ("", "next_"):
            observation = env.step(5)[0] if side else observation
            assert row[f"{side}observation.picture"] == observation["picture"].tobytes()
            assert row[f"{side}observation.step"].tolist() == observation["step"].tolist()


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("dqn", {"env.id": "Taxi", "env.frame_stack": 2, "replay.storage": "disk"}),
        ("pong", {"actors.envs_total": 1}),
        ("naf", {"env.id": "Pendulum-v1"}),
        ("nec", {"env.id": "CartPole-v1"}),
    ],
)
def test_a_prefilled_run_exports_the_same_steps_and_resumes_without_the_file(
    train, preset, settings
):
    first = exported(train(settings | {"stop.steps": 200}, None, preset), "first.parquet")
    run = train(settings | {"replay.prefill": "first.parquet", "stop.steps": 40}, None, preset)
    Path("first.parquet").unlink()
    summary = distrl.resume(run.path, {"stop.steps": 80}, progress=False).summary
    assert summary["replay_size"] == len(first) + summary["env_steps"]
    assert summary["updates"] > 0
    pd.testing.assert_frame_equal(exported(run)[: len(first)], first, atol=1e-6)


def test_windows_span_rows_that_follow_on_and_no_others():
    steps = opened_lock()
    settings = QUICK | {"replay.prefill": "steps.parquet", "agent.n_step": 3, "agent.gamma": 0.5}
    for order, lengths, rewards in (
        ([5, 6, 7, 8, 9, 0], [3, 3, 3, 2, 1, 1], [0, 0, 0.25, 0.5, 1, 0]),
        ([9, 8, 6], [1, 1, 1], [1, 0, 0]),
    ):
        steps.iloc[order].to_parquet("steps.parquet")
        plan = make_plan("dqn", settings, Lock)
        ((chunk, _),) = first_checkpoint(plan).demonstrations
        windows = plan.agent.rule.windows(chunk)
        assert (windows.length.tolist(), windows.reward.tolist()) == (lengths, rewards)


@pytest.mark.slow
def test_a_good_policys_data_teaches_what_the_same_budget_cannot_find(train):
    env, rng, rows, over = Lock(), np.random.default_rng(0), [], True
    for _ in range(1000):
        now = env.reset()[0] if over else rows[-1][3]
        action = Lock.CODE[now] if rng.random() > 0.2 else int(rng.integers(4))
        then, reward, over, _, _ = env.step(action)
        rows.append((now, action, reward, then, over))
    pd.DataFrame(rows, columns=opened_lock().columns).to_parquet("steps.parquet")
    for preset, steps in (("dqn", 3000), ("nec", 500), ("mfec", 500)):
        runs = [
            train({"replay.prefill": file, "stop.steps": steps}, Lock, preset)
            for file in (None, "steps.parquet")
        ]
        assert [distrl.evaluate(run, 1, env=Lock).mean for run in runs] == [0, 1], preset


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.rename(columns={"reward": "rewards"}), "no column `reward`. Did you mean rew"),
        (lambda t: t.assign(action=4), "column `action`: 4 is not in the env's action space"),
        (lambda t: t.assign(action=0.5), "column `action`: 0.5"),
        (lambda t: t.assign(action="left"), "column `action` holds .*string"),
        (lambda t: t.assign(reward=np.inf), "column `reward` holds NaN or infinity"),
        (lambda t: t.assign(reward=[1.0] * 9 + [None]), "column `reward` has missing values"),
        (lambda t: t.assign(reward=1e300), "column `reward` holds a number too large"),
        (lambda t: t.assign(reward=b"1"), "column `reward` holds .*binary"),
        (lambda t: t.assign(Truncated=0, TRUNCATED=1), "two columns named `Truncated` and `TRUN"),
        (lambda t: t.assign(terminated=2), "column `terminated` holds values other"),
        (lambda t: t.assign(next_observation=11), "column `next_observation` holds a value outs"),
        (lambda t: t.assign(observation=0.5), "column `observation` holds 0.5"),
        (lambda t: t.assign(observation=[[0, 1]] * 10), r"`observation` has the shape \(2,\)"),
        (lambda t: t.assign(observation=[[0]] * 9 + [[0, 1]]), "`observation` has lists of 1"),
        (lambda t: t[:0], "no rows"),
        (lambda t: pd.concat([t] * 501), "Raise replay.capacity"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_by_its_column(train, change, cause):
    change(opened_lock()).to_parquet("steps.parquet")
    with pytest.raises(distrl.InputError, match=cause):
        train({"replay.prefill": "steps.parquet"}, Lock)
    assert not Path("runs").exists()


PLACE = Part((), "category", (), "uint8", (0,), (11,))
CODEC = Codec((PLACE,), DiscreteActions((), "int64", (0,), (4,)))


def clean():
    """Its fifth step is truncated, which nothing but that column tells."""
    steps = opened_lock().assign(reward=np.arange(10) * 1.1, truncated=np.arange(10) == 4)
    return pa.Table.from_pandas(steps.round(1)).replace_schema_metadata()


def chunks_of(table=None, place="steps.parquet", codec=CODEC):
    if table is not None:
        pq.write_table(table, place)
    return [chunk.to_arrays() for chunk in reading.TransitionFile(Path(place), codec).chunks()]


def with_column(table, name, column):
    return table.drop_columns([name] * (name in table.column_names)).append_column(name, column)


ODD_COLUMNS = [
    pa.array([value] * 10, kind)
    for value, kind in [
        (None, pa.null()),
        ("a", pa.string()),
        ("a", pa.dictionary(pa.int8(), pa.string())),
        (b"a", pa.binary(1)),
        (b"a" * 16, pa.uuid()),
        (1, pa.timestamp("ns", "Mars/Olympus")),
        (1, pa.duration("s")),
        (2**64 - 1, pa.uint64()),
        (np.float16(1), pa.float16()),
        (1e308, pa.float64()),
        (True, pa.bool_()),
        (Decimal(10**70), pa.decimal256(76)),
        ([], pa.list_(pa.null())),
        ([[Decimal(1)]], pa.large_list(pa.list_(pa.decimal128(3), 1))),
        ([("a", 1)], pa.map_(pa.string(), pa.int8())),
        ([{"a": 1}], None),
        ({"a": {"b": [None]}}, None),
    ]
]


def test_columns_that_are_not_used_are_not_read():
    table = clean()
    for number, column in enumerate(ODD_COLUMNS):
        table = table.append_column(f"info {number // 2}", column)
    pq.write_table(table, "odd.parquet")
    start = pq.read_metadata("odd.parquet").row_group(0).column(6).data_page_offset
    with Path("odd.parquet").open("r+b") as file:
        file.seek(start)
        file.write(b"\xff" * 20)
    np.testing.assert_equal(chunks_of(place="odd.parquet"), chunks_of(clean()))


def test_decimals_are_the_nearest_floats():
    rewards = [Decimal(str(reward)) for reward in clean()["reward"].to_pylist()]
    (chunk,) = chunks_of(with_column(clean(), "reward", pa.array(rewards, pa.decimal128(38, 18))))
    assert chunk["reward"][chunk["owned"]].tolist() == clean()["reward"].to_pylist()


@pytest.mark.parametrize(
    "spell", [str.title, str.upper, " {} ".format, lambda name: name.replace("_o", "O")]
)
def test_a_name_may_have_any_case_and_spacing(spell):
    (chunk,) = chunks_of(clean().rename_columns(list(map(spell, clean().column_names))))
    assert chunk["truncated"].nonzero()[0].tolist() == [4]
    np.testing.assert_equal([chunk], chunks_of(clean()))


@pytest.mark.parametrize("name", ["truncations", "is_truncated", "TimeLimit.truncated"])
def test_a_column_that_may_be_an_optional_one_is_named(name, capsys):
    chunks_of(clean().rename_columns({"truncated": name}))
    assert f"`{name}` is ignored. If it means `truncated`, rename it" in capsys.readouterr().err


def test_narrow_actions_do_not_overflow():
    codec = Codec((PLACE,), ContinuousActions((1,), "float32", (0.0,), (200.0,)))
    table = with_column(clean(), "action", pa.array([150] * 10, pa.uint8()))
    assert chunks_of(table, codec=codec)[0]["action"][0] == 0.5


def test_a_folder_is_its_files_end_to_end(monkeypatch):
    monkeypatch.setattr(reading, "MOST_ROWS", 4)
    for folder in ("parts/day=1", "parts/_temporary"):
        Path(folder).mkdir(parents=True)
    with pytest.raises(distrl.InputError, match=r"holds no \.parquet file"):
        chunks_of(place="parts")
    for stray in ("_SUCCESS", "Thumbs.db", "._part-1.parquet", "_temporary/part-1.parquet"):
        Path("parts", stray).write_text("stray")
    last = clean()[6:].drop_columns("truncated")
    last = with_column(last, "action", last["action"].cast(pa.float32()))
    for number, part in ((1, clean()[:3]), (2, clean()[3:6]), (3, clean()[:0]), (10, last)):
        pq.write_table(part, f"parts/day=1/part-{number}.parquet")
    np.testing.assert_equal(chunks_of(place="parts"), chunks_of(clean()))
    plan = make_plan("dqn", QUICK | {"replay.prefill": "parts"}, Lock)
    assert [chunk.transitions for chunk, _ in first_checkpoint(plan).demonstrations] == [4, 4, 2]
    pq.write_table(clean().drop_columns("reward"), "parts/other.parquet")
    with pytest.raises(distrl.InputError, match=r"in other\.parquet, it has no column `reward`"):
        chunks_of(place="parts")


def test_a_partition_cannot_hide_a_column():
    pq.write_to_dataset(clean(), "parts", ["truncated"])
    with pytest.raises(distrl.InputError, match="partitioned by `truncated`"):
        chunks_of(place="parts")


@given(
    st.dictionaries(
        st.sampled_from([*clean().column_names, "", "reward.a", "Action"]),
        st.sampled_from(ODD_COLUMNS),
        max_size=2,
    ),
    st.sampled_from([b"{}", b"{}", b"[]", b"\xff", b'{"format_version": "a"}']),
)
def test_any_columns_give_chunks_or_an_input_error(columns, header):
    table = functools.reduce(lambda old, new: with_column(old, *new), columns.items(), clean())
    with contextlib.suppress(distrl.InputError):
        chunks_of(table.replace_schema_metadata({"distrl": header}))


@given(st.dictionaries(st.integers(0, 10_000), st.integers(0, 255), min_size=1, max_size=3))
def test_any_damage_gives_every_row_or_an_input_error(damage):
    pq.write_table(clean(), file := Path("steps.parquet"), store_schema=False)
    data = bytearray(file.read_bytes())
    for place, value in damage.items():
        data[place * 7919 % len(data)] = value
    file.write_bytes(data)
    with contextlib.suppress(distrl.InputError):
        assert sum(chunk["owned"].sum() for chunk in chunks_of()) == 10


def test_dicts_as_structs_and_nested_lists_are_read_as_meant():
    def env():
        space = spaces.Dict(grid=spaces.Box(0, 9, (2, 3)))
        return tiny.Match(space, lambda case: {"grid": np.full((2, 3), case)})

    grid = {"grid": [[1, 2, 3], [4, 5, 6]]}
    row = {"observation": grid, "next_observation": grid, "action": 1, "reward": 2, "terminated": 1}
    pq.write_table(pa.Table.from_pylist([row]), "steps.parquet")
    plan = make_plan("dqn", QUICK | {"replay.prefill": "steps.parquet"}, env)
    ((chunk, _),) = first_checkpoint(plan).demonstrations
    assert chunk.frames["grid"].tolist() == [[1, 2, 3, 4, 5, 6]] * 2


def test_what_has_no_replay_to_give_or_to_fill_says_so(train):
    Path("steps.parquet").write_text("observation,action")
    with pytest.raises(distrl.InputError, match="not a Parquet file"):
        train({"replay.prefill": "steps.parquet"}, Lock)
    with pytest.raises(distrl.InputError, match="only from its own steps"):
        train({"replay.prefill": "steps.parquet"}, Lock, "reinforce")
    for preset, cause in (("mfec", "has no replay"), ("dqn", "did not save its replay")):
        with pytest.raises(distrl.InputError, match=cause):
            exported(train({"checkpoint.replay": False, "stop.steps": 8}, Lock, preset))


def test_mfec_gets_whole_returns_from_an_export_that_interleaves_episodes(train):
    class Corridor(tiny.Counter):
        def __init__(self):
            super().__init__(((100,),))

        def observe(self):
            return self.state * [0, 0, 1]

        def reward(self, action):
            return float(self.state[2] == 100)

    exported(train({"stop.steps": 400, "replay.shards": 2}, Corridor))
    run = train({"replay.prefill": "steps.parquet", "stop.steps": 1}, Corridor, "mfec")
    policy = distrl.load_policy(run, env=Corridor)
    model = first_checkpoint(make_plan(run.path / "config.yaml", env=Corridor)).learner["model"]
    for action in (0, 1):
        steps = model[f"dictionaries/{action}/keys"][:, 2]
        assert model[f"dictionaries/{action}/values"] == pytest.approx(
            0.99 ** (99 - steps), rel=1e-5
        )
    assert policy.value(np.array([0, 0, 50])) == pytest.approx(0.99**49, rel=0.03)
