"""Atomic writes, so that a reader finds the old file or the new one, and checks before writing."""

import os
import re
import shutil
import stat
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from selfcond.errors import SelfcondError

PARTIAL, LOCK = ".partial", ".lock"
_STALE_LOCK_SECONDS = 60  # A process locks its new lock file far sooner than this.
_PARTIAL_OR_LOCK = re.compile(rf"(\.[0-9a-f]{{32}}\{PARTIAL})(?:\{LOCK})?")


def cache_folder() -> Path:
    """Return the folder where the command line keeps what it can compute again."""
    if chosen := os.environ.get("SELFCOND_CACHE"):
        return Path(chosen).expanduser()
    from platformdirs import user_cache_path  # `make gpu-check` must run without this package.

    return user_cache_path("selfcond")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a path to fill with a file or a folder. It replaces `path` if the block succeeds."""
    target = path.resolve()  # Write through a symbolic link, not over it.
    partial = target.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        clear_partials(target.parent)
        with _lock_partial(partial, wait=True):
            yield partial
            if partial.is_file() and target.is_file():
                shutil.copymode(target, partial)
            os.replace(partial, target)
    except OSError as error:
        raise _cannot_write(path, error) from error


def clear_partials(folder: Path) -> None:
    """Remove the partial files that killed processes left. A running process's files are locked and stay."""
    with suppress(OSError):
        for found in filter(None, map(_PARTIAL_OR_LOCK.fullmatch, os.listdir(folder))):
            partial = folder / found[1]
            with suppress(OSError):  # It is in use, already gone, or another user's.
                if (
                    partial.exists()
                    or time.time() - (folder / found[0]).stat().st_mtime > _STALE_LOCK_SECONDS
                ):
                    with _lock_partial(partial, wait=False):
                        pass


@contextmanager
def _lock_partial(partial: Path, wait: bool) -> Iterator[None]:
    """Hold the lock of `partial`, which the system frees if the process dies, and remove both at the end."""
    lock = partial.with_name(partial.name + LOCK)
    with filelock.FileLock(lock, blocking=wait):
        try:
            yield
        finally:
            if partial.is_dir():
                shutil.rmtree(partial, ignore_errors=True)
            else:
                partial.unlink(missing_ok=True)
            with suppress(OSError):  # Windows keeps an open file, and removes this one on release
                lock.unlink()


def check_writable(path: Path, size: int = 0, *, folder: bool = False) -> None:
    """Refuse, before slow work, an output of `size` bytes that could not be written afterwards."""
    try:
        if path.exists() and not (path.is_dir() if folder else path.is_file()):
            wanted = "folder" if folder else "regular file"
            raise SelfcondError(f"cannot write {path}: it exists and is not a {wanted}; choose another path")
        target = path.resolve()
        existing = next(p for p in ([target] if folder else []) + list(target.parents) if p.exists())
        tempfile.TemporaryFile(dir=existing).close()
        if size:  # A killed run's partial files may take up the space that this one needs.
            clear_partials(existing)
        free = shutil.disk_usage(existing).free
    except OSError as error:
        raise _cannot_write(path, error) from error
    if size > free:
        raise SelfcondError(
            f"not enough disk space for {path}: it needs {format_size(size)} and {format_size(free)} is "
            "free; free some space or choose another disk"
        )


def is_read_only(path: Path) -> bool:
    """Return whether a path is read-only. Its mode counts too, since root may write anything."""
    return not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK))


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def _cannot_write(path: Path, error: OSError) -> SelfcondError:
    cause = os.strerror(error.errno) if error.errno else str(error)
    return SelfcondError(f"cannot write {path}: {cause}; fix that or choose another path")
