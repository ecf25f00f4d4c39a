"""From tables of logs to steps."""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distrl.config.data import DataSettings
from distrl.errors import InputError
from distrl.runtime.plan import make_plan
from distrl.storage.logs.reading import read_logs

CLEAN = """Stamp,Batch,Temp,Mode,Burner,Margin
2024-01-13 10:00,A,1200.5,warm,low,1.5
2024-01-13 11:00,A,601.25,cool,high,-2
2024-01-13 12:00,A,602,cool,off,3
2024-01-14 10:00,B,700,warm,low,4
2024-01-14 11:00,B,701,warm,low,5.25
"""
COLUMNS = {"observation": ["Temp", "Mode"], "action": "Burner", "reward": "Margin"}
COLUMNS |= {"episode": "Batch", "time": "Stamp"}
STEPS = [
    (1200.5, "low", 1.5, 601.25),
    (601.25, "high", -2, 602),
    (602, "off", 3, None),
    (700, "low", 4, 701),
    (701, "low", 5.25, None),
]


def read(source, **changes):
    if isinstance(source, str | bytes):
        Path("logs.csv").write_bytes(source.encode() if isinstance(source, str) else source)
        source = Path("logs.csv")
    place = str(source) if isinstance(source, Path) else source
    return read_logs(place, DataSettings(**COLUMNS | changes), None)


def steps(loaded):
    """The first number seen, the action, the reward, and the next number unless it was the end."""
    chunk, codec = loaded.logs.chunk(), loaded.codec
    seen, names = chunk.frames["observation"][:, 0].tolist(), codec.table.action[0].values
    return [
        (seen[i], names[chunk.action[i]], chunk.reward[i], None if ended else seen[i + 1])
        for i, ended in enumerate(chunk.terminated)
        if chunk.owned[i]
    ]


def upside_down(text):
    header, *rows = text.splitlines()
    return "\n".join([header, *rows[::-1]])


