"""Policies by URL, from a server of the test's own on loopback."""

import base64
import hashlib
import logging
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import fsspec
import pytest

import distrl
from distrl.storage import downloads
from tests.support import TINY


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(name := self.path.partition("?")[0])
        self.server.login = self.headers["Proxy-Authorization"]
        body = self.server.files.get(name)
        self.server.logins.append(self.headers["Authorization"])
        if self.server.wanted_login not in (None, self.headers["Authorization"]):
            self.send_response(401)
        elif self.server.troubles:
            self.send_response(self.server.troubles.pop())
            self.send_header("Retry-After", self.server.wait)
        elif name in self.server.moves:
            self.send_response(302)
            self.send_header("Location", self.server.moves[name])
        elif body is None:
            self.send_response(404)
        else:
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest()[:8])
        self.end_headers()
        if name == "/stalled":
            self.server.closing.wait()
        elif body:
            self.wfile.write(body[: len(body) // 2] if self.server.cuts else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(train, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    run = train({"env.id": f"{TINY}:three_doors", "stop.steps": 500})
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.policy = (run.path / "last.safetensors").read_bytes()
    server.files, server.asked, server.cuts = {"/policy": server.policy}, [], False
    server.moves, server.troubles = {"/moved": "/policy", "/loop": "/loop"}, []
    server.logins, server.wanted_login, server.wait = [], None, "3600"
    server.url, server.closing = f"http://127.0.0.1:{server.server_port}", threading.Event()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def answers(url):
    return list(map(distrl.load_policy(url).act, range(3)))


def cached():
    return [file for file in Path("cache").rglob("*") if file.is_file()]


def test_a_redirect_is_followed_and_an_unchanged_file_is_not_read_again(server):
    assert answers(f"{server.url}/moved") == [0, 1, 2]
    assert server.asked == ["/moved", "/policy"]
    before = {file: file.stat().st_ino for file in cached()}
    assert answers(f"{server.url}/moved") == [0, 1, 2]
    assert {file: file.stat().st_ino for file in cached()} == before


def test_a_changed_file_replaces_the_cached_one(server, train):
    old = distrl.load_policy(f"{server.url}/policy").value(0)
    run = train({"env.id": f"{TINY}:three_doors", "stop.steps": 100, "seed": 1})
    server.files["/policy"] = (run.path / "last.safetensors").read_bytes()
    new = distrl.load_policy(f"{server.url}/policy").value(0)
    assert old != new == distrl.load_policy(run.path).value(0)


def test_with_a_checksum_the_cache_needs_no_server_unless_it_is_damaged(server):
    url = f"{server.url}/policy#sha256={hashlib.sha256(server.policy).hexdigest().upper()}"
    assert answers(url) == answers(url) == [0, 1, 2]
    assert len(server.asked) == 1
    cached()[0].write_bytes(server.policy[:-4] + b"oops")
    assert (answers(url), len(server.asked)) == ([0, 1, 2], 2)


def test_the_cache_stands_in_for_a_server_that_has_gone(server, capsys):
    answers(f"{server.url}/policy")
    server.shutdown()
    server.server_close()
    assert answers(f"{server.url}/policy") == [0, 1, 2]
    assert "earlier download" in capsys.readouterr().err
    with pytest.raises(distrl.InputError, match="cannot reach"):
        answers(f"{server.url}/other")


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        ("/absent?signature=secret", "/absent answered 404 Not Found"),
        (f"/policy#sha256={'0' * 64}", "has the SHA-256"),
        ("/policy#md5=abc", "64 hexadecimal digits"),
        ("/page", "/page is a web page"),
        ("/half", "/half is not a distrl policy, or is damaged"),
        ("/loop", "/loop answered 302 Found"),
        ("x/policy?signature=secret", "not a URL that can be opened"),
    ],
)
def test_what_is_not_the_policy_is_refused_and_not_cached(server, end, cause):
    server.files |= {"/page": b"\n<!DOCTYPE html><p>Sign in", "/half": server.policy[:-100]}
    with pytest.raises(distrl.InputError, match=cause) as raised:
        answers(server.url + end)
    assert ("secret" in str(raised.value), cached()) == (False, [])


def test_a_busy_server_is_asked_three_times_whatever_wait_it_names(server):
    server.troubles = [503] * 3
    with pytest.raises(distrl.InputError, match="answered 503 Service Unavailable"):
        answers(f"{server.url}/policy")
    server.troubles = [429, 502]
    assert (answers(f"{server.url}/policy"), len(server.asked)) == ([0, 1, 2], 6)


def test_a_passing_refusal_is_retried_after_the_wait_that_it_names(server, monkeypatch):
    waits = []
    monkeypatch.setattr("urllib3.util.retry.time", mock.Mock(sleep=waits.append))
    for status, server.wait in ((429, "2"), (408, "soon"), (503, "3600")):
        server.troubles = [status]
        assert answers(f"{server.url}/policy") == [0, 1, 2]
    assert (len(server.asked), waits) == (6, [2])
    server.troubles = [429] * 3
    assert answers(f"{server.url}/policy") == [0, 1, 2]  # From the cache.


