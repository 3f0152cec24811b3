"""Inject I/O errors and concurrent writes before any file system operation of a tool call.

`intercept_disk` passes each DiskOperation to a hook before the operation runs. A hook raises
OSError to simulate a fault, or modifies files to simulate another process.
"""

import errno
import io
import itertools
import os
import shutil
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

import server

requires_posix = pytest.mark.skipif(
    sys.platform == "win32", reason="requires POSIX files, resource limits or signals"
)


class DiskOperation(NamedTuple):
    """One intercepted file system operation. `sequence_number` starts at 0."""

    sequence_number: int
    kind: str
    path: Path
    allocates_space: bool

    @property
    def is_internal_state(self):
        """True if `path` is in one of the server's state directories."""
        return any(part == ".state" or part.startswith("private") for part in self.path.parts)


class DiskInterceptor:
    """Calls `hook` before each operation of a server thread on a path under `root_directories`."""

    def __init__(self, root_directories, hook, partial_writes):
        self.root_directories = root_directories
        self.hook = hook
        self.partial_writes = partial_writes
        self.operations = []
        self.paths_by_descriptor = {}
        self.exempt_threads = {threading.current_thread()}

    def record_operation(self, kind, path, allocates_space=False):
        """Record an operation of `kind` on `path` (a path or file descriptor) and call the hook.

        Operations in exempt threads and outside `root_directories` are ignored.
        """
        thread = threading.current_thread()
        is_descriptor = isinstance(path, int)
        path = self.paths_by_descriptor.get(path) if is_descriptor else Path(os.fsdecode(path))
        if thread in self.exempt_threads or not path:
            return
        if not any(map(path.is_relative_to, self.root_directories)):
            return
        operation = DiskOperation(len(self.operations), kind, path, allocates_space)
        self.operations.append(operation)
        # The hook may simulate another process, whose operations must not be intercepted.
        self.exempt_threads.add(thread)
        try:
            self.hook(operation)
        finally:
            self.exempt_threads.remove(thread)

    def open_file(self, path, mode):
        """Open `path` in the binary `mode`, and return a file with intercepted writes."""
        if mode == "rb":
            return open(path, mode)
        self.record_operation("open", path, allocates_space=not os.path.exists(path))
        raw_file = InterceptedFile(path, mode)
        raw_file.interceptor = self
        self.paths_by_descriptor[raw_file.fileno()] = Path(path)
        return io.BufferedRandom(raw_file) if "+" in mode else io.BufferedWriter(raw_file)

    def wrap_os_function(self, function_name):
        """Return a wrapper for the `os` function `function_name` that records each call first."""
        original_function = getattr(os, function_name)
        kind = "read" if function_name == "open" else function_name

        def record_and_call(path, *arguments, **options):
            target = arguments[0] if kind in ("replace", "rename") else path
            allocates_space = kind == "mkdir" and not os.path.exists(path)
            self.record_operation(kind, target, allocates_space)
            return original_function(path, *arguments, **options)

        return record_and_call

    def track_descriptors(self, original_open):
        """Return a wrapper for `original_open` that stores the path of each file descriptor."""

        def open_and_track(path, *arguments, **options):
            descriptor = original_open(path, *arguments, **options)
            self.paths_by_descriptor[descriptor] = Path(os.fsdecode(path))
            return descriptor

        return open_and_track