SAVED = {
    "clean": CLEAN,
    "from Windows": "\N{BOM}" + CLEAN.replace("\n", "\r\n"),
    "decimal commas": CLEAN.replace(",", ";")
    .replace("1200", "1\0" + "200")
    .translate({46: 44, 0: 46}),
    "thousands": CLEAN.replace("1200.5", '"1,200.5"'),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "a title": "Kiln 2, January\n\n" + CLEAN,
    "a title of two lines": '"Kiln 2,\nJanuary"\n' + CLEAN,
    "a header of two lines": '"Note\n(free)",' + CLEAN.replace("\n2", '\n"a,\nb",2'),
    "compact times": re.sub(r"-01-(\d+) (\d+):", r"01\1\2", upside_down(CLEAN)),
    "twelve hours": CLEAN.replace("12:00", "12:00 PM").replace("00,A,", "00 AM,A,"),
    "empty rows": CLEAN.replace("3\n", "3\n,,,,,\n\n"),
    "capitals": CLEAN.replace("Temp,Mode", "TEMP,mode"),
    "another order": upside_down(CLEAN),
    "day first": re.sub(r"2024-01-(\d+)", r"\1.01.2024", upside_down(CLEAN)),
    "month first": re.sub(r"2024-01-(\d+)", r"1/\1/24", upside_down(CLEAN)),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_steps(form):
    loaded = read(SAVED[form])
    assert steps(loaded) == STEPS
    assert loaded.codec.table.observation[1].values == ("cool", "warm")


def test_parquet_pandas_arrow_and_a_folder_give_the_same_logs():
    checksum = read(CLEAN).logs.checksum
    frame = pd.read_csv("logs.csv", parse_dates=["Stamp"])
    Path("parts").mkdir()
    pq.write_table(pa.Table.from_pandas(frame[:2]), "parts/a.parquet")
    frame[2:].to_csv("parts/b[1].csv", index=False)
    forms = frame, frame.set_index("Stamp"), pa.Table.from_pandas(frame), Path("parts")
    assert [read(one).logs.checksum for one in forms] == [checksum] * 4
    assert read(CLEAN.replace("5.25", "5.5")).logs.checksum != checksum


def test_an_episode_that_was_only_cut_gives_its_last_row_as_an_observation_alone():
    assert steps(read(CLEAN, terminated=False)) == [one for one in STEPS if one[3]]


def test_a_gap_in_time_cuts_the_logs_and_ends_nothing():
    loaded = read(CLEAN, episode=None, max_gap="2h")
    assert steps(loaded) == [one for one in STEPS if one[3]]
    assert (loaded.reading.gaps, loaded.reading.terminations) == (1, 0)


@pytest.mark.parametrize(
    ("times", "gaps"),
    [
        ([20240130, 20240131, 20240201, 20240202, 20240203, 20240204, 20240206], 1),
        (["24-01-28", "24-01-29", "24-01-30", "24-01-31"], 0),
        ([*np.random.default_rng(0).uniform(30, 90, 50).cumsum(), 1e6], 1),
    ],
)
def test_gaps_are_found_among_compact_dates_and_irregular_pauses(times, gaps):
    table = pd.DataFrame({"Stamp": times, "observation": 1.0, "action": 0, "Margin": 1})
    table["unused"] = pd.Period("2024-01")
    assert read(table, observation=None, action=None, episode=None).reading.gaps == gaps


def test_an_empty_reward_cuts_its_episode_and_is_counted():
    loaded = read(CLEAN.replace("high,-2", "high,"))
    assert steps(loaded) == STEPS[:1] + STEPS[2:]
    assert loaded.reading.incomplete == 1


def test_an_empty_observation_gets_a_flag():
    frames = read(CLEAN.replace("700,warm", ",")).logs.frames
    assert frames["observation"][:, 1].tolist() == [0, 0, 0, 1, 0]
    assert frames["categories"][:, 0].tolist() == [1, 0, 0, 2, 1]


def test_line_breaks_in_cells_are_read_far_into_a_large_file():
    notes = ["x" * 99] * 60_000 + ["a,\nb"] * 60_000 + ["x" * 99] * 60_000
    table = pd.DataFrame({"note": notes, "Temp": range(len(notes)), "Burner": 0, "Margin": 1})
    logs = read(table.to_csv(), observation="Temp", episode=None, time=None).logs
    assert logs.frames["observation"][:, 0].tolist() == list(range(len(notes)))


def test_names_and_cells_stay_text():
    name, cell = 'x"); DROP TABLE t; --', "'; SELECT 1; --"
    table = pa.table({name: [1.0, 2.0], "a": [cell, "b"], "r": [1.0, 0.5]})
    loaded = read(table, observation=name, action="a", reward="r", episode=None, time=None)
    assert steps(loaded) == [(1, cell, 1, 2)]


LATE_ODD_CELL = CLEAN + "".join(f"2024-02-01,C{i},{i},warm,low,1\n" for i in range(3000))
REFUSED = [
    (CLEAN.replace("602", "60O"), {}, r"row 3 \(4 with the header\) has '60O' in column `Temp`"),
    (LATE_ODD_CELL + "2024-02-01,D,broken,warm,low,1", {}, "row 3006 .* has 'broken'"),
    (CLEAN.replace("off", "Low"), {}, "holds both 'low' and 'Low'"),
    (CLEAN.replace("13 12", "13 11"), {}, "rows 2 and 3 have the same time"),
    (CLEAN.replace("1200.5", "1200,5"), {}, "row 1 .* has more cells than the header"),
    (CLEAN.replace("2,cool", '2,"cool'), {}, "row 3 .* quotation mark that is not closed"),
    (CLEAN.replace("warm", "USD 1.50"), {}, "has 'USD 1.50' in column `Mode`"),
    (CLEAN.replace("602", "inf"), {}, "row 3 .* too large to learn from"),
    (CLEAN + "Total,,,,,11.75\n", {"time": None}, "seems to be a total"),
    (CLEAN.replace("warm", "tiède").encode("cp1252"), {}, "not in UTF-8"),
    (CLEAN.encode("utf-16"), {}, "Save it as CSV in UTF-8"),
    (CLEAN, {"reward": "Margn"}, "no such column. Did you mean Margin"),
    (CLEAN, {"observation": ["Temp", "Margin"]}, "`Margin` is named twice"),
    (CLEAN, {"probability": "Temp"}, "row 1 has 1200.5 .* at most 1"),
    (CLEAN.splitlines()[0], {}, "it has no rows"),
    ("", {}, "it is empty"),
]


@pytest.mark.parametrize(("text", "changes", "error"), REFUSED, ids=[one[2] for one in REFUSED])
def test_a_file_that_could_be_misread_is_refused_with_the_cause(text, changes, error):
    with pytest.raises(InputError, match=error):
        read(text, **changes)


def test_dates_are_asked_about_only_if_the_order_depends_on_them():
    header, columns = "Stamp,Temp,Burner,Margin\n", {"observation": "Temp", "episode": None}
    text = header + "01/02/2024,1,low,1\n02/01/2024,2,low,1\n"
    with pytest.raises(InputError, match="can be read in several ways"):
        read(text, **columns)
    assert steps(read(text, dates="day_first", **columns)) == [(2, "low", 1, 1)]
    assert steps(read(text.replace("02/01", "02/02"), **columns)) == [(1, "low", 1, 2)]


@settings(max_examples=25)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.randoms())
def test_rows_in_any_order_give_each_episodes_own_steps(lengths, random):
    rows = [
        {"Batch": episode, "Stamp": i, "Temp": 10.0 * episode + i, "Burner": "on", "Margin": i}
        for episode, length in enumerate(lengths)
        for i in range(length)
    ]
    last = {one["Batch"]: one for one in rows}
    wanted = [
        (x["Temp"], "on", x["Margin"], None if x is last[x["Batch"]] else x["Temp"] + 1)
        for x in rows
    ]
    random.shuffle(rows)
    assert steps(read(pa.Table.from_pylist(rows), observation="Temp")) == wanted


