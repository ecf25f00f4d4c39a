"""What a setting's text may refer to: environment variables, and the secrets of its run."""

import json
import os
import re
from pathlib import Path
from typing import Any

from distrl.config.filenames import SECRETS
from distrl.errors import InputError
from distrl.redaction import MARK, VARIABLE, leaves, mapped, masked


def read_secrets(folder: Path) -> dict[str, dict[str, Any]]:
    """None at all where the file is missing, or is another user's."""
    try:
        found = json.loads((folder / SECRETS).read_bytes())
        return {"settings": dict(found["settings"]), "source": dict(found["source"])}
    except (OSError, ValueError, LookupError, TypeError):
        return {"settings": {}, "source": {}}


def with_secrets(tree: Any, secrets: dict[str, Any], path: str = "") -> Any:
    def fill(place: str, value: Any) -> Any:
        if not (isinstance(value, str) and MARK in value and place in secrets):
            return value
        around = ".*".join(map(re.escape, value.split(MARK)))  # That may have been edited.
        return secrets[place] if re.fullmatch(around, str(secrets[place]), re.DOTALL) else value

    return mapped(fill, tree, path)


def with_variables(tree: Any) -> Any:
    """One that is unset stays as it is, for `require_whole` to report if it is needed."""

    def fill(_: str, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return VARIABLE.sub(lambda found: os.environ.get(found[1], found[0]), value)

    return mapped(fill, tree)


def is_whole(value: Any) -> bool:
    return not (isinstance(value, str) and (MARK in value or "${env:" in value))


def require_whole(tree: Any, path: str = "", remedy: str = "") -> None:
    """`remedy` is a sentence, for where a setting cannot be given as on a command line."""
    if found := re.search(r"'[^']*\$\{env:[^']*': ", repr(tree)):
        raise InputError(f"{found[0][:-2]} is a key, which cannot name a variable. Write it out.")
    for place, value in leaves(tree, path).items():
        if is_whole(value):
            continue
        if MARK in value:
            setting = place.partition("wrappers.")[0] + "wrappers" * ("wrappers." in place)
            raise InputError(
                f"{place} is a secret, which only the run's own {SECRETS} holds. "
                + (remedy or f"Give it again, as {setting}=VALUE or {setting}='${{env:NAME}}'.")
            )
        if not (found := VARIABLE.search(value)):
            raise InputError(f"{place} has a broken reference. Write it as ${{env:NAME}}.")
        raise InputError(f"{place} needs the environment variable {found[1]}. Set it.")


def variables_in(tree: Any, path: str = "") -> dict[str, str]:
    """The texts that name any, by dotted path."""
    texts = leaves(tree, path).items()
    return {place: one for place, one in texts if isinstance(one, str) and VARIABLE.search(one)}


def resolved(tree: dict[str, Any], is_trusted: bool, remedy: str = "") -> dict[str, Any]:
    """For settings from a policy's file, at the moment when they are needed."""
    for place, text in () if is_trusted else variables_in(tree).items():
        raise InputError(
            f"this policy would read {text} from your environment, for {place}. If you trust its "
            "author, pass --trust-code (in Python, trust_code=True)."
        )
    tree = with_variables(tree)
    masked(tree)
    require_whole(tree, remedy=remedy)
    return dict(tree)
