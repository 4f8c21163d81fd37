"""Caches ratings on disk by judge and prompt, so that no sample is judged twice."""

import hashlib
import json
import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Any

from pluton.core.console import log_info
from pluton.core.errors import UserError
from pluton.judge.rubric import JudgePrompt, Ratings

FORMAT_VERSION = 1
CACHE_FILE = "_judge-cache.sqlite"
_APPLICATION_ID = int.from_bytes(b"PLTJ")


def _is_corruption(error: sqlite3.Error) -> bool:
    primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return primary_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _is_rating_cache(path: Path) -> bool:
    """`cache` may name a user's file by mistake, which must not be replaced."""
    with path.open("rb") as file:
        return path.name == CACHE_FILE or int.from_bytes(file.read(72)[68:]) == _APPLICATION_ID


class RatingCache:
    """Stores ratings, not verdicts, so changing weights or thresholds needs no new judge calls."""

    def __init__(self, path: Path | None) -> None:
        """If `path` is None, the cache is in memory."""
        self._path, self._has_warned = path, False
        try:
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._open(path)
            except sqlite3.DatabaseError as error:
                if not (_is_corruption(error) and path and _is_rating_cache(path)):
                    raise
                self._rebuild(path)
        except (sqlite3.Error, OSError) as error:
            raise UserError(f"{path} cannot be the judge's cache: {error}.") from None

    def _rebuild(self, path: Path) -> None:
        self._db.close()
        destination = path.replace(path.with_name(f"{path.name}.corrupt"))
        for suffix in ("-wal", "-shm"):
            path.with_name(path.name + suffix).unlink(missing_ok=True)
        log_info(f"The judge cache {path} is corrupt. Moved it to {destination}; rebuilding it.")
        self._open(path)

    def _execute(self, statement: str, *parameters: Any) -> Any:
        """Returns the first row. A database error, such as a full disk, is a cache miss."""
        try:
            return self._db.execute(statement, parameters).fetchone()
        except sqlite3.DatabaseError as error:
            if self._path and _is_corruption(error):
                self._rebuild(self._path)
                return self._db.execute(statement, parameters).fetchone()
            if not self._has_warned:
                self._has_warned = True
                log_info(f"The judge cache {self._path} is unavailable: {error}.")
            return None

    def _open(self, path: Path | None) -> None:
        db = self._db = sqlite3.connect(
            path or ":memory:", timeout=60, isolation_level=None, check_same_thread=False
        )
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("BEGIN IMMEDIATE")
        if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
            db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            db.execute("CREATE TABLE ratings (key BLOB PRIMARY KEY, ratings TEXT) WITHOUT ROWID")
        db.execute("COMMIT")
        if db.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
            raise UserError(f"{path} is another program's database. Choose another `cache`.")
        if db.execute("PRAGMA user_version").fetchone() != (FORMAT_VERSION,):
            raise UserError(f"{path} was written by a newer Pluton. Upgrade to open it.")
        db.execute("PRAGMA journal_mode = WAL")

    @staticmethod
    def compute_key(judge_identity: str, prompt: JudgePrompt) -> bytes:
        return hashlib.sha256(
            json.dumps([judge_identity, prompt.system, prompt.user]).encode()
        ).digest()

    def get(self, key: bytes) -> Ratings | None:
        row = self._execute("SELECT CAST(ratings AS BLOB) FROM ratings WHERE key = ?", key)
        with suppress(ValueError, TypeError):  # a corrupt value is a cache miss
            return row and json.loads(row[0])
        return None

    def put(self, key: bytes, ratings: Ratings) -> None:
        self._execute("REPLACE INTO ratings VALUES (?, ?)", key, json.dumps(ratings))

    def close(self) -> None:
        self._db.close()
