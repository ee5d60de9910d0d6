"""The files, folders and environment variables that a row's own code reads, which its digest cannot show.

They are noted by a hash of their content, under the functions that read them. So what a function has cached counts
for every run that uses the function, and for no other run.
"""

import hashlib
import itertools
import os
import stat
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from continual_tables.messages import InputError
from continual_tables.storage.syntax import is_library_file, is_shared_file

_OF_THE_LAUNCHER = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"}
_ACCESSORS = ("os", "_collections_abc", "collections.abc", "posixpath", "ntpath", "genericpath", "pathlib", "glob")
_COMPILER = ("torch._dynamo", "torch._inductor", "torch._functorch", "torch.fx")  # it reads sources and its own caches
_PLUMBING = ("continual_tables.data", "continual_tables.storage", "linecache")  # what these read counts by other means
_variable, _stat = type(os.environ).__getitem__, os.stat

_by_reader: dict[CodeType, dict[str, str]] = {}
_at_launch: dict[str, str] = {}  # each hash as this launch first saw it
_written: set[str] = set()
_launches = itertools.count()


@cache
def _hash_file(path: str, version: tuple[int, ...]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash(name: str) -> str:
    """Of "$VARIABLE", of a file, of whether a folder is there, or of the names in a "folder/"."""
    try:
        if name.startswith("$"):
            content = ascii(_variable(os.environ, name[1:]))
        elif name.endswith("/"):
            content = ascii(sorted(os.listdir(name)))
        elif stat.S_ISREG((status := _stat(name)).st_mode):  # Not a pipe, which reading would empty.
            content = _hash_file(os.path.abspath(name), (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        else:
            content = "folder" if stat.S_ISDIR(status.st_mode) else ""
    except (KeyError, OSError, ValueError):
        content = ""
    return hashlib.sha256(os.fsencode(f"{name} {content}")).hexdigest()[:16]


def at_launch(name: str) -> str:
    if name not in _at_launch:
        _at_launch[name] = _hash(name)
    return _at_launch[name]


def _note(name: str, frame: FrameType | None, importing: bool = False) -> None:
    """Put a read down to the nearest function that is no library's, and to its callers up to the shared modules."""
    readers: list[CodeType] = []
    while frame:
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        if str(module).startswith(_PLUMBING) or (readers and is_shared_file(code.co_filename)):
            break
        if str(module).startswith(_COMPILER) and module != "torch._dynamo.eval_frame":  # which only calls the code
            break
        if not is_library_file(code.co_filename):
            readers.append(code)
        elif "importlib" in code.co_filename and not (importing or readers):
            break
        frame = frame.f_back
    if readers := [code for code in readers if code.co_name != "<module>"]:
        _at_launch.setdefault(name, digest := _hash(name))
        for code in readers:
            _by_reader.setdefault(code, {})[name] = digest


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and not isinstance(arguments[0], int):
        path = os.fsdecode(arguments[0])
        if arguments[2] & (os.O_WRONLY | os.O_CREAT):
            if not path.endswith((".part", ".lock")):
                _written.add(os.path.abspath(path))
        elif not (is_library_file(path) or path.startswith(("/proc/", "/sys/", "/dev/"))):
            _note(f"./{path}" if path.startswith("$") else path, sys._getframe(1))
    elif event == "os.rename":
        _written.add(os.path.abspath(os.fsdecode(arguments[1])))
    elif event in ("os.mkdir", "os.remove"):
        _written.add(os.path.abspath(os.fsdecode(arguments[0])))
    elif event in ("os.listdir", "os.scandir") and not isinstance(arguments[0], int):
        _note_if_direct(os.fsdecode(arguments[0] or ".").rstrip("/") + "/", sys._getframe(1))
    elif event == "exec":
        file = getattr(arguments[0], "co_filename", "")
        if Path(file).suffix and not is_library_file(file):
            _note(file, sys._getframe(1), importing=True)


def _note_if_direct(name: str, frame: Any) -> None:
    """Libraries look at variables and folders for reasons of their own, so only the row's own looks count."""
    while frame.f_back and str(frame.f_globals.get("__name__")).removesuffix("._local") in _ACCESSORS:
        frame = frame.f_back
    if not is_library_file(frame.f_code.co_filename):
        _note(name, frame)


def _get(environ: Any, name: str) -> Any:
    if name not in _OF_THE_LAUNCHER:
        _note_if_direct(f"${os.fsdecode(name)}", sys._getframe(1))
    return _variable(environ, name)


def _watched(function: Any) -> Any:
    """For a function that asks about a path, and raises no audit event."""

    def watched(path: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(path, str | bytes | os.PathLike):
            _note_if_direct(os.fsdecode(path), sys._getframe(1))
        return function(path, *arguments, **options)

    for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):  # `shutil` looks it up in these.
        if function in able:
            able.add(watched)
    return watched


@cache
def watch() -> None:
    sys.addaudithook(_audit)
    type(os.environ).__getitem__ = _get  # type: ignore[method-assign,assignment]
    os.stat, os.lstat = _watched(os.stat), _watched(os.lstat)


def begin_launch() -> None:
    """A later launch in one process, as in a notebook, is taken to read its files and variables afresh."""
    _at_launch.clear()
    _written.clear()
    if next(_launches):
        for code, found in _by_reader.items():
            _by_reader[code] = {name: digest for name, digest in found.items() if digest == _hash(name)}


def by(codes: Iterable[CodeType], row: str) -> dict[str, str]:
    """What these functions have read. What the launch itself writes, and writes into, is output, and does not count."""
    found, output = {}, {place for path in list(_written) for place in (path, os.path.dirname(path))}
    for name, digest in sorted(pair for code in codes for pair in _by_reader.get(code, {}).items()):
        if os.path.abspath(name) not in output:
            if digest != at_launch(name):
                raise InputError(f'"{row}" reads {name}, which changed during this launch. Run the command again.')
            found[name] = digest
    return found
