"""Runs at a URL: on moto's S3 server on loopback, and on `file://`."""

import functools
import http.server
import json
import random
import shutil
import signal
import socket
import threading
import time
from pathlib import Path

import pytest
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from werkzeug.serving import make_server

import distrl
from distrl.errors import InputError, RunError
from distrl.roles.messages import Metric
from distrl.storage import lease, metrics
from distrl.storage.remote import mirror
from distrl.storage.remote.bucket import Bucket
from tests import quirks
from tests.support import (
    COMMAND,
    QUICK,
    TINY,
    distrl_command,
    distrl_in_process,
    launched,
    wait_until,
    words,
)
from tests.test_secrets import holding

COUNTER = {"env.id": f"{TINY}:Counter", "stop.steps": 300}


class Server:
    """While it is away it refuses every request, and keeps what it holds."""

    def __init__(self):
        self.is_away, self.uploads = False, []
        self._application = DomainDispatcherApplication(create_backend_app)
        self.http = make_server("127.0.0.1", 0, self._answer, threaded=True)
        threading.Thread(target=self.http.serve_forever, daemon=True).start()

    def _answer(self, request, respond):
        if self.is_away:
            respond("403 Forbidden", [])
            return [b""]
        self.uploads += [request["PATH_INFO"]] * (request["REQUEST_METHOD"] == "PUT")
        return self._application(request, respond)


@pytest.fixture(autouse=True)
def _machine(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "machine"))
    monkeypatch.setattr(mirror, "SECONDS_TO_SETTLE", 0)
    monkeypatch.setattr(lease, "SECONDS_BETWEEN_BEATS", 0.2)
    monkeypatch.setattr(mirror, "SECONDS_BETWEEN_PASSES", 0.2)


