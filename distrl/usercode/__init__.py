"""The user's own code: importing it by name, and reporting what it raises."""

from distrl.usercode.blame import own_frames, running, user_error
from distrl.usercode.imports import (
    JOB_FOLDER,
    anchored,
    import_place,
    load_callable,
    located,
    relocate,
    split_name,
)

__all__ = [
    "JOB_FOLDER",
    "anchored",
    "import_place",
    "load_callable",
    "located",
    "own_frames",
    "relocate",
    "running",
    "split_name",
    "user_error",
]
