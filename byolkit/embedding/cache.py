"""Vectors that were computed before, found by the hash of their text or image."""

import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byolkit.core.console import warn

Vector = NDArray[np.float32]


class VectorCache:
    """One SQLite file for one encoder. It only saves time, so a fault in it stops nothing."""

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def get(self, keys: Iterable[bytes]) -> dict[bytes, Vector]:
        rows = self._run("SELECT key, vector FROM vectors WHERE key = ?", [[key] for key in keys])
        return {key: np.frombuffer(vector, "<f4") for key, vector in rows}

    def put(self, vectors: Mapping[bytes, Vector]) -> None:
        rows = [[key, vector.astype("<f4").tobytes()] for key, vector in vectors.items()]
        self._run("INSERT OR REPLACE INTO vectors VALUES (?, ?)", rows)

    def _run(self, statement: str, rows: Sequence[Sequence[bytes]]) -> list[Any]:
        if self._path is None or not rows:
            return []
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, timeout=60)) as base, base:
                base.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector)")
                return [found for row in rows for found in base.execute(statement, row)]
        except (OSError, sqlite3.Error) as error:
            warn(f"cannot use {self._path} ({error}). Delete it, or give another --cache_dir.")
            self._path = None
            return []
