"""Stopping and resuming, in one process."""

import io
import itertools
import json
import math
import os
import shutil
from collections import Counter
from contextlib import contextmanager
from errno import EIO, EMFILE, ESTALE
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import distrl
from distrl import registry
from distrl.errors import InputError, RunError
from distrl.policies.policy_file import read_policy
from distrl.runtime.driver.recorder import Recorder
from distrl.runtime.plan import make_plan
from distrl.storage import files
from distrl.storage.checkpoints.manager import CheckpointManager
from tests import quirks, tiny
from tests.support import (
    LIMITED,
    QUICK,
    ROOT,
    curve,
    distrl_in_process,
    live_command,
    run_inline,
    words,
)

OWN = {
    "dqn": {"replay.capacity": 700, "replay.shards": 2},
    "naf": {"replay.capacity": 700},
    "mfec": {"agent.exact_entries": 64, "agent.capacity": 300},
    "nec": {"agent.exact_entries": 64, "agent.capacity": 300, "replay.samples_per_insert": 1},
    "reinforce": {"agent.round_steps": 100},
    "sac": {"replay.capacity": 700},
    "xqc": {"replay.capacity": 700},
    "ppo": {"agent.rollout_steps": 16, "learner.batch_size": 16},
    "ppo-lagrangian": LIMITED | {"agent.rollout_steps": 16, "agent.recurrent": True},
    "iqn": {"replay.capacity": 700},
    "r2d2": {"replay.capacity": 700, "learner.batch_size": 4},
}
RUN = {"run_dir": "run", "env.id": f"{ROOT}/tests/tiny.py:Counter", "stop.steps": 600}


def resume(settings=None, path="run", **options):
    return distrl.resume(path, settings, progress=False, **options)


def replay_of(shards):
    backlogs = [shard.unsaved(0, True, np.inf) for shard in shards]
    return [
        [one.status[:2], one.end, one.all_masses, [chunk.to_arrays() for chunk in one.chunks]]
        for one in backlogs
    ]


def everything(system):
    coordinator = system.coordinator.state_dict()
    del coordinator["seconds"]
    return [system.learner.state_dict(), coordinator, replay_of(system.shards)]


def priorities(shards):
    """By each transition's observation, which in `Counter` only it has in its run."""
    found = Counter()
    for backlog in (shard.unsaved(0, False, np.inf) for shard in shards):
        seen = np.vstack([one.plain_frames()["observation"][one.owned] for one in backlog.chunks])
        found.update(zip(map(tuple, seen.tolist()), backlog.masses.tolist(), strict=True))
    return found


def checkpoints():
    return sorted(Path("run/checkpoints").glob("[0-9]*"))


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-9])


@pytest.mark.parametrize("name", [one for one in registry.BUILT_IN if one not in registry.OFFLINE])
def test_five_resumes_each_begin_with_all_that_was_saved(tmp_path, name):
    def env():
        return tiny.Bowl() if name in ("naf", "sac", "xqc") else tiny.Noise((40, 40), "uint8")

    folder, saved, configs = tmp_path / "run", None, set()
    for life in range(1, 7):
        settings = OWN[name] | {"stop.steps": 250 * life, "eval.every_steps": 250}
        settings |= {"env.frame_stack": 2, "network.encoder": "flat", "eval.episodes": 2}

        def check(system, saved=saved):
            if saved is not None:
                np.testing.assert_equal(everything(system), saved)

        system = run_inline(folder, settings, env, name, before=check)
        assert saved is None or system.learner.updates > saved[0]["updates"]
        saved = everything(system)
        configs.add((folder / "config.yaml").read_text().replace(f"  steps: {250 * life}\n", ""))
    assert len(configs) == 1
    assert len(list(folder.glob("checkpoints/0*"))) == 2


