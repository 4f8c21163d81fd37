"""Reads a run's files with a stat-based cache. Any file may be missing or corrupt."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec


class FileStamp(NamedTuple):
    modified_ns: int
    size: int
    inode: int


def read_file_stamp(path: Path) -> FileStamp | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return FileStamp(stat.st_mtime_ns, stat.st_size, stat.st_ino)


def decode_json_record[T](content: bytes, record_type: type[T]) -> T:
    """Decodes NaN and Infinity, which Python writes but JSON lacks, as None."""
    return msgspec.convert(json.loads(content, parse_constant=lambda _: None), record_type)


class RunFileReader:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.unreadable: dict[str, str] = {}  # file name -> error message
        self._cache: dict[str, tuple[FileStamp, Any, str]] = {}
        self._previous_cache = self._cache

    def begin_render(self) -> None:
        """Starts a render, and evicts the cache entries that the previous render did not use."""
        self._previous_cache, self._cache, self.unreadable = self._cache, {}, {}

    @property
    def last_modified_time(self) -> float:
        """The latest mtime among the files of this render, in seconds since the epoch."""
        return max(file_stamp.modified_ns for file_stamp, _, _ in self._cache.values()) / 1e9

    def read[T](self, name: str, parse: Callable[[Path], T]) -> T | None:
        if not (file_stamp := read_file_stamp(self.directory / name)):
            return None
        entry = self._cache.get(name) or self._previous_cache.get(name)
        if not entry or entry[0] != file_stamp:
            try:
                entry = file_stamp, parse(self.directory / name), ""
            except OSError as error:  # may be transient, so it is not cached
                self.unreadable[name] = error.strerror or str(error)
                return None
            except (ValueError, msgspec.MsgspecError) as error:
                entry = file_stamp, None, str(error)
        _, value, error_message = self._cache[name] = entry
        if error_message:
            self.unreadable[name] = error_message
        return value

    def read_json[T](self, name: str, record_type: type[T]) -> T | None:
        return self.read(name, lambda path: decode_json_record(path.read_bytes(), record_type))
