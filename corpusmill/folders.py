"""Places to keep state when the home folder is read-only or full."""

import os
import stat
import tempfile
from pathlib import Path


def is_writable(folder: str | Path) -> bool:
    """Whether the folder can be made and takes data. Permission bits alone miss a full disk."""
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(bytes(8192))
    except OSError:
        return False
    return True


def private_temp_folder(purpose: str) -> Path:
    """A temporary folder that only this user can write to, and the same one each time if that is safe."""
    folder = Path(tempfile.gettempdir(), f"corpusmill-{os.getuid()}-{purpose}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
        return folder
    return Path(tempfile.mkdtemp(prefix=f"corpusmill-{purpose}-"))
