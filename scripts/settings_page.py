"""Prints docs/settings.md, from the settings' own definitions. A test keeps the page current."""

import json
import shlex
import tempfile
from pathlib import Path

from pydantic_core import to_jsonable_python

from distrl import registry
from distrl.agent import TdSettings
from distrl.agent.episodic import Episodic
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
- The first `stop` setting that is reached ends the run, and `null` turns one off.

The tables give the defaults before any preset.
`distrl check CONFIG --json` prints all the settings of any config.
"""


def quoted(value: object) -> str:
    return f"`{json.dumps(to_jsonable_python(value))}`".replace('"', "")


def preset(name: str) -> str:
    settings = dotted(registry.read_config(name).saved())
    with tempfile.TemporaryDirectory() as folder:
        (bare := Path(folder, "bare.yaml")).write_text(f"agent.name: {name}")
        plain = dotted(registry.read_config(bare).saved())
    changes = [
        f"`{key}={shlex.quote(quoted(value).strip('`'))}`"
        for key, value in settings.items()
        if value != plain[key]
    ]
    return f"\nThe `{name}` preset sets {', '.join(changes)}.\n"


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
    return "\n".join(rows if len(rows) > 3 else rows[:1]) + "\n" * (len(rows) > 3)


def page() -> str:
    tables = [table("The run", "", Config, set(SECTIONS))]
    tables += [table(name, f"{name}.", section, {"env"}) for name, section in SECTIONS.items()]
    tables.append(table("eval.env", "eval.env.", EvalEnvSettings, set()))
    common = set(AgentSettings.model_fields)
    bases = {TdSettings: {}, Episodic.Settings: {}}
    for base, shared in bases.items():
        names = [k for k, kind in registry.BUILT_IN.items() if issubclass(kind.Settings, base)]
        shared |= {k: one for k, one in base.model_fields.items() if not one.is_required()}
        skip = common | (base.model_fields.keys() - shared.keys())
        tables.append(table(f"agent: {', '.join(names)}", "agent.", base, skip))
    for name, kind in registry.BUILT_IN.items():
        shared = next((some for base, some in bases.items() if issubclass(kind.Settings, base)), {})
        same = {
            k for k, one in shared.items() if kind.Settings.model_fields[k].default == one.default
        }
        title = f"agent: {name}"
        if parent := next((k for k, one in registry.BUILT_IN.items() if one in kind.__bases__), ""):
            title += f", which also has those of {parent}"
            same |= kind.__bases__[0].Settings.model_fields.keys()
        tables.append(table(title, "agent.", kind.Settings, common | same) + preset(name))
    return INTRODUCTION + "".join(tables)


if __name__ == "__main__":
    print(page(), end="")