@pytest.fixture
def server(monkeypatch, tmp_path):
    server = Server()
    settings = {"ACCESS_KEY_ID": "none", "SECRET_ACCESS_KEY": "none", "DEFAULT_REGION": "us-east-1"}
    settings |= {
        "EC2_METADATA_DISABLED": "true",
        "ENDPOINT_URL": f"http://127.0.0.1:{server.http.port}",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    server.url = f"s3://runs-{server.http.port}/maze"
    Bucket(server.url)._system.mkdir(f"runs-{server.http.port}")
    yield server
    server.http.shutdown()


def test_every_command_takes_the_url_on_an_empty_machine(train, server):
    settings = COUNTER | {"run_dir": server.url, "eval.every_steps": 100}
    train(settings)
    assert not Path("s3:").exists()
    names = [name.rpartition("maze/")[2] for name in server.uploads]
    assert names.index("checkpoints/000001/checkpoint.json") > max(
        place for place, name in enumerate(names) if name.endswith(".arrow")
    )
    shutil.rmtree("machine")
    with pytest.raises(InputError, match="already holds a run"):
        train(settings)
    server.uploads.clear()
    after = train(settings | {"stop.steps": 500}, resume=True).summary
    assert after["replay_size"] == after["env_steps"] >= 500
    assert sum(name.endswith(".arrow") for name in server.uploads) == 1
    shutil.rmtree("machine")
    assert json.loads(distrl_in_process("status", server.url, "--json").stdout) == after
    assert max(distrl.load_run(server.url).metrics()["env_steps"].to_pylist()) == after["env_steps"]
    assert distrl_in_process("export", server.url, "--replay", "a.parquet").stdout.startswith(
        f"Wrote {after['env_steps']} "
    )
    assert (
        distrl_in_process("report", server.url.rpartition("/")[0], "--out", "a.html").returncode
        == 0
    )
    assert f"{server.url}/best.safetensors" in Path("a.html").read_text()
    assert "--trust-code" in distrl_in_process("eval", server.url).stderr
    assert distrl_in_process("eval", server.url, "--trust-code").returncode == 0


def test_a_store_that_is_away_delays_nothing_and_loses_nothing(train, server, capsys):
    log = Bucket(server.url).local_folder("runs") / "train.log"
    states = iter([("Training goes on", True), ("has caught up", False)])
    awaited = ["mirrored to"]

    def callback(summary):
        if awaited[0] in log.read_text():
            awaited[0], server.is_away = next(states, ("", False))
        return bool(awaited[0])

    settings = {"run_dir": server.url, "stop.steps": None, "checkpoint.every_seconds": 0.5}
    summary = train(COUNTER | settings | {"replay.capacity": 10**6}, callback=callback).summary
    assert capsys.readouterr().err.count("warning:") == 2
    shutil.rmtree("machine")
    more = {"stop.steps": summary["env_steps"] + 1}
    after = distrl.resume(server.url, more, trust_code=True, progress=False).summary
    assert after["replay_size"] == after["env_steps"] > summary["env_steps"]


def test_an_end_that_missed_the_store_is_uploaded_by_the_same_command(train, server, monkeypatch):
    def leave(summary):
        server.is_away = True

    monkeypatch.setattr(mirror, "SECONDS_TO_GIVE_UP", 0.3)
    monkeypatch.setattr(lease, "SECONDS_TO_EXPIRE", 0.3)
    with pytest.raises(RunError, match="has not reached"):
        train(settings := COUNTER | {"run_dir": server.url}, callback=leave)
    server.is_away = False
    monkeypatch.setattr(mirror, "SECONDS_TO_GIVE_UP", 100)
    (mark := Bucket(server.url).local_folder("runs") / "mark").touch()
    with monkeypatch.context() as patch:
        patch.setattr(mirror.Mirror, "_catch_up", lambda *_: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt), mirror.Mirror(server.url).working(resumes=True):
            pass
    assert train(settings, resume=True).summary == distrl.load_run(server.url).summary
    assert mark.exists(), "a resume that died at its start made the next one clear the folder"


def test_what_a_cleaner_took_from_the_local_folder_comes_back_from_the_store(train, tmp_path):
    url = f"file://{tmp_path}/store"
    train(settings := COUNTER | {"run_dir": url})
    packs = list(Path("machine").rglob("*.arrow"))
    for pack in packs:
        pack.unlink()
    after = train(settings | {"stop.steps": 500}, resume=True).summary
    assert packs
    assert after["replay_size"] == after["env_steps"] >= 500


def test_a_run_that_died_in_its_first_upload_starts_again(train, tmp_path):
    url = f"file://{tmp_path}/store"
    train(settings := COUNTER | {"run_dir": url})
    shutil.rmtree("machine")
    for name in set(Bucket(url).listing()) - {"config.yaml", lease.name_of(1)}:
        Bucket(url).remove(name)
    assert train(settings, resume=True).summary["status"] == "finished"


def test_a_driver_that_is_replaced_in_mid_upload_sends_no_manifest(train, tmp_path, monkeypatch):
    url, upload = f"file://{tmp_path}/store", Bucket.upload

    def upload_and_be_replaced(bucket, name, content):
        upload(bucket, name, content)
        if name.endswith(".arrow"):
            thief = lease.holder(bucket)._replace(token="another")
            upload(bucket, lease.name_of(2), json.dumps(thief._asdict()).encode())

    monkeypatch.setattr(lease, "SECONDS_BETWEEN_BEATS", 600)
    monkeypatch.setattr(Bucket, "upload", upload_and_be_replaced)
    with pytest.raises(RunError, match="another driver has taken"):
        train(COUNTER | {"run_dir": url})
    assert not list(Path("store").rglob("checkpoint.json"))


def test_a_second_driver_is_refused_and_one_that_is_replaced_stops(train, tmp_path, monkeypatch):
    url, seen = f"file://{tmp_path}/store", []

    def callback(summary):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another"))
        if not seen:
            seen.append(distrl.load_run(url).summary["status"])
            with pytest.raises(InputError, match=f"in use by process .* on {socket.gethostname()}"):
                train(COUNTER | {"run_dir": url}, resume=True)
        thief = lease.holder(Bucket(url))._replace(token="another")
        Bucket(url).upload(lease.name_of(2), json.dumps(thief._asdict()).encode())

    with pytest.raises(RunError, match="another driver has taken"):
        train(COUNTER | {"run_dir": url, "stop.steps": None}, callback=callback)
    assert seen[0] in ("starting", "running")


def test_it_imports_only_the_code_that_the_caller_names(train, tmp_path):
    url = f"file://{tmp_path}/store"
    train(COUNTER | {"run_dir": url})
    with pytest.raises(InputError, match=r"would import .*tiny.py:Counter"):
        distrl.resume(url, {"stop.steps": 400})
    shutil.copy(TINY, "moved.py")
    more = {"stop.steps": 400, "env.id": "moved.py:Counter"}
    assert distrl.resume(url, more, progress=False).summary["env_steps"] >= 400
    shutil.rmtree("machine")
    with (tmp_path / "store" / "config.yaml").open("a") as file:
        file.write("network.encoder: planted.py:Eyes\n")
    with pytest.raises(InputError, match="not as distrl writes it"):
        distrl.resume(url, more)


@pytest.mark.parametrize(
    ("url", "message"), [("nowhere://a/b", "cannot use"), ("https://127.0.0.1:9/a", "web address")]
)
def test_a_url_that_cannot_hold_a_run_is_refused(train, url, message):
    with pytest.raises(InputError, match=message):
        train(COUNTER | {"run_dir": url})
    assert distrl_in_process("sweep", "cartpole", "--seeds", 1, "--out", url).returncode == 2


@pytest.mark.slow
def test_a_killed_driver_goes_on_with_its_replay_on_an_empty_machine(server):
    settings = (
        QUICK | COUNTER | {"run_dir": server.url, "stop.steps": None, "replay.capacity": 10**7}
    )
    command = [
        *COMMAND,
        "train",
        "dqn",
        *words(settings | {"checkpoint.every_seconds": 0.5}),
        "--resume",
    ]
    bucket, rng, saved = Bucket(server.url), random.Random(0), 0

    def checkpoint_steps():
        return json.loads(bucket.read("summary.json") or "{}").get("checkpoint_steps") or 0

    for _ in range(2):
        with launched(command, None):
            wait_until(lambda saved=saved: checkpoint_steps() > saved)
            time.sleep(rng.uniform(0, 5))
        saved = checkpoint_steps()
        shutil.rmtree("machine")
    run = distrl.resume(server.url, {"stop.steps": 1}, trust_code=True, progress=False)
    assert run.summary["env_steps"] >= saved
    assert run.summary["replay_size"] == pytest.approx(run.summary["env_steps"], abs=30)
    assert "not complete" not in (run.path / "train.log").read_text()


@pytest.mark.parametrize("store", ["s3", "file"])
def test_of_two_drivers_that_found_a_lease_free_only_one_takes_it(server, tmp_path, store):
    url = server.url if store == "s3" else f"file://{tmp_path}/store"
    first, second = lease.Lease(Bucket(url)), lease.Lease(Bucket(url))
    first.take()
    with pytest.raises(lease.Taken, match="process"):
        second.take()
    assert first.renew(lets_go=True)
    lease.Lease(Bucket(url)).take()
    assert not first.renew()


def test_tensorboards_traffic_grows_with_the_runs_length(tmp_path, monkeypatch):
    upload, sent = Bucket.upload, []

    def counting(bucket, name, source):
        sent.extend([source.stat().st_size] if name.startswith("tensorboard") else [])
        upload(bucket, name, source)

    monkeypatch.setattr(Bucket, "upload", counting)
    monkeypatch.setattr(mirror.Mirror, "_mirror", lambda _: None)
    monkeypatch.setattr(metrics, "BYTES_PER_EVENT_FILE", 20_000)
    with (copy := mirror.Mirror(f"file://{tmp_path}/store")).working(False) as folder:
        writer = metrics.MetricsWriter(folder)
        for step in range(100):
            writer.add([Metric(step, step, f"metric {index}", 1.0) for index in range(20)])
            copy._pass(is_last=step == 99)
    assert sum(sent) < 4 * sum(one.stat().st_size for one in Path("store/tensorboard").iterdir())
    assert len(EventAccumulator("store/tensorboard").Reload().Scalars("metric 0")) == 100


def test_a_store_that_cannot_hold_a_run_is_refused_with_those_that_can(train):
    with pytest.raises(InputError, match=r"cannot hold a run.*s3://"):
        train(COUNTER | {"run_dir": "sftp://127.0.0.1:9/run"})


@pytest.mark.slow
@pytest.mark.usefixtures("offline_trackers")
def test_of_all_that_is_written_or_printed_only_one_file_holds_a_secret(server, train):
    Path("paid.py").write_text("wrap = lambda env, **keys: env")
    source = train({"env.id": f"{quirks.__file__}:Shop", "stop.steps": 8}).path / "best.safetensors"
    files = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Quiet, directory=source.parent)
    )
    threading.Thread(target=files.serve_forever, daemon=True).start()
    secrets = [
        "env.kwargs.api_key=a-MARKER",
        "env.kwargs.db=postgres://me:b-MARKER@db/prices?access_token=c-MARKER",
        "env.wrappers=[{paid.py:wrap: {credentials: {id: d-MARKER}}}]",
        f"init_from=http://me:e-MARKER@127.0.0.1:{files.server_port}/{source.name}?Signature=f-MARKER",
    ]
    settings = words(QUICK | {"stop.steps": 200, "eval.every_steps": 100})
    common = "dqn", f"env.id={quirks.__file__}:Shop", *settings, *secrets
    commands = [
        ["train", *common, "trackers=[mlflow,wandb]", f"run_dir={server.url}"],
        ["sweep", *common, "--out", "sweep", "--dry-run"],
        ["sweep", *common, "--out", "sweep"],
        ["check", *common, "--json"],
        ["report", "sweep", server.url, "--out", "report.html"],
        ["export", server.url, "--onnx", "a.onnx", "--replay", "a.parquet", "--trust-code"],
        ["status", server.url, "--json"],
    ]
    for command in commands:
        done = distrl_command(*command)
        assert (done.returncode, "MARKER" in done.stdout + done.stderr) == (0, False), done
        assert "warning" not in done.stderr
    files.shutdown()
    bucket = Bucket(server.url)
    assert not [name for name in bucket.listing() if b"MARKER" in bucket.read(name)]
    assert holding("MARKER") == ["secrets.json"] * 2
    assert all(holding(f"{letter}-MARKER") for letter in "abcdef")


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass
