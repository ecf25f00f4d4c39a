"""Keeping a URL equal to the local folder in which its run works, in the background."""

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from distrl.errors import InputError, RunError, warn
from distrl.storage import files, lease, lock
from distrl.storage.checkpoints.chunk_files import FOLDER as CHUNK_FILES
from distrl.storage.checkpoints.statefile import MANIFEST
from distrl.storage.filenames import BEST, CHECKPOINTS, CONFIG, LOG, SUMMARY, TENSORBOARD, is_of_run
from distrl.storage.remote.bucket import Bucket, StoreError

SECONDS_BETWEEN_PASSES, SECONDS_TO_MENTION, SECONDS_TO_GIVE_UP = 5.0, 60.0, 120.0
SECONDS_TO_SETTLE = 1.0
GROWTH = 1.5
TOKEN, STAGE = ".mirrored-by", ".mirror"

Stamp = tuple[int, int, int]


class Mirror:
    """`alert` and `on_loss` are for the driver to replace."""

    def __init__(self, url: str) -> None:
        self._bucket = Bucket(url)
        self.url, self.folder = self._bucket.url, self._bucket.local_folder("runs")
        self.alert: Callable[[str], None] = warn
        self.on_loss: Callable[[], None] = lambda: None
        self._sent: dict[str, Stamp | None] = {}
        """What the store holds. None where that may differ from the local file."""
        self._ending, self._done = threading.Event(), threading.Event()
        self._moved_at, self._is_away, self._is_lost = time.monotonic(), False, False

    @contextlib.contextmanager
    def working(self, resumes: bool) -> Iterator[Path]:
        """Brings the local folder up to date, and mirrors it for the length of the block."""
        self._sent = dict.fromkeys(filter(is_of_run, self._bucket.listing()))
        if self._sent and not resumes:
            raise InputError(
                f"{self.url} already holds a run. Set another run_dir, or add --resume to "
                "continue it."
            )
        if self.folder.exists() and lock.is_held(self.folder):
            raise InputError(f"{self.url} is in use on this machine. Stop that run first.")
        is_ahead = self._take_lease(resumes)
        threading.Thread(target=self._beat, daemon=True).start()
        try:
            self._catch_up(is_ahead)
            (passes := threading.Thread(target=self._mirror, daemon=True)).start()
            try:
                yield self.folder
            finally:
                has_arrived = self._finish(passes)
        finally:
            self._done.set()
            with contextlib.suppress(StoreError):
                if not self._is_away:
                    self._lease.renew(lets_go=True)
        if self._is_lost:
            raise RunError(
                f"another driver has taken {self.url} over. This run is in {self.folder}."
            )
        if not has_arrived:
            raise RunError(
                f"the end of the run has not reached {self.url}. It is in {self.folder}. Once the "
                "store is back, the same command with --resume, on this machine, uploads it."
            )

    def _take_lease(self, resumes: bool) -> bool:
        """Returns whether the local folder may be ahead of the store."""
        try:
            self._lease = lease.Lease(self._bucket)
            if is_ahead := resumes and self._wrote_last():
                # Before the store hears of the new token, since this driver may die at any moment.
                with (self.folder / TOKEN).open("a") as tokens:
                    tokens.write(f" {self._lease.token}")
            self._lease.take(SECONDS_TO_SETTLE)
        except lease.Taken as by:
            raise InputError(
                f"{self.url} is in use by {by}. Stop that run first, or set another run_dir."
            ) from None
        return is_ahead

    def _wrote_last(self) -> bool:
        """Only then can the local folder be ahead of the store."""
        previous, tokens = self._lease.previous, self.folder / TOKEN
        return bool(previous and tokens.exists() and previous.token in tokens.read_text().split())

    def _catch_up(self, is_ahead: bool) -> None:
        """A folder that is ahead keeps what it has, and gets back what a cleaner has removed."""
        listing = self._sent = dict.fromkeys(filter(is_of_run, self._bucket.listing()))
        if not is_ahead:
            shutil.rmtree(self.folder, ignore_errors=True)
        kept = set(_names(self.folder))
        wanted = {name for name in listing if _is_whole(name, listing)} - kept
        if any(name.startswith("best-") for name in kept - listing.keys()):
            wanted.discard(BEST)  # It was renamed, since its score no longer counts.
        if self._lease.previous and not (SUMMARY in listing or LOG in listing):
            wanted.clear()  # An earlier driver died in its first upload.
        for name in sorted(wanted, key=_turn):
            if self._bucket.download(name, self.folder / name):
                self._sent[name] = _stamp(self.folder / name)
        files.write_text(self.folder / TOKEN, self._lease.token)
        for name in filter(_is_chunk_file, kept & listing.keys()):
            self._sent[name] = _stamp(self.folder / name)

    def _finish(self, passes: threading.Thread) -> bool:
        self.alert, self._moved_at = warn, time.monotonic()
        self._ending.set()
        with contextlib.suppress(KeyboardInterrupt):
            while passes.is_alive() and time.monotonic() - self._moved_at < SECONDS_TO_GIVE_UP:
                passes.join(0.1)
        return not passes.is_alive()

    def _beat(self) -> None:
        is_behind = False
        while not self._done.wait(lease.SECONDS_BETWEEN_BEATS):
            was_behind, is_behind = (
                is_behind,
                time.monotonic() - self._moved_at > SECONDS_TO_MENTION,
            )
            if is_behind and not (was_behind or self._is_away):
                self.alert(f"{self.url} is slow, so it lags behind the run. Training goes on.")
            with contextlib.suppress(StoreError):
                if not self._done.is_set() and not self._lease.renew():
                    self._lose()
                    return

    def _lose(self) -> None:
        self._is_lost = True
        self.on_loss()

    def _may_write(self, asks: bool = False) -> bool:
        """With `asks` it reads the lease, and otherwise trusts the last beat."""
        if asks and not self._lease.is_held():
            self._lose()
        return not (self._is_lost or self._done.is_set())

    def _mirror(self) -> None:
        while self._may_write():
            is_last = self._ending.is_set()
            try:
                self._pass(is_last)
            except (StoreError, OSError) as error:
                if not self._is_away:
                    self.alert(f"{error} Training goes on, and the store catches up when it can.")
                self._is_away = True
                time.sleep(1)
                continue
            if self._is_away:
                self._is_away = False
                self.alert(f"{self.url} is back, and has caught up.")
            if is_last:
                return
            self._ending.wait(SECONDS_BETWEEN_PASSES)

    def _pass(self, is_last: bool) -> None:
        """At every moment the store holds a whole checkpoint, if it ever did."""
        staged = self._stage()
        try:
            if not self._may_write(asks=True):
                return
            for name in sorted(staged, key=_turn):
                sent, stamp = self._sent.get(name), _stamp(staged[name])
                if sent != stamp and (is_last or not _may_wait(name, sent, stamp, staged)):
                    if not self._may_write(asks=_is_manifest(name) or name == SUMMARY):
                        return
                    self._sent[name] = None
                    self._bucket.upload(name, staged[name])
                    self._sent[name], self._moved_at = stamp, time.monotonic()
            if any(map(_is_manifest, staged)):
                for name in sorted(self._sent.keys() - staged.keys(), key=_turn, reverse=True):
                    if not self._may_write(asks=True):
                        return
                    self._bucket.remove(name)
                    del self._sent[name]
            self._moved_at = time.monotonic()
        finally:
            shutil.rmtree(self.folder / STAGE, ignore_errors=True)

    def _stage(self) -> dict[str, Path]:
        """Hard links, which outlast the run's clearing up while a slow store takes them."""
        stage, staged = self.folder / STAGE, dict[str, Path]()
        shutil.rmtree(stage, ignore_errors=True)
        stage.mkdir()
        # What a manifest needs is there before it, and is removed only after it.
        manifests = set(filter(_is_manifest, _names(self.folder)))
        for name in _names(self.folder):
            if name in manifests or not _is_manifest(name):
                with contextlib.suppress(FileNotFoundError):
                    os.link(self.folder / name, link := stage / str(len(staged)))
                    staged[name] = link
        gone = {name for name in manifests if not (self.folder / name).exists()}
        staged = {name: link for name, link in staged.items() if name not in gone}
        return {name: link for name, link in staged.items() if _is_whole(name, staged)}


