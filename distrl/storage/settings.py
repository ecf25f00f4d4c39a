"""Writing a run's settings: without their secrets, which go into a file of their own."""

import json
import re
from pathlib import Path

from distrl.config import edits, references, usercode, yamltext
from distrl.config.filenames import SECRETS, SOURCE
from distrl.config.settings import Config
from distrl.redaction import leaves, masked
from distrl.storage import filenames, files

CODE_FILE = re.compile(r'(?<=")/[^"]*\.py(?=:)')
"""In settings as JSON."""


def save_settings(config: Config, run_dir: Path) -> None:
    earlier, is_new = edits.read_source(run_dir), not (run_dir / filenames.CONFIG).exists()
    given = sorted(config.origin.given) if is_new else earlier.get("given", [])
    source = config.origin.source or earlier.get("settings")
    source, of_source = masked(source, config.env.not_secret)
    secrets = {"settings": config.secrets(), "source": of_source}
    if any(secrets.values()) or any(references.read_secrets(run_dir).values()):
        files.write_text(run_dir / SECRETS, json.dumps(secrets, indent=2), mode=0o600)
    files.write_text(run_dir / filenames.CONFIG, yamltext.dump(saved := config.saved()))
    named = CODE_FILE.findall(json.dumps(saved, ensure_ascii=False))
    code = {name: checksum for name in named if (checksum := checksum_of(name))}
    record = {"settings": source, "given": given, "code": code, "variables": variables_of(config)}
    files.write_text(run_dir / SOURCE, json.dumps(record, indent=2, default=repr))


def variables_of(config: Config) -> dict[str, str]:
    """Checksums of what the env's settings took from environment variables, less its secrets."""
    values = leaves(masked(config.plain(), config.env.not_secret)[0])
    paths = (path for path in config.origin.variables if path.startswith("env."))
    return {path: files.checksum(ascii(values.get(path)).encode())[:8] for path in paths}


def checksum_of(name: str) -> str | None:
    file = usercode.located(Path(name))
    return files.checksum(file) if file.is_file() else None