def test_a_login_goes_to_its_own_server_and_no_other(server):
    server.wanted_login = f"Basic {base64.b64encode('me:sé/cr@t'.encode()).decode()}"
    url = server.url.replace("//", "//me:sé%2Fcr@t@")
    server.moves["/moved"] = f"{server.url}/policy"
    assert answers(f"{url}/moved") == [0, 1, 2]
    server.moves["/away"] = f"http://localhost:{server.server_port}/policy"
    with pytest.raises(distrl.InputError, match=r"401 Unauthorized\. Give a valid login"):
        answers(f"{url}/away")
    assert server.logins == [server.wanted_login] * 3 + [None]


@pytest.mark.parametrize("sign", "/?#")
def test_a_password_that_breaks_the_url_is_not_shown(sign):
    with pytest.raises(distrl.InputError, match=r"for http://127.0.0.1/policy holds .* %2F"):
        answers(f"http://me:se{sign}cret@127.0.0.1/policy")


@pytest.mark.parametrize("url", ["http://a:80/b@c", "http://[::1]/b@c", "zip://a::s3://b/c@d"])
def test_an_at_sign_in_a_path_is_no_login(url):
    assert downloads.shown(url) == url


def test_no_secret_reaches_a_message_or_the_callers_log(server, caplog):
    server.shutdown()
    server.server_close()
    caplog.set_level(logging.DEBUG)
    with pytest.raises(distrl.InputError, match=r"cannot reach .*refused") as raised:
        answers(server.url.replace("//", "//me:secret@") + "/policy?signature=secret")
    assert "secret" not in str(raised.value) + caplog.text


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_the_environments_proxy_is_chosen_anew_after_a_redirect(server, monkeypatch, scheme):
    """The server is its own proxy, and is then asked for a whole URL."""
    monkeypatch.setenv("http_proxy", f"{scheme}me:p%40ss@127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    far = f"http://localhost:{server.server_port}/far"
    server.moves["/moved"], server.files[far] = far, server.policy
    assert answers(f"{server.url}/moved") == [0, 1, 2]
    assert server.asked == ["/moved", far]
    assert server.login == f"Basic {base64.b64encode(b'me:p@ss').decode()}"


def test_a_cut_or_stalled_download_leaves_nothing(server, monkeypatch):
    server.cuts, server.files["/stalled"] = True, server.policy
    monkeypatch.setattr(downloads, "SECONDS_OF_SILENCE", 1)
    for name in ("policy", "stalled"):
        with pytest.raises(distrl.InputError, match=r"was cut .* Try again"):
            answers(f"{server.url}/{name}")
    assert cached() == []
    server.cuts = False
    assert answers(f"{server.url}/policy") == [0, 1, 2]


def test_code_that_a_url_names_is_not_imported_unasked(server, train):
    Path("marked.py").write_text(
        "import pathlib, torch\nfrom tests.tiny import three_doors\n"
        "pathlib.Path('imported').touch()\n"
        "def eyes(space):\n    return torch.nn.Linear(3, 3)\n"
    )
    for name, more in (("/env", {}), ("/eyes", {"network.encoder": "marked.py:eyes"})):
        run = train({"env.id": "marked.py:three_doors", "stop.steps": 100} | more)
        server.files[name] = (run.path / "last.safetensors").read_bytes()
    Path("imported").unlink()
    del sys.modules["marked"]
    for name in ("/env", "/eyes"):
        with pytest.raises(distrl.InputError, match="--trust-code"):
            distrl.evaluate(server.url + name, 1)
    assert not Path("imported").exists()
    assert distrl.evaluate(f"{server.url}/eyes", 1, trust_code=True).lengths == [1]
    assert Path("imported").exists()
    del sys.modules["marked"]


def test_other_protocols_and_init_from(server, train):
    with fsspec.open("memory://policies/doors", "wb") as file:
        file.write(server.policy)
    assert answers("memory://policies/doors") == [0, 1, 2]
    for url, cause in (("memory://absent", "no file"), ("nonesuch://a", "not known")):
        with pytest.raises(distrl.InputError, match=cause):
            answers(url)
    settings = {"env.id": f"{TINY}:three_doors", "init_from": f"{server.url}/policy"}
    assert answers(train(settings | {"stop.steps": 8}).path) == [0, 1, 2]


def test_the_password_of_init_from_reaches_no_file_or_message(server, train, capsys):
    server.wanted_login = f"Basic {base64.b64encode(b'me:hunter2').decode()}"
    url = server.url.replace("//", "//me:hunter2@") + "/policy"
    run = train({"env.id": f"{TINY}:three_doors", "init_from": url, "stop.steps": 8})
    assert answers(distrl.resume(run.path, {"stop.steps": 16}, progress=False).path) == [0, 1, 2]
    assert (
        f"init_from: {server.url.replace('//', '//${secret}@')}/policy"
        in (run.path / "config.yaml").read_text()
    )
    files = [file for file in Path().rglob("*") if file.is_file()]
    assert [file.name for file in files if b"hunter2" in file.read_bytes()] == ["secrets.json"]
    with pytest.raises(distrl.InputError, match="is not KEY=VALUE") as raised:
        distrl.train("dqn", [url])
    assert "hunter2" not in str(raised.value) + str(capsys.readouterr())