def test_curves_go_on_with_no_gap_and_no_step_twice_even_from_an_older_checkpoint(train):
    train(RUN | {"eval.every_steps": 200})
    first = resume({"stop.steps": 1200}).summary
    shutil.rmtree(checkpoints()[-1])
    run = resume({"stop.steps": 1800})
    rows = run.metrics().to_pylist()
    assert max(Counter((row["name"], row["env_steps"]) for row in rows).values()) == 1
    steps = [row["env_steps"] for row in rows if row["name"] == "eval/score"]
    assert [step // 200 for step in steps] == list(range(1, 10))
    assert [row["seconds"] for row in rows] == sorted(row["seconds"] for row in rows)
    board = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [point.step for point in board.Scalars("eval/score")] == steps
    assert run.summary["episodes"] > first["episodes"]


@pytest.mark.parametrize(
    "change",
    [
        {"replay.shards": 3, "actors.count": 3},
        {"replay.shards": 1, "replay.capacity": 9000},
        {"replay.storage": "disk"},
    ],
)
def test_every_transition_keeps_its_priority_on_other_shards(tmp_path, change):
    settings = {"replay.shards": 2, "stop.steps": 900}
    before = priorities(run_inline(tmp_path, settings, tiny.Counter).shards)
    assert before.total() >= 900

    def check(system):
        assert priorities(system.shards) == before

    changed = run_inline(
        tmp_path, settings | change | {"stop.steps": 1200}, tiny.Counter, before=check
    )
    before = priorities(changed.shards)
    run_inline(tmp_path, settings | change | {"stop.steps": 1201}, tiny.Counter, before=check)


def test_without_the_replay_it_is_refilled_before_the_next_update(train):
    first = train(RUN | {"checkpoint.replay": False, "replay.warmup": 500}).summary
    assert not list(Path("run").rglob("*.arrow"))
    assert resume({"stop.steps": 1000}).summary["updates"] == first["updates"] > 0
    assert resume({"stop.steps": 1700}).summary["updates"] > first["updates"]


def test_each_chunk_is_written_once_and_goes_when_nothing_needs_it(train, monkeypatch):
    monkeypatch.setattr("distrl.runtime.driver.recorder.SECONDS_BETWEEN_STATUSES", 0)
    sizes, seen = [], set()

    def look(_):
        packs = {(file.name, file.stat().st_mtime_ns) for file in Path("run").rglob("*.arrow")}
        sizes.append(len(packs))
        seen.update(packs)

    settings = {"replay.capacity": 256, "checkpoint.every_seconds": 1e-6, "checkpoint.keep": 3}
    train(RUN | settings | {"stop.steps": 3000, "replay.samples_per_insert": 1}, callback=look)
    assert 30 < len(seen) == len(dict(seen)) <= 3000 / 60
    assert max(sizes) <= 10
    assert len(checkpoints()) == 3


def test_checkpoints_do_not_change_what_is_learned(train, monkeypatch):
    plain = train({"env.id": "CartPole-v1", "stop.steps": 500})
    monkeypatch.setattr("distrl.runtime.driver.recorder.SECONDS_BETWEEN_STATUSES", 0)
    saving = train({"env.id": "CartPole-v1", "stop.steps": 500, "checkpoint.every_seconds": 1e-6})
    np.testing.assert_equal(*(load_file(run.path / "last.safetensors") for run in (plain, saving)))


@pytest.mark.parametrize("victim", ["checkpoint.json", "arrays.safetensors", "unfinished", "pack"])
def test_the_newest_complete_checkpoint_is_used_and_the_log_says_so(train, victim, capsys):
    train(RUN)
    old_packs = set(Path("run").rglob("*.arrow"))
    resume({"stop.steps": 1200})
    if victim == "unfinished":
        (checkpoints()[-1] / "checkpoint.json").unlink()
    elif victim == "pack":
        cut_short((set(Path("run").rglob("*.arrow")) - old_packs).pop())
    else:
        cut_short(checkpoints()[-1] / victim)
    run = resume({"stop.steps": 700})
    assert 700 <= run.summary["env_steps"] == run.summary["replay_size"] < 710
    for text in (Path("run/train.log").read_text(), capsys.readouterr().err):
        assert "checkpoint 000002 is not complete" in text
        assert "checkpoint 000001 is the newest complete one" in text


def test_a_damaged_pack_that_all_need_costs_only_its_own_transitions(train, capsys):
    lost = train(RUN).summary["replay_size"]
    oldest = list(Path("run").rglob("*.arrow"))
    resume({"stop.steps": 1200})
    for file in oldest:
        cut_short(file)
    summary = resume({"stop.steps": 1300}).summary
    assert summary["replay_size"] == summary["env_steps"] - lost
    assert f"less {lost} of its transitions" in capsys.readouterr().err


def test_with_every_checkpoint_damaged_nothing_is_overwritten(train):
    train(RUN)
    cut_short(checkpoints()[0] / "arrays.safetensors")
    before = contents()
    with pytest.raises(InputError, match=r"every checkpoint.*init_from"):
        resume({"stop.steps": 900})
    assert contents() == before


def test_a_checkpoint_of_a_newer_format_is_refused(train):
    train(RUN)
    file = checkpoints()[0] / "checkpoint.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade distrl"):
        resume({"stop.steps": 900})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"network.hidden": [8]}, "network.hidden cannot change"),
        ({"agent.name": "mfec"}, "agent.name cannot change from dqn to mfec"),
        ({"learner.optimizer": "rmsprop"}, "learner.optimizer cannot change"),
        ({"agent.dueling": False}, "changes the network"),
        ({"env.frame_stack": 2}, "spaces, masks or preprocessing"),
        ({"run_dir": "elsewhere"}, "cannot change run_dir"),
    ],
)
def test_a_change_that_the_state_cannot_take_is_refused(train, change, words):
    config = (train(RUN | {"stop.steps": 200}).path / "config.yaml").read_text()
    with pytest.raises(InputError, match=words):
        resume(change | {"stop.steps": 900})
    assert Path("run/config.yaml").read_text() == config


