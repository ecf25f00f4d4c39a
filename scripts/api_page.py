"""Prints docs/api.md, from the docstrings of what `distrl` exports. A test keeps it current."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise

import distrl

INTRODUCTION = """# Python API

<!-- Written by scripts/api_page.py. Change the docstrings, not this page. -->

These names and `distrl.__version__` are public, and so are those for
[writing an agent](own-agent.md#reference). The classes are exported for type hints, so get their
instances from the functions and not from their constructors.
[Runs and policies](runs.md#python) shows them in use."""
FUNCTIONS = ("train", "resume", "load_run", "load_policy", "evaluate", "estimate")


def signature(function: ast.FunctionDef) -> str:
    """Without annotations, which would bury the names."""
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return f"{function.name}({ast.unparse(function.args).removeprefix('self').lstrip(', ')})"


def prose(node: ast.FunctionDef | ast.ClassDef) -> str:
    """A docstring as Markdown: the entries under `Args:` and `Raises:` become lists."""
    text = re.sub(r"\n {8}", " ", ast.get_docstring(node) or "")
    text = re.sub(r"^ {4}(\w+):", r"- `\1`:", text, flags=re.MULTILINE)
    return text.replace("Args:\n", "").replace("Raises:\n", "It raises:\n\n")


def members(kind: ast.ClassDef) -> Iterator[tuple[str, str]]:
    for node, following in pairwise([*kind.body, None]):
        if isinstance(node, ast.FunctionDef):
            is_property = "property" in map(ast.unparse, node.decorator_list)
            yield node.name if is_property else signature(node), prose(node)
        elif isinstance(node, ast.AnnAssign) and isinstance(following, ast.Expr):
            yield ast.unparse(node.target), following.value.value


def section(name: str) -> str:
    node = ast.parse(textwrap.dedent(inspect.getsource(getattr(distrl, name)))).body[0]
    if isinstance(node, ast.FunctionDef):
        call = textwrap.fill(f"distrl.{signature(node)}", 100, subsequent_indent="    ")
        return f"## {name}\n\n```text\n{call}\n```\n\n{prose(node)}"
    public = [(one, text) for one, text in members(node) if not one.startswith("_")]
    listed = "\n".join(f"- `{one}`: {' '.join(text.split())}" for one, text in public)
    return f"## {name}\n\n{prose(node)}\n\n{listed}".rstrip()


def page() -> str:
    classes = [name for name in distrl.__all__ if name not in FUNCTIONS]
    classes.sort(key=lambda name: name.endswith("Error"))
    return "\n\n".join([INTRODUCTION, *map(section, [*FUNCTIONS, *classes])]) + "\n"


if __name__ == "__main__":
    print(page(), end="")
