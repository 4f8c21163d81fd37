"""XXH3 checksums of stored files, and the `.checksums` manifest of a directory. A stored format."""

import errno
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash
from filelock import FileLock

from pluton.core.console import log_info
from pluton.core.files import (
    STAGING_GLOB,
    atomic_directory,
    atomic_write,
    memoize_by_stat,
    remove_directory,
)

# Not `*.json`: those files are part of a model's revision.
MANIFEST = ".checksums"

_CHUNK_BYTES = 2**26  # one thread's task; part of the stored format
_READ_BYTES = 2**18  # fits the L2 cache
_MAX_THREADS = 8


class Checksum(NamedTuple):
    size: int
    header: str  # covers the header of a safetensors file, and no bytes of any other file
    body: str


class Manifest(msgspec.Struct):
    files: dict[str, Checksum]  # by relative path
    templates: dict[str, str] = {}  # original text, which distinguishes truncation from an edit


def _hash_range(path: Path, start: int, stop: int) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while block := file.read(min(_READ_BYTES, stop - start)):
            hasher.update(block)
            start += len(block)
    return hasher.hexdigest()


def compute_checksum(path: Path) -> Checksum:
    size, header_size = path.stat().st_size, 0
    if path.suffix == ".safetensors":
        with path.open("rb") as file:
            header_size = min(size, 8 + int.from_bytes(file.read(8), "little"))
    chunks = _map_in_threads(
        lambda start: _hash_range(path, start, start + _CHUNK_BYTES),
        range(header_size, size, _CHUNK_BYTES),
    )
    header = _hash_range(path, 0, header_size) if header_size else ""
    return Checksum(size, header, xxhash.xxh3_128_hexdigest("".join(chunks).encode()))


def get_checksum(path: Path) -> Checksum:
    """Like `compute_checksum`, but a large file is hashed again only if its stat has changed."""
    encoded = memoize_by_stat(
        "xxh3", [path], lambda: msgspec.json.encode(compute_checksum(path)).decode()
    )
    return msgspec.json.decode(encoded, type=Checksum)


def _map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(min(_MAX_THREADS, os.process_cpu_count() or 1)) as pool:
        return list(pool.map(function, items))


def list_files(directory: Path, pattern: str = "*") -> list[Path]:
    paths = sorted(path for path in directory.glob(pattern) if not path.match(STAGING_GLOB))
    return [p for p in paths if p.name != MANIFEST and p.is_file() and not p.is_symlink()]


def compute_checksums(directory: Path, paths: Iterable[Path]) -> dict[str, Checksum]:
    return {path.relative_to(directory).as_posix(): compute_checksum(path) for path in paths}


def write_manifest(path: Path, manifest: Manifest) -> None:
    with atomic_write(path) as file:
        file.write(msgspec.json.encode(manifest, order="sorted"))


def write_checksums(directory: Path, pattern: str = "*") -> None:
    """Writes the manifest of the files in `directory` that match the glob `pattern`."""
    files = compute_checksums(directory, list_files(directory, pattern))
    names = [name for name in files if name.endswith(".jinja")]
    templates = {name: (directory / name).read_bytes().decode() for name in names}
    write_manifest(directory / MANIFEST, Manifest(files, templates))


def read_manifest(path: Path) -> Manifest | None:
    """Returns None if there is none, as in releases up to 0.5.0. Raises ValueError if corrupt."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=Manifest)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError, UnicodeDecodeError:
        raise ValueError(f"{path} is corrupt") from None


def describe_mismatch(path: Path, expected: Checksum, actual: Checksum) -> str:
    if actual.size != expected.size:
        return f"{path} has {actual.size:,} bytes, expected {expected.size:,}"
    return f"{path} does not match its checksum"


def find_mismatch(directory: Path, files: Mapping[str, Checksum]) -> str | None:
    """Describes the first of `files` that is missing or differs from its checksum."""
    for name, expected in files.items():
        path = directory / name
        try:
            if (actual := compute_checksum(path)) != expected:
                return describe_mismatch(path, expected, actual)
        except FileNotFoundError:
            return f"{path} is missing"
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return f"{path} cannot be read ({error.strerror})"
    return None


def ensure_cache_entry(directory: Path, build: Callable[[Path], None]) -> None:
    """Calls `build` to fill an empty directory, unless `directory` matches its manifest.

    The manifest is a sibling, because sandboxes see the contents of some entries.
    """
    manifest_path = directory.with_name(directory.name + MANIFEST)

    def find_corruption() -> str | None:
        try:
            manifest = read_manifest(manifest_path)
        except ValueError as error:
            return str(error)
        return find_mismatch(directory, manifest.files) if manifest else None

    if directory.exists() and not find_corruption():
        return
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_name(f".{directory.name}.lock")):
        if directory.exists():
            if not (corruption := find_corruption()):  # another process has built it
                return
            log_info(f"Rebuilding a corrupt cache entry: {corruption}.")
            remove_directory(directory)
        with atomic_directory(directory) as staging:
            build(staging)
            files = compute_checksums(staging, list_files(staging, "**/*"))
            write_manifest(manifest_path, Manifest(files))
