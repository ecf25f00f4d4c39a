"""Importing the user's code by name, on any node."""

import hashlib
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from distrl.config.usercode.tracebacks import running
from distrl.errors import InputError, did_you_mean

PLACES: dict[Path, Path] = {}
"""Where this node has each folder of the driver's."""
JOB_FOLDER = re.compile(r"/runtime_resources/working_dir_files/[^/]+/")
"""The copy of the current folder in which `ray job submit` runs. It ends with the cluster."""


def split_name(name: str) -> tuple[str, str]:
    """The file or module, and the attribute, of `file.py:x`, `package.module:x` or `module.x`."""
    place, _, attribute = name.rpartition(":" if ":" in name else ".")
    return place, attribute


def name_of(made: object) -> str | None:
    """The name by which another process could import a class or function, if there is one."""
    module = sys.modules.get(getattr(made, "__module__", ""))
    attribute = getattr(made, "__qualname__", "")
    file = getattr(module, "__file__", None)
    # Importing a script would run it.
    if module is None or file is None or module.__name__ == "__main__":
        return None
    if getattr(module, attribute, None) is not made:
        return None
    installed = "site-packages" in Path(file).parts or not file.endswith(".py")
    return f"{module.__name__ if installed else file}:{attribute}"


def same_class(name: str, other: str) -> bool:
    """Whether both name a user's class of one name, whose file may have moved."""
    return ":" in name and ":" in other and split_name(name)[1] == split_name(other)[1]


def anchored(name: str, folder: Path) -> str:
    """`name` with its file, if it has one, made absolute: by `folder`, or else the current one."""
    place, attribute = split_name(name)
    if not place.endswith(".py"):
        return name
    file = Path(place).expanduser()
    return f"{(folder / file if (folder / file).exists() else file).resolve()}:{attribute}"


def relocate(original: Path, place: Path, is_package: bool) -> None:
    """On another node: what the driver has in the folder `original` is in `place` here."""
    PLACES[original] = place
    old_root, root = (folder.parent if is_package else folder for folder in (original, place))
    if root != old_root:  # This node may have an older copy there.
        sys.path[:] = [folder for folder in sys.path if folder != str(old_root)]
    _search(root)


def located(path: Path) -> Path:
    """Where this process finds a path of the driver's, or of an earlier job's."""
    for folder in (path, *path.parents):
        if folder in PLACES:
            return PLACES[folder] / path.relative_to(folder)
    if (in_job := JOB_FOLDER.search(str(path))) and not path.exists():
        return Path(str(path)[in_job.end() :]).absolute()
    return path


def load_callable(name: str, setting: str) -> Callable[..., Any]:
    """The class or function that `name` gives, which is the value of `setting`."""
    place, attribute = split_name(name)
    if not place or name.endswith(".py"):
        example = name if name.endswith(".py") else "file.py"
        raise InputError(f"{setting} is {name}. Name the class or function too: {example}:Name.")
    found: Any = import_place(place, setting)
    for part in attribute.split("."):
        if not hasattr(found, part):
            public = [known for known in dir(found) if not known.startswith("_")]
            raise InputError(f"{setting}: {place} has no {attribute}.{did_you_mean(part, public)}")
        found = getattr(found, part)
    if not callable(found):
        raise InputError(f"{setting}: {name} is a {type(found).__name__}, not a class or function.")
    return found  # type: ignore[no-any-return]


def import_place(place: str, setting: str) -> ModuleType:
    """Imports a file or a module. As under `python -m`, the current folder is searched too."""
    if place.endswith(".py"):
        return _import_file(located(Path(place).expanduser()).resolve(), setting)
    _search(Path.cwd())
    with running(f"importing {place}"):
        try:
            return importlib.import_module(place)
        except ModuleNotFoundError as error:
            if not f"{place}.".startswith(f"{error.name}."):
                raise
    raise InputError(
        f"{setting}: there is no module {place}. Install its package, or give a file: file.py:Name."
    )


def _import_file(file: Path, setting: str) -> ModuleType:
    if not file.is_file():
        neighbours = (neighbour.name for neighbour in file.parent.glob("*.py"))
        raise InputError(
            f"{setting}: there is no file {file}.{did_you_mean(file.name, neighbours)}"
        )
    with running(f"importing {file}"):
        # A file in a package is imported through it, so that its relative imports work.
        root, parts = file.parent, [file.stem]
        while (root / "__init__.py").exists() and root.name.isidentifier():
            root, parts = root.parent, [root.name, *parts]
        _search(root)
        _search(file.parent)
        if len(parts) > 1:
            return importlib.import_module(".".join(parts))
        return _execute(file)


def _execute(file: Path) -> ModuleType:
    """Runs a lone file once, under its own name unless another module has that."""
    name = file.stem
    if name in sys.modules or name in sys.stdlib_module_names:
        if getattr(sys.modules.get(name), "__file__", None) != str(file):
            name += "_" + hashlib.sha256(bytes(file)).hexdigest()[:8]
        if name in sys.modules:
            return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _search(folder: Path) -> None:
    # Last on the path, so that a stray `random.py` there cannot break the libraries.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