def test_the_episodes_that_train_choose_and_test_are_apart():
    table = pa.table(
        {"Batch": range(100), "Temp": range(100), "Burner": [0] * 100, "Margin": [1] * 100}
    )
    training, held = read(table, observation="Temp", time=None).logs.split(0.35)
    parts = [one.episodes.tolist() for one in (training, held.choosing, held.test)]
    assert sorted(episode for one in parts for episode in one) == list(range(100))
    assert list(map(len, parts)) == [65, 10, 25]
    assert set(held.seen.episodes) <= set(parts[0])


def test_with_an_env_the_columns_fill_its_observation_in_the_order_given():
    Path("a.csv").write_text("d,c,b,a,push,r\n4,3,2,1,1,1\n8,7,6,5,0,1\n")
    own = {"env.id": "CartPole-v1", "data.path": "a.csv", "data.observation": list("abcd")}
    own |= {"data.action": "push", "data.reward": "r"}
    assert make_plan("bc", own).data.loaded.logs.frames["observation"][0].tolist() == [1, 2, 3, 4]
    coded = make_plan("bc", own | {"data.categories": ["a", "push"]}).data.loaded.logs
    assert (coded.frames["observation"][:, 0].tolist(), coded.action.tolist()) == ([1, 5], [1, 0])
    with pytest.raises(InputError, match=r"has 3 columns, and .* has 4 values"):
        make_plan("bc", own | {"data.observation": list("abc")})
    Path("a.csv").write_text("d,c,b,a,push,r\n4,3,2,1,2,1\n8,7,6,5,0,1\n")
    with pytest.raises(InputError, match=r"in data\.action"):
        make_plan("bc", own)


@pytest.mark.filterwarnings("ignore")
def test_a_minari_dataset_gives_its_own_steps(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    import minari
    from minari.data_collector import EpisodeBuffer

    seen, env = np.arange(12, dtype=np.float32).reshape(3, 4), gym.make("CartPole-v1")
    episodes = [
        EpisodeBuffer(
            i, None, None, seen, np.array([0, 1]), [1.0, 2.0], [False, end], [False, not end]
        )
        for i, end in enumerate([True, False])
    ]
    minari.create_dataset_from_buffers("poles-v0", episodes, env=env)
    chunk = read_logs("minari:poles-v0", DataSettings(), None).logs.chunk()
    assert chunk.frames["observation"].tolist() == seen.tolist() * 2
    assert chunk.action[chunk.owned].tolist() == [0, 1, 0, 1]
    assert chunk.reward[chunk.owned].tolist() == [1, 2, 1, 2]
    assert chunk.terminated[chunk.owned].tolist() == [False, True, False, False]
    with pytest.raises(InputError, match="minari download absent-v0"):
        read_logs("minari:absent-v0", DataSettings(), None)