def test_a_run_from_a_notebook_asks_for_its_env(train):
    def env():
        return tiny.Counter()

    train({"run_dir": "run", "stop.steps": 200}, env)
    with pytest.raises(InputError, match="env="):
        resume({"stop.steps": 400})
    assert resume({"stop.steps": 400}, env=env).summary["env_steps"] >= 400


def test_a_failed_run_saves_and_a_diverged_learner_does_not(train):
    faulty = {"env.id": f"{ROOT}/tests/tiny.py:Faulty", "env.kwargs": {"fault": "reward"}}
    with pytest.raises(RunError, match="nan in its reward"):
        train(RUN | faulty)
    assert len(checkpoints()) == 1
    with pytest.raises(RunError, match="no longer finite"):
        resume({"env.kwargs": {}, "learner.lr": 1e30, "replay.keep_on_change": True})
    assert len(checkpoints()) == 1
    assert resume({"learner.lr": 1e-3}).summary["status"] == "finished"


def test_a_worse_policy_never_replaces_a_best_one_that_is_newer_than_the_checkpoint(train):
    doors = {"run_dir": "run", "stop.steps": 60, "eval.every_steps": 300}
    assert train(doors, tiny.three_doors).summary["best_score"] < 1
    assert resume({"stop.steps": 900}).summary["best_score"] == 1
    shutil.rmtree(checkpoints()[-1])
    summary = resume({"stop.steps": 1200, "learner.lr": 0}).summary
    assert (summary["score"] < 1, summary["best_score"]) == (True, 1)
    assert distrl.evaluate("run").mean == 1


def lasting(length):
    return {"env.kwargs": {"lengths": [[length]]}, "eval.every_steps": 100, "eval.episodes": 1}


def header(name):
    return read_policy(f"run/{name}.safetensors").header


def test_with_another_env_the_old_best_is_kept_aside_and_no_longer_competes(train):
    train(RUN | lasting(9) | {"stop.score": 9})
    old = Path("run/best.safetensors").read_bytes()
    summary = resume(lasting(3) | {"stop.steps": 300, "replay.keep_on_change": True}).summary
    assert (summary["best_score"], summary["stop_reason"]) == (3, "stop.steps")
    assert Path("run/best-1.safetensors").read_bytes() == old
    assert header("best")["score"] == 3
    assert header("best")["env"]["kwargs"] == header("last")["env"]["kwargs"] == {"lengths": [[3]]}
    log = Path("run/train.log").read_text()
    assert "env.kwargs.lengths changes from [[9]] to [[3]]" in log
    assert "stop.steps changes from 600 to 300" in log
    # The settings stay changed when the run goes back to a checkpoint from before.
    shutil.rmtree(checkpoints()[-1])
    summary = resume({"stop.steps": 400, "env.step_timeout_seconds": 5}).summary
    assert (summary["best_score"], summary["stop_reason"]) == (3, "stop.steps")
    assert not Path("run/best-2.safetensors").exists()