def _names(folder: Path) -> list[str]:
    found = (Path(top, name) for top, _, names in os.walk(folder) for name in names)
    return [name for file in found if is_of_run(name := file.relative_to(folder).as_posix())]


def _may_wait(name: str, sent: Stamp | None, now: Stamp, names: Collection[str]) -> bool:
    """TensorBoard's newest file only grows, and has nothing that the metrics lack."""
    if not name.startswith(f"{TENSORBOARD}/") or sent is None or now[1] >= GROWTH * sent[1]:
        return False
    return name == max(one for one in names if one.startswith(f"{TENSORBOARD}/"))


def _is_chunk_file(name: str) -> bool:
    return name.startswith(f"{CHECKPOINTS}/{CHUNK_FILES}/")


def _is_manifest(name: str) -> bool:
    return name.startswith(f"{CHECKPOINTS}/") and name.endswith(f"/{MANIFEST}")


def _is_whole(name: str, others: Collection[str]) -> bool:
    """False for a file of a checkpoint that has no manifest."""
    parts = name.split("/")
    in_checkpoint = parts[0] == CHECKPOINTS and len(parts) > 2 and not _is_chunk_file(name)
    return not in_checkpoint or "/".join([*parts[:2], MANIFEST]) in others


def _turn(name: str) -> tuple[int, str]:
    """The summary goes after the manifest, since it says that there is a checkpoint."""
    return (0 if name in (CONFIG, LOG) else 3 if name == SUMMARY else 1 + _is_manifest(name)), name


def _stamp(file: Path) -> Stamp:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
