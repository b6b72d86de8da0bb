"""Indexing and search. `Index` loads on first use, so that checking a folder needs no torch."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from byolkit.retrieval.index import Hit, Index

__all__ = ["Hit", "Index"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("byolkit.retrieval.index"), name)