class InterceptedFile(io.FileIO):
    """A raw file that reports each write and truncation to its `interceptor`."""

    is_partial_write = False

    def write(self, data):
        """Write `data` and return the number of bytes written.

        With `partial_writes`, every other call writes only the first half of `data`.
        """
        file_size = os.fstat(self.fileno()).st_size
        extends_file = "a" in self.mode or self.tell() + len(data) > file_size
        self.interceptor.record_operation("write", self.name, allocates_space=extends_file)
        self.is_partial_write = (
            self.interceptor.partial_writes and len(data) > 1 and not self.is_partial_write
        )
        return super().write(data[: len(data) // 2] if self.is_partial_write else data)

    def truncate(self, size=None):
        self.interceptor.record_operation("ftruncate", self.name)
        return super().truncate(size)


@contextmanager
def intercept_disk(
    client, hook=lambda operation: None, *, partial_writes=False, include_reads=False
):
    """Call `hook` before each operation in `client`'s data and state directories.

    Yield the list to which each DiskOperation is appended. With `partial_writes`, each write is
    split into two operations. With `include_reads`, os.open and directory listings are included.
    """
    root_directories = [client.path, client.context.settings.state_directory]
    interceptor = DiskInterceptor(root_directories, hook, partial_writes)
    function_names = ["replace", "rename", "unlink", "mkdir", "rmdir", "truncate", "utime"]
    if include_reads:
        function_names += ["open", "scandir", "listdir"]
    with pytest.MonkeyPatch.context() as patch:
        for function_name in function_names:
            patch.setattr(os, function_name, interceptor.wrap_os_function(function_name))
        patch.setattr(os, "open", interceptor.track_descriptors(os.open))
        patch.setattr(
            os, "fsync", lambda descriptor: interceptor.record_operation("fsync", descriptor)
        )
        patch.setattr(server, "open", interceptor.open_file, raising=False)
        if sys.platform == "darwin":
            patch.delattr("fcntl.F_FULLFSYNC")
        yield interceptor.operations


def raise_os_error(error_number, path):
    raise OSError(error_number, os.strerror(error_number), str(path))


def make_crash_hook(sequence_number):
    """Return a hook that fails every operation from `sequence_number` onward.

    This simulates a killed process, which performs no further I/O. Call `simulate_restart` next.
    """

    def inject_fault(operation):
        if operation.sequence_number >= sequence_number:
            raise_os_error(errno.EIO, operation.path)

    return inject_fault


def make_crash_before_hook(kind, file_name, match_count=1):
    """Return a hook that simulates a crash before an operation of `kind` on `file_name`.

    Matching operation number `match_count` (starting at 1) fails, as does every later operation.
    """
    match_counter = itertools.count(1)
    has_crashed = False

    def inject_fault(operation):
        nonlocal has_crashed
        is_match = (operation.kind, operation.path.name) == (kind, file_name)
        if has_crashed or (is_match and next(match_counter) == match_count):
            has_crashed = True
            raise_os_error(errno.EIO, operation.path)

    return inject_fault


def make_disk_full_hook(sequence_number):
    """Return a hook that raises ENOSPC for every allocation from `sequence_number` onward."""

    def inject_fault(operation):
        if operation.sequence_number >= sequence_number and operation.allocates_space:
            raise_os_error(errno.ENOSPC, operation.path)

    return inject_fault


def make_copy_on_write_disk_full_hook(sequence_number):
    """Return a hook that raises ENOSPC for every allocation or write from `sequence_number` onward.

    Copy-on-write file systems such as APFS and Btrfs also need free space to overwrite data.
    """

    def inject_fault(operation):
        needs_space = operation.allocates_space or operation.kind == "write"
        if operation.sequence_number >= sequence_number and needs_space:
            raise_os_error(errno.ENOSPC, operation.path)

    return inject_fault


def make_transient_error_hook(sequence_number):
    """Return a hook that raises EIO for operation `sequence_number` only."""

    def inject_fault(operation):
        if operation.sequence_number == sequence_number:
            raise_os_error(errno.EIO, operation.path)

    return inject_fault


def make_one_shot_hook(predicate, action):
    """Return a hook that calls `action` before the first operation that satisfies `predicate`.

    `action` takes no arguments and simulates another process.
    """
    pending_actions = [action]
    return lambda operation: pending_actions and predicate(operation) and pending_actions.pop()()


def simulate_restart(client):
    """Discard the in-memory state of `client`'s server, so that it reloads from disk."""
    client.context.services.clear()


def iterate_fault_points(client, tool_name, arguments, **options):
    """Yield (operation, expected_files) for each disk operation of `tool_name` with `arguments`.

    `expected_files` is `client.read_files()` after a call without faults. The data and state
    directories are restored before each yield. `options` are passed to `intercept_disk`.
    """
    directories_by_snapshot = {
        client.path.with_name("data snapshot"): client.path,
        client.path.with_name("state snapshot"): client.context.settings.state_directory,
    }
    for snapshot, directory in directories_by_snapshot.items():
        shutil.copytree(directory, snapshot)

    def restore_snapshots():
        for snapshot, directory in directories_by_snapshot.items():
            shutil.rmtree(directory)
            shutil.copytree(snapshot, directory)
        simulate_restart(client)

    restore_snapshots()
    with intercept_disk(client, **options) as operations:
        client.call(tool_name, **arguments)
    assert operations
    expected_files = client.read_files()
    for operation in operations:
        restore_snapshots()
        yield operation, expected_files
