"""Checking an export's folder and positions. This needs no torch, so a mistake is refused at once."""

import os
from pathlib import Path

from selfcond.errors import SelfcondError
from selfcond.io.files import check_writable, clear_partials


def not_everywhere(is_vector: bool, fix: str) -> SelfcondError:
    """Return the error for a condition that leaves some positions alone."""
    cause, action = ("a control vector acts", "exported") if is_vector else ("weights act", "folded")
    return SelfcondError(
        f"{cause} on every position, so a `reply` or `prompt` condition cannot be {action}, nor one that "
        f"limits its tokens; {fix}"
    )


def check_folder(folder: Path, size: int = 0) -> None:
    """Refuse a folder that holds anything, or that a finished export of `size` bytes could not replace."""
    check_writable(folder, folder=True)
    target = folder.resolve()
    clear_partials(target)  # An interrupted export leaves hidden files, which must not count.
    if target.is_dir() and any(target.iterdir()):
        raise SelfcondError(f"{folder} is not empty, and an export overwrites nothing; give a new folder")
    if os.path.ismount(target) or target == Path.cwd():
        raise SelfcondError(
            f"{folder} is a mount point or the current folder, which an export cannot replace; give a new "
            f"folder inside it, such as {folder / 'model'}"
        )
    check_writable(target.parent, size, folder=True)  # The export is built beside its final path.
