"""Writing files whole or not at all: users' models, and the caches of compiled code."""

import errno
import hashlib
import os
import uuid
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

MAX_BYTES = 1 << 28
_SUFFIX = ".program"
_CHECKSUM = hashlib.sha256().digest_size
_OTHERS_CAN_WRITE = 0o022


@contextmanager
def replacing(path: str | os.PathLike[str], mode: int = 0o666) -> Generator[BinaryIO]:
    """A new file, which takes the place of `path` once it is complete."""
    path = Path(path).resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        if path.exists() and not path.is_file():
            raise OSError(errno.EINVAL, "It would replace a folder, a pipe or a device")
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if path.exists():
                draft.chmod(path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        reason = f"Could not save the model: {error.strerror}"
        raise OSError(error.errno, reason, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def write_bytes(path: str | os.PathLike[str], content: bytes | bytearray) -> None:
    with replacing(path) as file:
        file.write(content)


def digest_of_sources(*patterns: str) -> str:
    root = Path(__file__).parents[1]
    paths = sorted(path for pattern in patterns for path in root.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def read_sealed(path: Path) -> bytes | None:
    """What `write_sealed` put under this name, or None if that is gone or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, payload = content[:_CHECKSUM], content[_CHECKSUM:]
    return payload if checksum == _checksum(path, payload) else None


def write_sealed(path: Path, payload: bytes, mode: int) -> None:
    """A file that cannot be written only costs a compile, and one that is cut short is noticed."""
    with suppress(OSError), replacing(path, mode) as file:
        file.write(_checksum(path, payload) + payload)


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def program_path(key: str) -> Path | None:
    """Where the program with this key is kept, or None if there is no folder fit for programs."""
    given = os.environ.get("JAXBOOST_CACHE_DIR")
    if given == "":
        return None
    try:
        folder = Path(given or platformdirs.user_cache_dir("jaxboost", False)).expanduser()
        (folder := folder / "programs").mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):  # the latter if the user has no home
        return None
    # Loading a program runs it, so nobody else may be able to put one there.
    if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & _OTHERS_CAN_WRITE):
        return None
    return folder / (hashlib.sha256(key.encode()).hexdigest() + _SUFFIX)


def read_program(path: Path) -> bytes | None:
    with suppress(OSError):
        os.utime(path)  # which marks it as in use
    return read_sealed(path)


def write_program(path: Path, payload: bytes) -> None:
    """Beyond `MAX_BYTES` in all, those that were used longest ago are deleted."""
    write_sealed(path, payload, 0o600)
    files, total = [], 0
    for other in path.parent.glob(f"*{_SUFFIX}"):
        with suppress(OSError):  # another process may be deleting too
            files.append((other.stat(), other))
    for status, other in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        total += status.st_size
        if total > MAX_BYTES:
            with suppress(OSError):
                other.unlink()
