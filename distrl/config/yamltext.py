"""YAML in and out, with line numbers and with limits that keep any input quick to read."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from distrl.errors import InputError, first_line

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 20_000

KeyPath = tuple[str, ...]


@dataclass(frozen=True)
class Document:
    value: Any
    lines: dict[KeyPath, int]
    """The line of each key."""


class _Constructor(SafeConstructor):
    def construct_scalar(self, node: Any) -> Any:
        """JSON escapes an emoji as two surrogates, which ruamel.yaml leaves apart."""
        units = super().construct_scalar(node).encode("utf-16", "surrogatepass")
        return units.decode("utf-16", "surrogatepass")

    def construct_whole(self, node: Any) -> int:
        """In hexadecimal, a number can be too long for Python to print. That raises here."""
        return int(str(self.construct_yaml_int(node)))


# YAML 1.2 has no dates: `2024-01-31` is text.
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)
_Constructor.add_constructor("tag:yaml.org,2002:int", _Constructor.construct_whole)


class _JsonConstructor(_Constructor):
    def construct_object(self, node: Any, deep: bool = False) -> Any:
        """`json.dump` writes these numbers as words that YAML would take for text."""
        if node.value in ("NaN", "Infinity", "-Infinity") and not node.style:
            return float(node.value)
        return super().construct_object(node, deep)


def read_file(file: Path) -> Document:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{file} is over 1 MB, too large for a config. Is it the right file?")
    return parse(data, str(file))


def parse(text: str | bytes, origin: str) -> Document:
    """Reads one YAML 1.2 or JSON document. `origin` names it in errors."""
    try:
        _check_size(text, origin)
        # A `---` with nothing after it begins an empty document.
        roots = [root for root in _reader().compose_all(text) if not _is_empty(root)]
        if len(roots) > 1:
            raise InputError(
                f"{origin}, line {roots[1].start_mark.line + 1}: a second YAML document begins "
                "here. Remove the `---` above it, or keep one document."
            )
        lines: dict[KeyPath, int] = {}
        for root in roots:
            _note_lines(root, (), lines, origin)
        reader = _reader(_JsonConstructor if origin.lower().endswith(".json") else _Constructor)
        values = [value for value in reader.load_all(text) if value is not None]
        return Document(values[0] if values else None, lines)
    except InputError:
        raise
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = f"{error.problem}. Check its quotes, brackets and indentation"
        line = "".join(mark.buffer.splitlines()[mark.line : mark.line + 1])
        if "```" in line:
            problem = "``` is Markdown, not YAML. Remove such lines"
        elif "//" in mark.buffer[: mark.pointer].split():
            problem = "//, here or above, starts no comment in YAML or JSON. Use #"
        elif "\t" in line:
            problem = "YAML allows no tab here. Use spaces"
        elif "\N{NO-BREAK SPACE}" in mark.buffer:
            problem = "a no-break space, here or above, is no space to YAML. Type a plain one"
        raise InputError(f"{origin}, line {mark.line + 1}: {problem}.") from None
    except ReaderError as error:
        where, problem = origin, f"YAML allows no U+{error.character:04X}. Remove that character"
        if isinstance(text, bytes) and (error.encoding != "unicode" or error.character == 0):
            number = text[: error.position].count(b"\n") + 1
            where, problem = f"{origin}, line {number}", "this is not UTF-8. Save it as UTF-8"
        raise InputError(f"{where}: {problem}.") from None
    except (YAMLError, ValueError, TypeError, AssertionError, LookupError, OverflowError) as error:
        raise InputError(f"{origin} is not valid YAML: {first_line(error)}.") from None


def dump(value: Any) -> str:
    writer = YAML(typ="safe", pure=True)
    writer.default_flow_style = False
    writer.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    writer.dump(value, text)
    return text.getvalue()


def _reader(constructor: type[SafeConstructor] = _Constructor) -> YAML:
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = constructor
    return reader


def _is_empty(root: Any) -> bool:
    return isinstance(root, nodes.ScalarNode) and root.tag == "tag:yaml.org,2002:null"


def _check_size(text: str | bytes, origin: str) -> None:
    """Counts values as they would be with aliases expanded, before anything is built."""
    total = 0
    sizes: dict[str, int] = {}
    open_collections: list[tuple[str, int]] = []
    for event in _reader().parse(text):
        if isinstance(event, events.AliasEvent):
            inside_itself = any(anchor == event.anchor for anchor, _ in open_collections)
            total += MAX_VALUES if inside_itself else sizes.get(event.anchor, 1)
        elif isinstance(event, events.CollectionStartEvent):
            open_collections.append((event.anchor, total))
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = open_collections.pop()
            sizes[anchor] = total - before
        total += 1
        where = f"{origin}, line {event.start_mark.line + 1}"
        if len(open_collections) > MAX_DEPTH:
            raise InputError(f"{where}: nested more than {MAX_DEPTH} levels deep. Flatten it.")
        if total > MAX_VALUES:
            raise InputError(
                f"{where}: more than {MAX_VALUES:,} values, with aliases expanded. "
                "Keep large data in a file that the env reads."
            )


def _note_lines(node: Any, path: KeyPath, lines: dict[KeyPath, int], origin: str) -> None:
    if len(path) > MAX_DEPTH:
        raise InputError(f"{origin}: its aliases nest more than {MAX_DEPTH} levels. Flatten it.")
    if isinstance(node, nodes.SequenceNode):
        for index, item in enumerate(node.value):
            _note_lines(item, (*path, str(index)), lines, origin)
    elif isinstance(node, nodes.MappingNode):
        for name, value in node.value:
            key, line = (*path, str(name.value)), name.start_mark.line + 1
            is_plain = node.flow_style and isinstance(name, nodes.ScalarNode) and not name.style
            if is_plain and ":" in name.value and _is_empty(value) and not value.value:
                raise InputError(
                    f"{origin}, line {line}: {key[-1]:.60} is read as a key with no value. Put a "
                    "space after its colon."
                )
            if key in lines:
                raise InputError(
                    f"{'.'.join(key)} is given twice ({origin}, lines {lines[key]} and {line}). "
                    "Keep one."
                )
            lines[key] = line
            _note_lines(value, key, lines, origin)
