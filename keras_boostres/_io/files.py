"""Reads files from a disk, a pipe or a remote store, and writes them whole or not at all."""

import codecs
import contextlib
import errno
import hashlib
import io
import os
import platform
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import pyarrow

from keras_boostres._io import paths
from keras_boostres._typing import PathLike

_WRITTEN_LAST = "saved_model.pb"  # A server loads a version as soon as it has this file.
_SECONDS_IN_A_DAY = 24 * 60 * 60


@contextlib.contextmanager
def local_copy(path: PathLike) -> Iterator[Path]:
    """Yield `path` itself, or a temporary copy of a pipe, or of a store's file or folder."""
    if not paths.exists(path):
        raise FileNotFoundError(f"There is no file {paths.join(path)}.")
    if not paths.is_remote(path) and (Path(path).is_file() or Path(path).is_dir()):
        yield Path(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, Path(path).name)
        if paths.is_remote(path):
            _download(path, copy)
        else:
            with Path(path).open("rb") as pipe, copy.open("wb") as file:
                shutil.copyfileobj(pipe, file)
        yield copy


@contextlib.contextmanager
def staged(path: PathLike, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a local scratch path that becomes `path` if, and only if, the block succeeds."""
    is_remote = paths.is_remote(path)
    target = Path(path) if is_remote else Path(path).resolve()  # A link stays a link.
    staging = tempfile.TemporaryDirectory() if is_remote else _folder_beside(target)
    with staging as folder, _no_space(path):
        scratch = Path(folder, Path(path).name)
        yield scratch
        if is_remote:
            _upload(scratch, str(paths.join(path)), overwrite)
        elif overwrite:
            if target.exists():
                shutil.copymode(target, scratch)
            scratch.replace(target)
        else:
            with _locked(target):
                check_unused(path)
                scratch.replace(target)


def check_unused(path: PathLike) -> None:
    """Raise if an export would overwrite something."""
    if paths.exists(path):
        raise FileExistsError(f"{paths.join(path)} exists, and an export is never overwritten.")


def check_writable(path: PathLike) -> None:
    """Raise if `path` cannot be written, before any time is spent on what goes there."""
    if paths.is_folder(path):
        raise IsADirectoryError(f"Cannot write {path}: it is a folder.")
    if not paths.is_remote(path) and Path(path).exists() and not os.access(path, os.W_OK):
        raise PermissionError(f"Cannot write {path}: it is read-only.")
    probe = paths.join(paths.parent(path), f".probe-{uuid.uuid4().hex}")
    try:
        with staged(probe) as scratch:
            scratch.write_bytes(b"probe")
        if isinstance(probe, Path):
            probe.unlink()
        else:
            with paths.store() as gfile:
                gfile.remove(probe)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def exclusive(path: PathLike) -> Iterator[Callable[[], None]]:
    """Wait for this user's other changes to a file on this machine, and then hold its lock.

    It yields a function that raises if anything else has changed the file meanwhile.
    """

    def digest() -> bytes | None:
        if not paths.exists(path):
            return None
        with local_copy(path) as file, file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()

    def check_unchanged() -> None:
        if digest() != before:
            raise OSError(f"Another program changed {path} meanwhile, so it was kept. Try again.")

    with _locked(path):
        before = digest()
        yield check_unchanged


@contextlib.contextmanager
def _folder_beside(target: Path) -> Iterator[Path]:
    """Yield a scratch folder. If the block fails, the folders that were made for it go too."""
    prefix = f".staging-{_digest(platform.node(), tempfile.gettempdir())[:8]}-"
    _remove_abandoned(target.parent, prefix)
    folder = target.parent / f"{prefix}{uuid.uuid4().hex}"
    new_parents = [parent for parent in target.parents if not parent.exists()]
    with _locked(folder) as lock:
        # On Windows, what leaves a private folder such as mkdtemp's stays private, even from a
        # server. Elsewhere a file's replacement is hidden until it has that file's mode.
        folder.mkdir(0o700 if target.exists() and os.name != "nt" else 0o777, parents=True)
        try:
            yield folder
        finally:
            _remove_scratch(folder, lock)
            with contextlib.suppress(OSError):  # A parent may hold the result, or other files.
                for parent in new_parents:
                    parent.rmdir()


def _remove_abandoned(parent: Path, own_prefix: str) -> None:
    """Remove the scratch folders of processes that were killed, which released their locks.

    The lock of another user or machine cannot be seen, so their folders are left for a day.
    """
    for folder in parent.glob(".staging-*" + "[0-9a-f]" * 32):
        with contextlib.suppress(OSError):  # It is locked, or another run has just removed it.
            is_old = time.time() - folder.stat().st_mtime > _SECONDS_IN_A_DAY
            if is_old or folder.name.startswith(own_prefix):
                with (lock := _locked(folder)).acquire(blocking=False):
                    _remove_scratch(folder, lock)


def _remove_scratch(folder: Path, lock: filelock.BaseFileLock) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):  # Windows removes a lock's file by itself.
        Path(lock.lock_file).unlink()


def _locked(path: PathLike) -> filelock.BaseFileLock:
    name = paths.join(path) if paths.is_remote(path) else Path(path).resolve()
    return filelock.FileLock(Path(tempfile.gettempdir(), f"boostres-{_digest(name)}.lock"))


def _digest(*parts: object) -> str:
    """Return a name for these things, which differs between users."""
    return hashlib.sha256(":".join(map(str, [Path.home(), *parts])).encode()).hexdigest()[:32]


@contextlib.contextmanager
def _no_space(path: PathLike) -> Iterator[None]:
    """Name the file that a full disk refused. HDF5 raises another error as it then closes it."""
    try:
        yield
    except Exception as error:
        for code in (getattr(each, "errno", None) for each in (error, error.__context__)):
            if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise OSError(code, f"Cannot write {path}: {os.strerror(code)}.") from error
        raise


def _download(path: PathLike, copy: Path) -> None:
    if paths.is_folder(path):
        copy.mkdir()
        for name in paths.children(path):
            _download(paths.join(path, name), copy / name)
    else:
        with paths.store() as gfile:
            gfile.copy(paths.join(path), str(copy))


def _upload(scratch: Path, target: str, overwrite: bool) -> None:
    if not overwrite:
        check_unused(target)
    with paths.store() as gfile:
        if scratch.is_dir():
            _upload_folder(gfile, scratch, target)
            return
        folder = paths.parent(target)
        partial = str(paths.join(folder, f".staging-{uuid.uuid4().hex}"))
        gfile.makedirs(folder)
        with _removed_on_failure(gfile.remove, partial):
            gfile.copy(str(scratch), partial)
            gfile.rename(partial, target, overwrite)


def _upload_folder(gfile: Any, scratch: Path, target: str) -> None:
    """Copy a folder to a store, which cannot rename one atomically.

    Each writer first leaves a claim in the folder, so of two writers one sees the other's.
    """
    claim = f".claim-{uuid.uuid4().hex}"

    def withdraw(folder: str) -> None:
        if gfile.exists(f"{folder}/{claim}"):
            gfile.remove(f"{folder}/{claim}")
        if not paths.children(folder):
            gfile.rmtree(folder)

    with _removed_on_failure(withdraw, target):
        gfile.makedirs(target)
        with gfile.GFile(f"{target}/{claim}", "w") as file:
            file.write(claim)
        if paths.children(target) != [claim]:
            raise FileExistsError(f"Another program is writing {target}. Try again.")
    # A server takes the highest version number without looking inside, so no folder may remain.
    with _removed_on_failure(gfile.rmtree, target):
        for part in sorted(scratch.rglob("*"), key=lambda p: (p.name == _WRITTEN_LAST, p)):
            copy = f"{target}/{part.relative_to(scratch).as_posix()}"
            if part.is_dir():
                gfile.makedirs(copy)
            else:
                gfile.copy(str(part), copy)
    gfile.remove(f"{target}/{claim}")


@contextlib.contextmanager
def _removed_on_failure(remove: Callable[[str], None], path: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        try:
            with contextlib.suppress(FileNotFoundError), paths.store():
                remove(path)
        except OSError:
            error.add_note(f"Delete {path} if it exists: it may be half written.")
        raise


def open_text(file: Path, encoding: str = "utf-8", newline: str | None = None) -> io.TextIOWrapper:
    """Open a text file that may be compressed, and may start with a byte order mark."""
    try:
        is_utf8 = codecs.lookup(encoding).name == "utf-8"
    except LookupError as error:
        raise ValueError(f"There is no encoding {encoding!r}. Try utf-8 or cp1252.") from error
    stream = pyarrow.input_stream(file, compression="detect")
    return io.TextIOWrapper(stream, "utf-8-sig" if is_utf8 else encoding, newline=newline)