def test_with_another_metric_the_old_best_no_longer_competes(train):
    class Long(tiny.Counter):
        def step(self, action):
            return *super().step(action)[:4], {"hits": 0.5}

    train({"run_dir": "run", "stop.steps": 200} | lasting(9), Long)
    summary = resume({"eval.metric": "hits", "stop.steps": 400}, env=Long).summary
    assert (summary["score_metric"], summary["best_score"]) == ("eval/hits", 0.5)
    assert (header("best-1")["score"], header("best")["score"]) == (9, 0.5)


@pytest.mark.parametrize("shards", [1, 2])
def test_after_each_kill_the_steps_agree_with_the_replay(train, monkeypatch, shards):
    """Many steps lie between a checkpoint's moment and its writing. A copy stands for a kill."""
    turns = itertools.cycle([False] * 200 + [True])
    monkeypatch.setattr(Recorder, "due", property(lambda _: next(turns)))
    settings = {"checkpoint.every_seconds": 1e-6, "stop.steps": None, "replay.shards": shards}
    settings |= {"agent.n_step": 1, "replay.capacity": 50_000, "replay.samples_per_insert": 0.5}
    steps = 0

    def copy_once_saved(summary):
        if (summary["checkpoint_steps"] or 0) > steps and not Path("killed").exists():
            shutil.copytree("run", "killed")
            return False
        return True

    for kills in range(1, 4):
        train(RUN | settings, resume=True, callback=copy_once_saved)
        shutil.rmtree("run")
        saved = CheckpointManager(Path("killed").rename("run"), print).newest()
        held = sum(
            pack.end - pack.first for holding in saved.replay for pack in holding.chunk_files
        )
        steps = saved.coordinator["env_steps"]
        # Each of the four envs may have had a step whose window was still open.
        assert 0 <= steps - held <= 4 * kills < held
    summary = resume({"stop.steps": steps + 10}).summary
    assert summary["env_steps"] - summary["replay_size"] == steps - held


@pytest.mark.slow
def test_after_sigkill_the_steps_agree_with_the_replay_and_an_envs_child_holds_no_lock():
    Path("forking.py").write_text(
        "import os, time\nfrom tests import tiny\n"
        "def make():\n"
        "    if os.fork() == 0:\n"
        "        os.close(1), os.close(2), time.sleep(100), os._exit(0)\n"
        "    return tiny.Counter()\n"
    )
    settings = {"runtime": "inline", "env.id": "forking.py:make", "stop.steps": None}
    settings |= {"checkpoint.every_seconds": 0.1, "replay.capacity": 10**6, "agent.n_step": 1}
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with live_command(Path("run"), settings, env=environment) as command:
        try:
            command.wait_for(lambda summary: summary["checkpoint_steps"])
            assert distrl.load_run("run").summary["status"] == "running"
            with pytest.raises(InputError, match="another command"):
                resume()
            command.process.kill()
            command.process.wait()
            assert command.survivors()
            assert distrl.load_run("run").summary["status"] == "failed"
            changes = {"stop.steps": 1, "replay.keep_on_change": True}
            summary = resume(changes, env=tiny.Counter).summary
            assert 0 <= summary["env_steps"] - summary["replay_size"] <= 4 < summary["env_steps"]
        finally:
            for child in command.survivors():
                child.kill()


