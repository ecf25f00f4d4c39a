import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import distrl.agent
from distrl.config import presets
from distrl.runtime.plan import make_plan
from tests.support import ROOT


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("name", ["settings", "api"])
def test_a_generated_page_is_current(name):
    page = runpy.run_path(str(ROOT / f"scripts/{name}_page.py"))["page"]()
    assert (ROOT / f"docs/{name}.md").read_text() == page, f"run scripts/{name}_page.py"


def shell(script, answers=""):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.check_output(
        ["sh", "-ec", script],
        input=answers,
        text=True,
        env=os.environ | {"PATH": path},
        timeout=280,
    )


def commands_of(page, settings):
    """With those settings for each run, among the examples."""
    shutil.copytree(ROOT / "docs/examples", ".", dirs_exist_ok=True)
    script = "".join(blocks(page, "sh"))
    return re.sub(r"distrl train .*", rf"\g<0> runtime=inline {settings}", script)


@pytest.mark.slow
def test_the_guide_leads_from_an_env_file_to_a_policy_in_a_script():
    maze, play, _ = blocks("own-env.md", "python")
    Path("maze.py").write_text(maze)
    Path("play.py").write_text(play)
    script = blocks("own-env.md", "sh")[0] + "python play.py"
    output = shell(script)
    assert output.endswith("arrived: True, in 8 steps\n")


@pytest.mark.slow
def test_the_walk_through_leads_from_costs_to_a_policy_that_orders_by_its_stock():
    heuristic, use, _ = blocks("experiments.md", "python")
    shutil.copy(ROOT / "docs/examples/stocking.py", ".")
    Path("stocking.yaml").write_text(blocks("experiments.md", "yaml")[0])
    Path("heuristic.py").write_text(heuristic)
    Path("use.py").write_text(use)
    script = blocks("experiments.md", "sh")[0] + "python use.py"
    output = shell(script)
    empty, some, full = map(int, output.splitlines()[-1].strip("[]").split())
    assert min(empty, some) > full
    assert "Winner: learner.lr=0.002" in Path("stocking.html").read_text()


@pytest.mark.slow
def test_the_commands_for_control_problems_run_on_a_small_budget():
    output = shell(commands_of("control.md", "stop.steps=2100 eval.every_steps=2100"))
    assert re.search(r"In score, it loses to the baseline .* of 70 episodes", output)
    assert "The run never met its limits: fuel is" in output
    assert len(Path("steps.csv").read_text().splitlines()) == 1 + 2 * 70 * 96


@pytest.mark.slow
def test_the_page_on_players_leads_from_a_game_to_playing_against_it():
    Path("play.py").write_text(blocks("players.md", "python")[0])
    script = commands_of("players.md", "stop.steps=30000 network.hidden=[64]")
    output = shell(f"exec 2>&1\n{script}python play.py", answers="1\n" * 30)
    assert "There are 21 sticks" in output
    assert "it won 100%" in output
    assert output.endswith("\n2\n")


@pytest.mark.slow
def test_the_page_on_logs_leads_from_a_table_to_a_better_policy():
    Path("use.py").write_text(blocks("logs.md", "python")[0])
    output = shell(commands_of("logs.md", "stop.updates=3000") + "python use.py")
    assert "The policy is better than the logged behaviour" in output
    assert output.endswith("\nhigh\n")


def test_the_guides_config_and_encoder_work():
    Path("grid.yaml").write_text(blocks("own-env.md", "yaml")[0])
    assert make_plan("grid.yaml").env.recipe.codec.parts[0].shape == (3, 7, 7)
    Path("guide_eyes.py").write_text(blocks("own-env.md", "python")[2])
    assert (
        "Eyes"
        in make_plan("cartpole", {"network.encoder": "guide_eyes.py:Eyes"}).footprint.description
    )


def test_the_guide_to_agents_quotes_its_examples_and_names_all_that_is_public():
    examples = "".join(file.read_text() for file in (ROOT / "docs/examples").glob("*.py"))
    quoted = {line for block in blocks("own-agent.md", "python") for line in block.splitlines()}
    assert quoted <= set(examples.splitlines())
    code = " ".join(re.findall(r"`+([^`]+)`+", (ROOT / "docs/own-agent.md").read_text()))
    assert set(distrl.agent.__all__) - set(re.findall(r"\w+", code)) == set()


def test_every_file_that_the_architecture_names_exists():
    named = re.findall(r"`(\w+/[\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 20
    assert [
        one for one in named if not (ROOT / "distrl" / one).exists() and not (ROOT / one).exists()
    ] == []


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{one.name}" for one in sorted(ROOT.glob("docs/*.md")))]
)
def test_every_link_leads_somewhere(page):
    def anchors(file):
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
        names = [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]
        return {
            f"{one}-{repeats}" if (repeats := names[:place].count(one)) else one
            for place, one in enumerate(names)
        }

    here = ROOT / page
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", here.read_text()):
        file = here.parent / target if target else here
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), f"{target}#{anchor}"


def test_the_readme_lists_every_page_and_each_preset_has_a_figure_or_is_said_to_lack_one():
    readme, figures = (ROOT / "README.md").read_text(), (ROOT / "docs/performance.md").read_text()
    assert [page for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
    scored = re.findall(r"^\| `([\w-]+)` \|.*\d", figures, re.MULTILINE)
    unscored = re.search(r"\n\n(.*) have never been run", figures)[1]
    assert set(presets.files()) == {*scored, *re.findall(r"`([\w-]+)`", unscored), "pong"}
