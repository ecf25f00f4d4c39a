"""The files under one fsspec URL, by their names within the run."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec

from distrl.errors import InputError, first_line
from distrl.redaction import scrubbed
from distrl.storage import files


class StoreError(InputError):
    """The store is away, or refuses."""


class Bucket:
    inode = 0

    def __init__(self, url: str) -> None:
        self.url = scrubbed(url).rstrip("/")
        if url.lower().startswith(("http://", "https://")):
            raise InputError(f"{self.url} is a web address, which cannot hold a run. Use s3://…")
        if url.lower().startswith(("sftp://", "ssh://", "ftp://")):
            raise InputError(
                f"{self.url} cannot hold a run, since its one connection cannot be shared. Use an "
                "object store (s3://, gs:// or az://), or mount the server and use file://."
            )
        try:
            fresh = {"skip_instance_cache": True, "use_listings_cache": False}
            self._system, root = fsspec.url_to_fs(url, **fresh)
        except (ImportError, ValueError) as error:
            remedy = "Correct it, or install the package for its protocol, such as s3fs or gcsfs."
            raise InputError(f"cannot use {self.url} ({first_line(error)}). {remedy}") from None
        self._root = root.rstrip("/")

    def local_folder(self, purpose: str) -> Path:
        """The same for each use of this URL on this machine."""
        digest = files.checksum(self.url.encode())[:12]
        return files.cache_folder() / purpose / digest / (PurePosixPath(self._root).name or "run")

    def listing(self) -> dict[str, str]:
        """Each name, with a text that changes whenever its contents do."""
        with self._asking(), contextlib.suppress(FileNotFoundError):
            found = self._system.find(self._root, detail=True)
            names = {path.removeprefix(f"{self._root}/"): info for path, info in found.items()}
            return {name: _stamp(info) for name, info in names.items() if _is_inside(name)}
        return {}

    def read(self, name: str) -> bytes | None:
        with self._asking(), contextlib.suppress(FileNotFoundError):
            return bytes(self._system.cat_file(self._path(name)))
        return None

    def download(self, name: str, file: Path) -> bool:
        """False if it has gone."""
        with contextlib.suppress(_Gone), files.replacing(file) as partial, self._asking():
            try:
                self._system.get_file(self._path(name), str(partial))
            except FileNotFoundError:
                raise _Gone from None
            return True
        return False

    def upload(self, name: str, source: Path | bytes) -> None:
        """An object store shows a file whole or not at all. Other stores need a rename for that."""
        system, path = self._system, self._path(name)
        with self._asking():
            first = path if system.async_impl else f"{path}.partial"
            if not system.async_impl:
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
            if isinstance(source, bytes):
                system.pipe_file(first, source)
            else:
                system.put_file(os.fspath(source), first)
            if first != path:
                system.mv(first, path)

    def create(self, name: str, data: bytes) -> bool:
        """False if it exists. Of two that try at once, one fails, if the store can tell."""
        system, path = self._system, self._path(name)
        with self._asking():
            try:
                if system.async_impl:
                    system.pipe_file(path, data, mode="create")
                else:
                    system.makedirs(self._root, exist_ok=True)
                    with system.open(path, "xb") as file:
                        file.write(data)
            except FileExistsError:
                return False
            except (NotImplementedError, TypeError, ValueError):  # It has no exclusive write.
                if system.exists(path):
                    return False
                self.upload(name, data)
        return True

    def remove(self, name: str) -> None:
        with self._asking(), contextlib.suppress(FileNotFoundError):
            self._system.rm_file(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except _Gone:
            raise
        except Exception as error:  # Each protocol's package has errors of its own.
            raise StoreError(
                f"cannot use {self.url} ({first_line(error)}). Check the URL and your credentials."
            ) from None


class _Gone(Exception):
    pass


def _is_inside(name: str) -> bool:
    """A key of an object store may be anything, and must not lead out of the local folder."""
    return all(part not in ("", ".", "..") for part in name.split("/"))


def _stamp(info: dict[str, Any]) -> str:
    return repr([info.get(key) for key in ("size", "ETag", "etag", "mtime", "created")])
