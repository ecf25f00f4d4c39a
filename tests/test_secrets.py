"""A secret is kept in one file of its run, and goes nowhere else."""

import json
import shutil
from pathlib import Path

import pytest

import distrl
from distrl.errors import InputError
from distrl.policies.policy_file import read_policy, save_policy
from distrl.redaction import MARK, masked
from tests import quirks
from tests.support import ROOT, distrl_in_process, words

SHOP = {"env.id": f"{quirks.__file__}:Shop", "stop.steps": 100, "eval.every_steps": 100}


def holding(marker, folder="."):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return sorted(file.name for file in files if marker.encode() in file.read_bytes())


def given_to_env(policy, **options):
    return policy.make_env(**options).unwrapped.others


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ({"apiKey": "a"}, {"apiKey": MARK}),
        ({"AWS_SECRET_ACCESS_KEY": "a"}, {"AWS_SECRET_ACCESS_KEY": MARK}),
        ({"credentials": {"id": ["a"], "port": 5}}, {"credentials": {"id": [MARK], "port": 5}}),
        ({"password": 1234}, {"password": MARK}),
        ({"headers": {"X-Api-Key": "a"}}, {"headers": {"X-Api-Key": MARK}}),
        ("postgres://me:a@host/db", f"postgres://{MARK}@host/db"),
        ("https://host/p?X-Amz-Signature=a&day=1", f"https://host/p?X-Amz-Signature={MARK}&day=1"),
        ("https://host/p?sig=a", f"https://host/p?sig={MARK}"),
        ("Server=db;Password=a;", f"Server=db;Password={MARK};"),
        (["sim", "--token=a"], ["sim", f"--token={MARK}"]),
        (["sim", "--password", "a"], ["sim", "--password", MARK]),
        ("https://${env:USER}:a@host", f"https://{MARK}@host"),
        ("postgres://me:a/b@host/db", f"postgres://{MARK}@host/db"),
        ({"password": "a${env:REST}"}, {"password": MARK}),
        (
            "Password='a b';https://host#access_token=c",
            f"Password={MARK};https://host#access_token={MARK}",
        ),
        ("Authorization: Bearer a", f"Authorization: {MARK}"),
        ('{"api_key": "a"}', f'{{"api_key": {MARK}}}'),
        ("http://host:80/users/me@host", None),
        ({"max_tokens": 9, "tokenizer": "bpe", "key": "north", "secretary": "no"}, None),
        ({"token": "${env:TOKEN}", "url": "https://me:${env:WORD}@host"}, None),
        ("ssh://git@host/repo", None),
    ],
)
def test_what_is_a_secret(value, stored):
    assert masked(value)[0] == (stored or value)


def test_a_run_finds_its_secrets_again_and_a_lone_policy_asks_for_them(train):
    kwargs = {"api_key": "k-marker", "eos_token": "the-end"}
    run = train(SHOP | {"env.kwargs": kwargs, "env.not_secret": ["eos_token"]})
    assert holding("k-marker") == ["secrets.json"]
    assert (run.path / "secrets.json").stat().st_mode & 0o777 == 0o600
    assert "the-end" in (run.path / "config.yaml").read_text()
    distrl.resume(run, {"stop.steps": 200}, progress=False)
    assert given_to_env(distrl.load_policy(run)) == kwargs
    distrl.resume(run, {"stop.steps": 300, "env.kwargs.api_key": "new-marker"}, progress=False)
    assert (holding("k-marker"), holding("new-marker")) == ([], ["secrets.json"])
    assert not list(run.path.glob("best-*")), "a new secret is no change"
    lone = distrl.load_policy(shutil.copy(run.path / "best.safetensors", "."), trust_code=True)
    assert lone.act([0, 1]) in (0, 1)
    with pytest.raises(InputError, match=r"is a secret.*as env\.kwargs\.api_key=VALUE"):
        lone.make_env()
    assert given_to_env(lone, overrides={"env.kwargs.api_key": "x"})["api_key"] == "x"


