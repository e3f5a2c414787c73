"""Writing a file whole or not at all, so that a full disk or a kill leaves what was there."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from bevel.errors import BevelError


@contextlib.contextmanager
def replacing(path: Path, data: bytes) -> Iterator[None]:
    """The body runs once the data is on disk, and may still call the change off. A symbolic link stays one."""
    target = Path(os.path.realpath(path))
    scratch = target.with_name(f".bevel-{secrets.token_hex(6)}.tmp")
    exists = os.path.lexists(target)
    if exists and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "it is read-only")
    handle = os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if exists else 0o666)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(handle)
        if exists:
            with contextlib.suppress(OSError, AttributeError):  # only some users, on some systems, may
                os.chown(scratch, target.stat().st_uid, target.stat().st_gid)
            shutil.copymode(target, scratch)
        yield
        os.replace(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)


def write_output(path: Path, text: str) -> None:
    """A report or the like, in UTF-8."""
    data = text.encode(errors="backslashreplace")
    try:
        if not _is_stream(path):
            try:
                with replacing(path, data):
                    return
            except OSError as error:
                # A file that is mounted by itself, or lies in a read-only folder, can only be written in place.
                if error.errno not in (errno.EBUSY, errno.EACCES, errno.EPERM, errno.EROFS):
                    raise
        with path.open("ab" if _is_stream(path) else "wb") as file:
            file.write(data)
    except OSError as error:
        raise BevelError("bad-file", f"cannot write `{path}`: {error.strerror}") from None


def _is_stream(path: Path) -> bool:
    names_a_descriptor = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return names_a_descriptor or (os.path.exists(path) and not os.path.isfile(path))