@contextmanager
def failing(monkeypatch, place, number, times=1):
    """The `place`th opening, listing, renaming or removal in the run's folder fails, and as many
    later ones of that file as make `times`. Gives the calls so far."""
    calls = []

    def flaky(real):
        def call(path=".", *arguments, **options):
            if f"{os.sep}run{os.sep}" in str(path):
                calls.append(str(path))
                is_hit = len(calls) > place and str(path) == calls[place]
                if is_hit and calls[place:].count(str(path)) <= times:
                    raise OSError(number, os.strerror(number), str(path))
            return real(path, *arguments, **options)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(files, "PAUSES", (0, 0))
        for name in ("open", "listdir", "scandir", "rename", "replace", "unlink"):
            patch.setattr(os, name, flaky(getattr(os, name)))
        patch.setattr(io, "open", flaky(io.open))
        yield calls


def test_no_single_error_of_the_disk_harms_a_resume(train, monkeypatch):
    """Every fifth call in turn, to save time."""
    train(RUN | lasting(3) | {"stop.steps": 100})
    rows = len(resume({"stop.steps": 200}).metrics())
    Path("run").rename("stored")
    for place, number in zip(itertools.count(step=5), itertools.cycle([EIO, ESTALE, EMFILE])):
        shutil.copytree("stored", "run")
        with failing(monkeypatch, place, number) as calls:
            try:
                run = resume({"stop.steps": 204})
            except InputError:
                assert calls[place].endswith(("config.yaml", "source.json"))
                run = resume({"stop.steps": 204})
        assert run.summary["replay_size"] == run.summary["env_steps"] >= 204, calls[place]
        assert "checkpoint at 20" in Path("run/train.log").read_text()
        assert len(run.metrics()) >= rows
        assert not list(Path("run").rglob("*.damaged"))
        for folder in reversed(checkpoints()[-2:]):
            assert CheckpointManager(Path("run"), pytest.fail).newest()
            shutil.rmtree(folder)
        shutil.rmtree("run")
        if place >= len(calls):
            break
    assert place > 30


def test_a_checkpoint_that_cannot_be_read_is_neither_set_aside_nor_pruned(train, monkeypatch):
    train(RUN | {"stop.steps": 100})
    resume({"stop.steps": 200})
    manager, before = CheckpointManager(Path("run").absolute(), pytest.fail), contents()
    for action in (manager.newest, lambda: manager.prune(2, [])):
        with failing(monkeypatch, math.inf, EIO) as calls:
            action()
        for place in range(len(calls)):
            with failing(monkeypatch, place, EIO, math.inf), pytest.raises(RunError, match="read"):
                action()
    assert contents() == before


def contents():
    return {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}


def test_stray_files_are_ignored_and_left_alone(train, capsys):
    rows = len(train(RUN | {"stop.steps": 100}).metrics())
    names = ("Thumbs.db", "7", "000009", "000000 (copy).parquet", "._old.arrow", "@eaDir/index")
    folders = ("metrics", "checkpoints", "checkpoints/chunks")
    strays = [Path("run", folder, name) for folder in folders for name in names]
    for file in strays:
        files.write_text(file, "stray")
    assert len(distrl.load_run("run").metrics()) == rows
    resume({"stop.steps": 200})
    summary = resume({"stop.steps": 300}).summary
    assert summary["replay_size"] == summary["env_steps"]
    assert ({file.read_text() for file in strays}, capsys.readouterr().err) == ({"stray"}, "")


@pytest.mark.parametrize("name", ["dqn", "nec"])
def test_init_from_gives_a_new_run_its_weights(train, name):
    first = train({"stop.steps": 500}, tiny.three_doors, name)
    idle = {"init_from": first.path, "replay.warmup": 5000, "stop.steps": 8, "seed": 1}
    second = train(idle, tiny.three_doors, name)
    assert second.summary["updates"] == 0
    assert distrl.evaluate(second, 30).mean == 1
    with pytest.raises(InputError, match="init_from do not fit"):
        train(idle | {"network.hidden": [5]}, tiny.three_doors, name)
    with pytest.raises(InputError, match="not a policy of reinforce"):
        train(idle, tiny.three_doors, "reinforce")


