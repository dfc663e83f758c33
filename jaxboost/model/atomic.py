"""Writing a file so that a crash or a full disk leaves the earlier one whole."""

import errno
import os
import uuid
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Generator[BinaryIO]:
    """A new file, which takes the place of `path` once it is complete and on the disk."""
    path = Path(path).resolve()
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        if path.exists() and not path.is_file():
            raise OSError(errno.EINVAL, "It would replace a folder, a pipe or a device")
        with partial.open("xb") as file:
            if path.exists():
                partial.chmod(path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(
            error.errno, f"Could not save the model: {error.strerror}", str(path)
        ) from None
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: str | os.PathLike[str], content: bytes | bytearray) -> None:
    with replacing(path) as file:
        file.write(content)
