"""Vectors that were computed before, found by the hash of their text or image."""

import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from byolkit.core.console import warn

Vector = NDArray[np.float32]
Row = tuple[bytes, ...]

_SECONDS_TO_WAIT = 60  # for another process that is writing


class VectorCache:
    """One SQLite file for one encoder. It only saves time, so a fault in it stops nothing.

    Without a path it holds nothing.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def get(self, keys: Iterable[bytes]) -> dict[bytes, Vector]:
        rows = self._run("SELECT key, vector FROM vectors WHERE key = ?", [(key,) for key in keys])
        return {key: np.frombuffer(vector, "<f4") for key, vector in rows}

    def put(self, vectors: Mapping[bytes, Vector]) -> None:
        if self._path:
            rows = [(key, vector.astype("<f4").tobytes()) for key, vector in vectors.items()]
            self._run("INSERT OR REPLACE INTO vectors VALUES (?, ?)", rows)

    def _run(self, statement: str, parameters: Sequence[Row]) -> list[Row]:
        """Run it once for each row of parameters, all in one transaction."""
        if self._path is None or not parameters:
            return []
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, timeout=_SECONDS_TO_WAIT)) as db, db:
                # Waiting for the disk would take most of the time. A killed process still leaves
                # a sound file, and only a power cut may not.
                db.execute("PRAGMA synchronous = OFF")
                db.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector)")
                return [found for row in parameters for found in db.execute(statement, row)]
        except (OSError, sqlite3.Error) as error:
            warn(f"cannot use {self._path} ({error}). Delete it, or give another --cache_dir.")
            self._path = None
            return []
