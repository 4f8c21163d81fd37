"""Manages the output directory of `pluton curate`, and preserves earlier results."""

import filecmp
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pluton.core.checksums import MANIFEST, write_checksums
from pluton.core.console import log_info
from pluton.core.directories import lock_output_directory, make_archive_path
from pluton.core.files import PARTIAL_SUFFIX, atomic_directory
from pluton.curation.audit_log import REVIEW_DIRECTORY_NAME
from pluton.curation.pipeline import CURATION_REPORT_FILE
from pluton.data.io.discovery import AUDIT_FILE, CURATION_SUMMARY_FILE, KEPT_DIRECTORY_NAME
from pluton.judge.cache import CACHE_FILE

# The summary marks complete results, so it is moved in last and moved out first.
_RESULT_NAMES = (
    KEPT_DIRECTORY_NAME,
    REVIEW_DIRECTORY_NAME,
    CURATION_REPORT_FILE,
    AUDIT_FILE,
    MANIFEST,
    CURATION_SUMMARY_FILE,
)
_STAGING_NAME = ".new"


@contextmanager
def open_curation_output(path: Path) -> Iterator[Path]:
    """Yields an empty staging directory, whose contents are moved into `path` on success."""
    marker_names = (_STAGING_NAME, _STAGING_NAME + PARTIAL_SUFFIX, CACHE_FILE)

    def is_curation_output(names: set[str]) -> bool:
        return {AUDIT_FILE, KEPT_DIRECTORY_NAME} <= names or bool(names & set(marker_names))

    with lock_output_directory(path, "a curation's", is_curation_output):
        for leftover in (
            _STAGING_NAME,
            _STAGING_NAME + PARTIAL_SUFFIX,
        ):  # releases up to 0.5.0 left the second
            shutil.rmtree(path / leftover, ignore_errors=True)
        with atomic_directory(path / _STAGING_NAME) as staging_directory:
            yield staging_directory
            write_checksums(staging_directory, f"{KEPT_DIRECTORY_NAME}/*")
        if _has_same_results(path, path / _STAGING_NAME):
            (path / _STAGING_NAME / MANIFEST).replace(path / MANIFEST)
            shutil.rmtree(path / _STAGING_NAME)
            return
        if previous_names := [name for name in reversed(_RESULT_NAMES) if (path / name).exists()]:
            archive_directory = make_archive_path(path, "results")
            archive_directory.mkdir()
            for name in previous_names:
                (path / name).rename(archive_directory / name)
            log_info(f"The earlier results differ, and are now in {archive_directory}.")
        for name in _RESULT_NAMES:
            if (path / _STAGING_NAME / name).exists():
                (path / _STAGING_NAME / name).rename(path / name)
        (path / _STAGING_NAME).rmdir()


def _has_same_results(first: Path, second: Path) -> bool:
    def list_result_files(directory: Path) -> set[Path]:
        paths = [
            p for name in _RESULT_NAMES for p in (directory / name, *(directory / name).glob("*"))
        ]
        return {p.relative_to(directory) for p in paths if p.is_file() and p.name != MANIFEST}

    names = list_result_files(first)
    return names == list_result_files(second) and all(
        filecmp.cmp(first / name, second / name, shallow=False) for name in sorted(names)
    )
