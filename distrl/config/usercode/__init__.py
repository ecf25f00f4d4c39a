"""The user's own code: importing it by name, and reporting what it raises."""

from distrl.config.usercode.imports import (
    JOB_FOLDER,
    PLACES,
    anchored,
    import_place,
    load_callable,
    located,
    name_of,
    relocate,
    same_class,
    split_name,
)
from distrl.config.usercode.opened import OPENED, noting_files
from distrl.config.usercode.tracebacks import end_if_forked, own_frames, running, user_error

__all__ = [
    "JOB_FOLDER",
    "OPENED",
    "PLACES",
    "anchored",
    "end_if_forked",
    "import_place",
    "load_callable",
    "located",
    "name_of",
    "noting_files",
    "own_frames",
    "relocate",
    "running",
    "same_class",
    "split_name",
    "user_error",
]
