"""What counts as a secret, and keeping secrets out of whatever is stored or shown."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any
from urllib.parse import quote, unquote

MARK = "${secret}"
"""Stands where a secret was."""
VARIABLE = re.compile(r"\$\{env:(\w+)\}")
SHORTEST_SOUGHT = 6
"""A shorter secret, like a short word, cannot be told from the other words of a message."""

_NAME = re.compile(
    r"passw(or)?d|passphrase|pwd$|token(?!i[sz])|secret(?!ar)|credential|authorization"
    r"|(api|access|private)key"
)
_NUMBER_NAME = re.compile(r"(passw(or)?d|(api|access)key)$")
_PARAMETER_NAME = re.compile(r"^(key|sig)$|signature$")
_LOGIN = re.compile(
    r"(?i)(https?://|://(?=[^\s/?#@]*:))([^\s/?#]+|[^\s/?#@:\[]+:(?!\d+[/?#])[^\s@]+)@"
)
_PARAMETER = re.compile(
    r"""(?<![^\s?&;#,{"'])(?P<name>[\w.-]+)(?P<sign>=|["']?: *(?=["'])|: +)"""
    r"""(?P<value>"[^"]*"|'[^']*'|(?:Bearer |Basic )?[^\s&;#"']+)"""
)
_NOT_HIDDEN = re.compile(
    rf"""(?i)["']?(bearer |basic |token )?({VARIABLE.pattern}|\$\{{secret\}})*["']?"""
)
_known: set[str] = set()


def masked(tree: Any, exempt: Collection[str] = (), path: str = "") -> tuple[Any, dict[str, Any]]:
    """Settings with marks in the place of their secrets; and what those were, by dotted path.

    `exempt` are keys, or the ends of paths. Messages leave these secrets out from now on.
    """
    found: dict[str, Any] = {}
    texts = leaves(tree, path)

    def mask(place: str, value: Any) -> Any:
        names = place.split(".")
        is_exempt = any(f".{one}." in f".{place}." for one in (*exempt, "not_secret"))
        # A wrapper's name is no key.
        keys = re.sub(r"wrappers\.\d+\.(.*:)?\w+", "", place).split(".")
        if is_exempt:
            return value
        # In a list, as in a command or a pair, a name may stand just before its value.
        if names[-1].isdecimal():
            before = str(texts.get(".".join([*names[:-1], str(int(names[-1]) - 1)])))
            is_name = re.fullmatch(r"(?i)--?[\w-]+|authorization|x-[\w-]+", before)
            keys += [before] if is_name and before.lstrip("-") not in exempt else []
        if type(value) is int and _NUMBER_NAME.search(_folded(names[-1])):
            result = _hidden(str(value))
        elif not isinstance(value, str) or _NOT_HIDDEN.fullmatch(value):
            return value
        elif any(_NAME.search(_folded(key)) for key in keys):
            result = _hidden(value)
        else:
            result = _within(value, exempt, _hidden)
        found.update({} if result == value else {place: value})
        return result

    return mapped(mask, tree, path), found


def scrubbed(text: str) -> str:
    """A message without the secrets that this process has met, nor a login in any URL."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MARK)
    return without_login(
        re.sub(r"\w+://\S+", lambda url: _within(url[0], (), lambda _: MARK), text)
    )


def without_login(text: str) -> str:
    """`text` with no password in its URLs, nor a token in the place of a web user's name."""
    return _LOGIN.sub(r"\1", text)


def mapped(change: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """A copy, in which `change` has had each value with its dotted path."""
    if isinstance(tree, dict):
        return {k: mapped(change, v, f"{path}.{k}".lstrip(".")) for k, v in tree.items()}
    if isinstance(tree, list):
        return [mapped(change, one, f"{path}.{index}") for index, one in enumerate(tree)]
    return change(path, tree)


def leaves(tree: Any, path: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    mapped(found.__setitem__, tree, path)
    return found


def _within(text: str, exempt: Collection[str], hide: Callable[[str], str]) -> str:
    """Logins, and parameters as a URL, a connection string or a command has them."""

    def login(found: re.Match[str]) -> str:
        parts = re.split(r"(?<!\$\{env):", found[2], maxsplit=1)
        last = parts[-1] or parts[0]
        return found[0] if _NOT_HIDDEN.fullmatch(last) else f"{found[1]}{hide(last)}@"

    def parameter(found: re.Match[str]) -> str:
        name, is_in_url = _folded(found[1]), "://" in text
        is_secret = _NAME.search(name) or (is_in_url and _PARAMETER_NAME.search(name))
        if not is_secret or found[1].lstrip("-") in exempt or _NOT_HIDDEN.fullmatch(found["value"]):
            return found[0]
        return found["name"] + found["sign"] + hide(found["value"].strip("\"'"))

    return _PARAMETER.sub(parameter, _LOGIN.sub(login, text))


def _hidden(secret: str) -> str:
    if len(secret) >= SHORTEST_SOUGHT and not re.fullmatch("[a-z]{,7}", secret):
        escaped = repr(secret)[1:-1], json.dumps(secret)[1:-1]
        _known.update((secret, *escaped, unquote(secret), quote(secret.encode(errors="replace"))))
    return MARK


def _folded(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
