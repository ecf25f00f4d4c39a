"""Which files travel to other nodes, and which copies those use."""

import json
import os
from pathlib import Path

import pytest

from distrl.errors import InputError, RunError
from distrl.runtime.ray.launch import code_archive
from distrl.runtime.ray.launch.cluster import Cluster
from distrl.runtime.ray.launch.own_files import Travelling, travelling
from tests.support import distrl_command

ENV = """
import pathlib, subprocess
from gymnasium.envs.classic_control import CartPoleEnv

HERE = pathlib.Path(__file__).parent
(HERE / "on-import.txt").read_text()

def make():
    (HERE / "data/prices.csv").read_text()
    subprocess.run(["sh", "solve.sh"], check=True)
    return CartPoleEnv()
"""
USED = ["data/prices.csv", "on-import.txt", "solve.sh"]


@pytest.fixture
def project(tmp_path):
    for name in [*USED, "credentials.json", "id_rsa", "private/key.pem", "maps/a.xml", "lazy.py"]:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("")
    Path("plant.py").write_text(ENV)
    return tmp_path


def test_source_travels_with_what_the_env_used_and_what_is_named(project):
    done = distrl_command(
        "check", "dqn", "env.id=plant.py:make", "cluster.files=[maps/*]", "--json"
    )
    sent = [str(Path(one).relative_to(project)) for one in json.loads(done.stdout)["cluster_files"]]
    assert sorted(sent) == sorted([*USED, "maps/a.xml", "lazy.py", "plant.py"])
    with pytest.raises(InputError, match="matches no file"):
        travelling(["mpas/*"])


def test_a_node_with_the_same_code_and_older_data_uses_the_copies(project, monkeypatch):
    places, data = [], project / "data/prices.csv"
    monkeypatch.setattr(code_archive.tempfile, "tempdir", str(project))
    monkeypatch.setattr(
        code_archive.usercode, "relocate", lambda _, place, __: places.append(place)
    )
    data.write_text("new")
    packed = code_archive.pack(
        Travelling({project: False}, [project / "plant.py", data], [], []), bytes
    )
    packed = code_archive.CodeArchive(packed.folders, project, {}, b"handle"), packed.archive
    packed[0].unpack(lambda _: packed[1])
    data.write_text("old")
    os.utime(data, (0, 0))
    packed[0].unpack(lambda _: packed[1])
    assert places[0] == project
    assert (places[1] / "data/prices.csv").read_text() == "new"


def test_the_error_about_a_file_that_stayed_names_the_setting(project):
    cluster = object.__new__(Cluster)
    cluster.staying = [project / "maps/a.xml"]
    missing = RunError("FileNotFoundError: No such file or directory: '/tmp/code/maps/a.xml'")
    assert str(cluster.explained(missing)).endswith("Name it in cluster.files.")
    assert "cluster.files" not in str(cluster.explained(RunError("ValueError: no solution")))