def test_snapshots_are_numbered_policies_and_all_are_kept(train):
    train(RUN | {"checkpoint.snapshot_every_steps": 250})
    resume({"stop.steps": 1100})
    found = sorted(Path("run/snapshots").iterdir())
    assert [int(file.stem) for file in found] == [250, 500, 750, 1000]
    values = [distrl.load_policy(file).value([0, 0, 0]) for file in found]
    assert len(set(values)) == 4


def test_the_commands_start_continue_and_leave_a_finished_run_alone():
    command = ["train", "dqn", *words(QUICK | RUN), "--resume"]
    assert distrl_in_process(*command).returncode == 0
    summary = Path("run/summary.json").read_text()
    again = distrl_in_process(*command)
    assert (again.returncode, "has reached stop.steps" in again.stdout) == (0, True)
    assert Path("run/summary.json").read_text() == summary
    assert distrl_in_process("resume", "run", "stop.steps=900").returncode == 0
    assert distrl.load_run("run").summary["replay_size"] >= 900


def test_what_is_not_a_run_is_refused(train):
    with pytest.raises(InputError, match="is not a run"):
        resume(path="nowhere")
    with pytest.raises(InputError, match="Add run_dir"):
        train(resume=True)


def test_a_run_whose_checkpoints_were_deleted_is_left_as_it_is(train):
    run = train({"env.id": "CartPole-v1", "stop.steps": 100})
    shutil.rmtree(run.path / "checkpoints")
    before = run.metrics()
    assert distrl.resume(run.path, progress=False).metrics() == before
    with pytest.raises(distrl.InputError, match="are gone"):
        distrl.resume(run.path, {"stop.steps": 200})


def test_turning_evaluation_off_keeps_the_policy_that_it_chose(train):
    run = train({"env.id": "CartPole-v1", "stop.steps": 300, "eval.every_steps": 100})
    best, score = (run.path / "best.safetensors").read_bytes(), run.summary["best_score"]
    distrl.resume(run.path, {"stop.steps": 304, "eval.every_steps": None}, progress=False)
    assert ((run.path / "best.safetensors").read_bytes(), run.summary["best_score"]) == (
        best,
        score,
    )


def test_damaged_metrics_do_not_stop_a_resume(train, capsys):
    run = train({"env.id": "CartPole-v1", "stop.steps": 100})
    (run.path / "metrics" / "000000.parquet").write_bytes(b"PAR1")
    assert len(distrl.resume(run.path, {"stop.steps": 200}, progress=False).metrics())
    assert "the curves lack its rows" in capsys.readouterr().err


@pytest.mark.parametrize("change", [{"agent.capacity": 5}, {"agent.gamma": 0.5}])
def test_what_a_dictionary_cannot_follow_is_refused(train, change):
    run = train({"env.id": "CartPole-v1", "stop.steps": 200}, None, "mfec")
    with pytest.raises(distrl.InputError, match=next(iter(change))):
        distrl.resume(run.path, change | {"stop.steps": 400})


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        # Both heads are three wide.
        (
            "dqn",
            {"env.id": f"{ROOT}/tests/tiny.py:three_doors", "agent.dueling": False},
            "other spaces",
        ),
        ("dqn", {"agent.reward_scale": 2}, r'agent.reward_scale="auto"\. Set the same'),
        ("mfec", {"agent.gamma": 0.5}, "agent.gamma="),
    ],
)
def test_init_from_refuses_weights_that_mean_something_else(train, name, change, complaint):
    first = train({"env.id": "CartPole-v1", "stop.steps": 100}, preset=name)
    with pytest.raises(InputError, match=complaint):
        train({"env.id": "CartPole-v1", "init_from": first.path} | change, preset=name)


