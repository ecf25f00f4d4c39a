"""From a sweep's words to its runs, each with its folder and its command."""

import dataclasses
import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path

from distrl.config import edits
from distrl.config.entries import override_layer
from distrl.config.settings import Config, dotted
from distrl.errors import InputError
from distrl.experiments.reports.groups import as_text
from distrl.redaction import MARK, masked
from distrl.registry import read_config
from distrl.storage import directory, filenames, files

MOST_RUNS = 10_000
LONGEST_NAME = 100
_MAY_CHANGE = (
    *("stop.", "checkpoint.", "cluster.", "max_restarts", "runtime", "actors.count"),
    *("actors.envs_each", "learner.device", "learner.threads", "learner.gpu_fraction"),
    *("actors.device", "learner.cuda_graph"),
)
"""When a sweep is run again. Any other change would mix two experiments in one run."""


@dataclass(frozen=True)
class Variant:
    source: str
    overrides: list[str]
    config: Config
    folder: Path
    kept: list[str]
    """Those of the overrides that only keep what its first run had."""


@dataclass(frozen=True)
class Job:
    variant: Variant
    seed: int
    changes: tuple[str, ...] = ()
    """Since its run was started."""

    @property
    def run_dir(self) -> Path:
        return self.variant.folder / f"seed-{self.seed}"

    @property
    def name(self) -> str:
        return f"{self.variant.folder.name}/{self.run_dir.name}"

    @property
    def arguments(self) -> list[str]:
        own = [word for word in self.variant.overrides if _key(word) != "seed"]
        place = [f"seed={self.seed}", f"run_dir={self.run_dir}"]
        return ["train", self.variant.source, *own, *self.changes, *place, "--resume"]


def jobs_of(words: list[str], seeds: int, out: Path) -> list[Job]:
    """Every variant's first seed comes first, so a sweep that is cut short still compares them."""
    sources = [word for word in words if "=" not in word or Path(word).is_file()]
    axes = [split_values(word) for word in words if word not in sources]
    if not sources:
        raise InputError("a sweep needs a config. Give a preset's name or a YAML file.")
    keys, count = [_key(axis[0]) for axis in axes], len(sources) * seeds
    for key, axis in zip(keys, axes, strict=True):
        count *= len(axis)
        if key == "run_dir" or (key == "seed" and len(axis) > 1):
            raise InputError(f"a sweep sets each run's {key}. Use --out and --seeds.")
        if keys.count(key) > 1:
            raise InputError(f"{key} is given twice. Give its values together: {key}=A,B.")
    if count > MOST_RUNS:
        raise InputError(f"this sweep has {count:,} runs. Keep it to {MOST_RUNS:,}.")
    variants, stems = list[Variant](), [Path(source).stem for source in sources]
    seen: set[str] = set()
    for source, stem in zip(sources, stems, strict=True):
        for overrides in itertools.product(*axes):
            varied = [word for word, axis in zip(overrides, axes, strict=True) if len(axis) > 1]
            config = read_config(source, overrides)
            varied = [shown(word, config) for word in varied]
            folder = out / _name([stem if stems.count(stem) == 1 else source, *varied])
            if kept := _kept_defaults(config, folder):
                config = read_config(source, overrides := (*overrides, *kept))
            if (text := json.dumps(config.saved(), sort_keys=True)) in seen:
                remedy = "Drop it" + ", or set env.not_secret" * any(MARK in one for one in varied)
                raise InputError(
                    f"{' '.join([source, *varied])} repeats another variant. {remedy}."
                )
            seen.add(text)
            variants.append(Variant(source, list(overrides), config, folder, kept))
    jobs = [Job(one, one.config.seed + index) for index in range(seeds) for one in variants]
    return [dataclasses.replace(job, changes=_changes(job)) for job in jobs]


def split_values(word: str) -> list[str]:
    """`KEY=A,B` as `KEY=A` and `KEY=B`. Commas inside brackets or quotes do not split."""
    key, _, text = word.partition("=")
    values, depth = [""], 0
    for piece in re.findall(r"""(?<![^\s,:\[{])(?:"[^"]*"|'[^']*')|.""", text, re.DOTALL):
        depth += (piece in ("[", "{", "(")) - (piece in ("]", "}", ")"))
        if piece == "," and depth == 0:
            values.append("")
        else:
            values[-1] += piece
    return [f"{key}={value.strip()}" for value in values]


def shown(word: str, config: Config) -> str:
    """A word of a command, without its secrets."""
    if "=" not in word or _key(word) == "run_dir":
        return word
    given = {".".join(one.key): one.value for one in override_layer([word])}
    safe, secrets = masked(given, config.env.not_secret)
    value = safe.get(_key(word), {key[len(_key(word)) + 1 :]: one for key, one in safe.items()})
    return f"{_key(word)}={as_text(value)}" if secrets else word


def _key(word: str) -> str:
    return word.partition("=")[0].strip()


def _name(words: list[str]) -> str:
    """One that had to be altered ends in a hash, so that no two are the same."""
    wanted = "+".join(words)
    name = re.sub(r"[^\w.=+-]+", "_", wanted).lstrip(".-")[:LONGEST_NAME]
    return name if name == wanted else f"{name}-{files.checksum(ascii(wanted).encode())[:6]}"


def _kept_defaults(config: Config, folder: Path) -> list[str]:
    """A preset may have changed since a sweep began. All its runs keep the values from then."""
    begun = next(filter(directory.holds_run, sorted(folder.glob("seed-*"))), None)
    if begun is None or config.init_from:
        return []
    saved = dotted(read_config(begun / filenames.CONFIG, is_needed=False).saved())
    given = _given(config, begun)
    return [
        f"{key}={as_text(saved[key])}"
        for key, value in dotted(config.saved()).items()
        if saved.get(key, value) != value
        and not any(f"{key}.".startswith(f"{one}.") for one in given)
        and not key.startswith((*_MAY_CHANGE, "seed"))
    ]


def _given(config: Config, run_dir: Path) -> set[str]:
    """The settings that the user gives now, or gave this run. The others are a preset's."""
    return {*config.origin.given, *edits.read_source(run_dir).get("given", ())}


def _changes(job: Job) -> tuple[str, ...]:
    if not directory.holds_run(job.run_dir):
        return ()
    saved = dotted(read_config(job.run_dir / filenames.CONFIG, is_needed=False).saved())
    wanted = dotted(job.variant.config.saved() | {"seed": job.seed})
    changed = {key: as_text(value) for key, value in wanted.items() if saved.get(key) != value}
    if (config := job.variant.config).init_from:  # Its exploration went on from that policy's.
        given = _given(config, job.run_dir)
        changed = {k: v for k, v in changed.items() if k in given or not k.startswith("agent.")}
    for key, value in changed.items():
        if not key.startswith(_MAY_CHANGE):
            raise InputError(
                f"{job.run_dir} holds a run with {key}={as_text(saved.get(key))}, and this sweep "
                f"has {value}. Give another --out."
            )
    return tuple(f"{key}={value}" for key, value in changed.items())