def test_check_lists_secrets_and_no_message_shows_one():
    Path("picky.py").write_text("def make(token):\n    raise ValueError(f'refused {token!r}')")
    shown = distrl_in_process("check", "dqn", *words(SHOP), "env.kwargs.token=t-marker", "--json")
    assert json.loads(shown.stdout)["secrets"] == ["env.kwargs.token"]
    failed = distrl_in_process("train", "dqn", "env.id=picky.py:make", "env.kwargs.token=u-marker")
    assert f"refused '{MARK}'" in failed.stderr
    signed = "init_from=nowhere://host/policy?X-Goog-Signature=v-marker"
    lost = distrl_in_process("train", "dqn", *words(SHOP), signed)
    assert "marker" not in shown.stdout + failed.stderr + lost.stderr


def test_a_variable_is_read_when_it_is_needed_and_never_stored(train, monkeypatch):
    monkeypatch.setenv("PLACE", "p-marker")
    monkeypatch.setenv("BUDGET", "100")
    run = train(SHOP | {"env.kwargs.place": "at ${env:PLACE}", "stop.steps": "${env:BUDGET}"})
    assert (run.summary["env_steps"], holding("p-marker")) == (100, [])
    monkeypatch.setenv("PLACE", "another")
    policy = distrl.load_policy(run)
    assert given_to_env(policy) == {"place": "at another"}
    untrusted = distrl.load_policy(run.path / "best.safetensors", env=quirks.Shop)
    with pytest.raises(InputError, match=r"would read .* from your environment"):
        untrusted.make_env()
    with pytest.raises(InputError, match=r"changes env\.kwargs\.place"):
        distrl.resume(run, {"stop.steps": 200})
    monkeypatch.delenv("PLACE")
    for needs_it in (policy.make_env, lambda: distrl.resume(run), lambda: distrl.evaluate(run)):
        with pytest.raises(InputError, match="needs the environment variable PLACE"):
            needs_it()


def test_a_run_at_a_url_gets_its_secrets_from_the_command_and_reads_no_variable(
    train, monkeypatch, tmp_path
):
    monkeypatch.setenv("PLACE", "here")
    Path("shop.yaml").write_text("extends: dqn\nenv.kwargs: {password: w-marker}")
    settings = SHOP | {"run_dir": f"file://{tmp_path}/store", "env.kwargs.place": "${env:PLACE}"}
    for machine, steps in (("first", 100), ("second", 200)):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / machine))
        run = train(settings | {"stop.steps": steps}, preset="shop.yaml", resume=True)
        assert given_to_env(distrl.load_policy(run.path))["password"] == "w-marker"
    assert (run.summary["replay_size"], holding("w-marker", "store")) == (200, [])
    with pytest.raises(InputError, match=r"changes env\.kwargs\.place"):
        train(settings | {"env.kwargs.place": "there"}, preset="shop.yaml", resume=True)
    with pytest.raises(InputError, match=r"would read \$\{env:PLACE\}"):
        distrl.resume(settings["run_dir"], {"env.id": SHOP["env.id"]})


@pytest.mark.slow
@pytest.mark.usefixtures("offline_trackers")
def test_a_secret_that_a_release_stored_stays_out_of_reports_trackers_and_exports():
    run = Path(shutil.copytree(ROOT / "tests/fixtures/format-2/ppo", "old"))
    Path("paid.py").write_text("wrap = lambda env, token: env")
    wrappers = [{f"{Path.cwd()}/paid.py:wrap": {"token": "o-marker"}}]
    config = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(config.replace("wrappers: []", f"wrappers: {wrappers}"))
    _, header, arrays, _ = read_policy(run)
    header["env"]["wrappers"] = wrappers
    save_policy(run / "best.safetensors", header, arrays)
    distrl_in_process("report", run, "--out", "out/report.html")
    distrl_in_process("export", run, "--onnx", "out/policy.onnx")
    more = {"stop.steps": 300, "trackers": "mlflow", "eval.every_steps": None}
    distrl.resume(run, more, progress=False)
    assert holding("paid.py", "mlruns") == ["best.safetensors"]
    assert {"report.html", "policy.preprocessing.txt"} <= set(holding("paid.py", "out"))
    assert holding("o-marker") == holding("o-marker", "old")