def test_edits_to_the_config_apply_and_an_unchanged_one_undoes_no_override(capsys):
    def again(text, *overrides):
        Path("shop.yaml").write_text(f"{start}{text}")
        distrl.train("shop.yaml", ["run_dir=run", *overrides], resume=True)
        return make_plan("run/config.yaml").config

    own = {key: value for key, value in QUICK.items() if key not in ("stop.steps", "learner.lr")}
    start = f"extends: dqn\nenv.id: {quirks.__file__}:Shop\n"
    start += "".join(f"{key}: {json.dumps(value)}\n" for key, value in own.items())
    again("stop.steps: 100\nlearner.lr: 0.1\nagent.gamma: 0.5\nenv.kwargs: {a: 1, b: 1}")
    keep = "replay.keep_on_change=true"
    resume(["stop.steps=150", "learner.lr=0.01", "env.kwargs.b=5", keep])
    config = again("stop.steps: 200\nlearner.lr: 0.1\nenv.kwargs: {a: 2, b: 1}", keep)
    assert (config.stop.steps, config.learner.lr, config.agent.gamma) == (200, 0.01, 0.99)
    assert (config.env.kwargs, config.replay.keep_on_change) == ({"a": 2, "b": 5}, None)
    assert "stop.steps changes from 150 to 200" in capsys.readouterr().out


def test_an_edit_cannot_be_told_from_an_override_in_a_run_of_an_earlier_release():
    shutil.copytree(ROOT / "tests/fixtures/format-2/ppo", "run")
    Path("own.yaml").write_text("extends: ppo\nenv.id: CartPole-v1\nstop.steps: 300")
    with pytest.raises(InputError, match=r"add stop\.steps=300, or stop\.steps=160"):
        distrl.train("own.yaml", {"run_dir": "run"}, resume=True)
    run = distrl.train("own.yaml", {"run_dir": "run", "stop.steps": 300}, resume=True)
    assert run.summary["env_steps"] >= 300


def test_a_resume_with_another_env_asks_what_becomes_of_the_replay(train):
    def contents():
        return {one: one.read_bytes() for one in Path("run").rglob("[!.]*") if one.is_file()}

    shutil.copy(quirks.__file__, "first.py")
    train({"run_dir": "run", "env.id": "first.py:Shop", "stop.steps": 600, "agent.gamma": 0})
    Path("first.py").rename("moved.py")
    resume({"env.id": "moved.py:Shop", "stop.steps": 604})
    before, other = contents(), {"env.kwargs.sign": -1, "stop.steps": 1200}
    with pytest.raises(InputError, match=r"changes env\.kwargs\.sign.*keep_on_change=false"):
        resume(other)
    assert contents() == before
    run = resume(other | {"replay.keep_on_change": False})
    assert (run.summary["replay_size"], distrl.evaluate(run).mean) == (596, 0)
    shutil.rmtree("run/checkpoints")
    Path("run/checkpoints-1").rename("run/checkpoints")
    assert CheckpointManager(Path("run"), pytest.fail).newest().coordinator["env_steps"] == 604


def test_init_from_goes_on_exploring_where_its_policy_ended(train):
    def epsilon(source, settings=None):
        return make_plan(
            "dqn", QUICK | {"init_from": source} | (settings or {}), quirks.Lamp
        ).config.agent.epsilon

    falling = {"start": 1.0, "end": 0.0, "steps": 400}
    half, whole = (
        train({"agent.epsilon": falling, "stop.steps": n}, quirks.Lamp).path for n in (200, 800)
    )
    assert epsilon(half).model_dump() == {"start": 0.5, "end": 0, "steps": 200}
    assert (epsilon(whole), epsilon(whole, {"agent.epsilon": 0.3})) == (0, 0.3)
    assert set(
        curve(train({"init_from": whole, "stop.steps": 60}, quirks.Lamp), "train/score")
    ) == {5}


def test_editing_one_part_of_a_schedule_keeps_the_override_of_another(train):
    settings = {k: v for k, v in QUICK.items() if k != "learner.lr"} | {"run_dir": "run"}
    for steps, more in ((100, {"learner.lr.start": 0.02}), (200, {})):
        Path("own.yaml").write_text(
            f"extends: dqn\nlearner.lr: {{start: 0.01, end: 0, steps: {steps}}}"
        )
        distrl.train(
            "own.yaml", settings | more | {"stop.steps": steps}, env=tiny.Noise, resume=True
        )
    lr = make_plan("run/config.yaml").config.learner.lr
    assert (lr.start, lr.steps) == (0.02, 200)
