"""Writing a run's settings: without their secrets, which go into a file of their own."""

import json
import re
from pathlib import Path

from distrl.config import edits, references, usercode, yamltext
from distrl.config.filenames import SECRETS, SOURCE
from distrl.config.settings import Config
from distrl.redaction import masked
from distrl.storage import filenames, files

CODE_FILE = re.compile(r'(?<=")/[^"]*\.py(?=:)')
"""In settings as JSON."""


def save_settings(config: Config, run_dir: Path) -> None:
    secrets, source = references.read_secrets(run_dir), edits.read_source(run_dir).get("settings")
    source, secrets["source"] = masked(config.origin.source or source, config.env.not_secret)
    secrets["settings"] |= config.secrets()
    if any(secrets.values()):
        files.write_text(run_dir / SECRETS, json.dumps(secrets, indent=2), mode=0o600)
    files.write_text(run_dir / filenames.CONFIG, yamltext.dump(saved := config.saved()))
    named = CODE_FILE.findall(json.dumps(saved, ensure_ascii=False))
    code = {name: checksum for name in named if (checksum := checksum_of(name))}
    record = json.dumps({"settings": source, "code": code}, indent=2, default=repr)
    files.write_text(run_dir / SOURCE, record)


def checksum_of(name: str) -> str | None:
    file = usercode.located(Path(name))
    return files.checksum(file) if file.is_file() else None
