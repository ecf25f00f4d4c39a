import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from distrl.plan import make_plan
from tests.support import ROOT


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_page_of_settings_is_current():
    page = runpy.run_path(str(ROOT / "scripts/settings_page.py"))["page"]()
    assert (ROOT / "docs/settings.md").read_text() == page, "run scripts/settings_page.py"


@pytest.mark.slow
def test_the_guide_leads_from_an_env_file_to_a_policy_in_a_script():
    maze, play, _ = blocks("own-env.md", "python")
    Path("maze.py").write_text(maze)
    Path("play.py").write_text(play)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = blocks("own-env.md", "sh")[0] + "python play.py"
    output = subprocess.check_output(
        ["sh", "-ec", script], text=True, env=os.environ | {"PATH": path}, timeout=200
    )
    assert output.endswith("arrived: True, in 8 steps\n")


def test_the_guides_config_and_encoder_work():
    Path("grid.yaml").write_text(blocks("own-env.md", "yaml")[0])
    assert make_plan("grid.yaml").env.recipe.codec.parts[0].shape == (3, 7, 7)
    Path("guide_eyes.py").write_text(blocks("own-env.md", "python")[2])
    assert (
        "Eyes"
        in make_plan("cartpole", {"network.encoder": "guide_eyes.py:Eyes"}).footprint.description
    )
