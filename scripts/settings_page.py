"""Prints docs/settings.md, from the settings' own definitions. A test keeps the page current."""

import json
import tempfile
from pathlib import Path

from pydantic_core import to_jsonable_python

from distrl import registry
from distrl.config.entries import SECTIONS
from distrl.config.settings import AgentSettings, Config, EvalEnvSettings, dotted
from distrl.config.values import Section, options_of

INTRODUCTION = """# Settings

<!-- Written by scripts/settings_page.py. Change the definitions, not this page. -->

A config is a YAML or JSON file, a preset's name or [your own agent](own-agent.md), with
`KEY=VALUE` on top:

```yaml
extends: dqn              # a preset, or a path relative to this file
env:
  id: maze.py:Maze        # found beside this file, or else in the current folder
  kwargs: {size: 7}
replay.capacity: 1e6      # keys may be dotted
```

- A mapping given as a setting's value replaces the inherited one. A dotted key changes one part:
  `env.kwargs.size=9`, `agent.epsilon.end=0.01`.
- `learner.lr`, `replay.beta`, `agent.epsilon` and `agent.noise_scale` take a number or a schedule,
  `{start, end, steps}`, which moves in a straight line over that many env steps.
- Changing `agent.name` drops the `agent` settings inherited for the other agent, unless the new
  one is a subclass of it.
- A *step* is one decision in one env. A *score* is a whole episode's undiscounted, unclipped
  return. The first `stop` setting that is reached ends the run, and `null` turns one off.

The first tables give the defaults before any preset. Each agent's section then shows what the
preset of its name changes. `distrl check CONFIG --json` prints all the settings of any config.
"""


def quoted(value: object) -> str:
    return f"`{json.dumps(to_jsonable_python(value))}`".replace('"', "")


def preset(name: str) -> str:
    settings = dotted(registry.read_config(name).saved())
    with tempfile.TemporaryDirectory() as folder:
        (bare := Path(folder, "bare.yaml")).write_text(f"agent.name: {name}")
        plain = dotted(registry.read_config(bare).saved())
    rows = [f"\n| the `{name}` preset changes | from | to |", "|---|---|---|"]
    rows += [
        f"| `{key}` | {quoted(plain[key])} | {quoted(value)} |"
        for key, value in settings.items()
        if value != plain[key]
    ]
    return "\n".join(rows) + "\n"


def table(title: str, prefix: str, section: type[Section], skip: set[str]) -> str:
    rows = [f"\n## {title}\n", "| setting | default | meaning |", "|---|---|---|"]
    for name, field in section.model_fields.items():
        if name in skip:
            continue
        default = "required"
        if not field.is_required():
            default = quoted(field.get_default(call_default_factory=True, validated_data={}))
        meaning = " ".join((field.description or "").split())
        words = [word for word in options_of(field.annotation) if isinstance(word, str)]
        if len(words) > 1:
            meaning += f" One of `{'`, `'.join(words)}`."
        rows.append(f"| `{prefix}{name}` | {default} | {meaning} |")
    return "\n".join(rows) + "\n"


def page() -> str:
    tables = [table("The run", "", Config, set(SECTIONS))]
    tables += [table(name, f"{name}.", section, {"env"}) for name, section in SECTIONS.items()]
    tables.append(table("eval.env", "eval.env.", EvalEnvSettings, set()))
    common = set(AgentSettings.model_fields)
    tables += [
        table(f"agent: {name}", "agent.", kind.Settings, common) + preset(name)
        for name, kind in registry.BUILT_IN.items()
    ]
    return INTRODUCTION + "".join(tables)


if __name__ == "__main__":
    print(page(), end="")
