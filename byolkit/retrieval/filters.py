"""Which passages may be hits: those whose path and metadata fit."""

import fnmatch
import os
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from byolkit.core.console import listing
from byolkit.core.errors import UserError, suggestion
from byolkit.retrieval.contents import Contents
from byolkit.retrieval.passages import Fields, facets
from byolkit.retrieval.top_k import Masks


def allowed_pieces(contents: Contents, paths: Sequence[str] | None, where: Fields) -> Masks:
    """The pieces that pass both filters.

    `paths` are folders or patterns. `where` has for each field a value, or a list of which any
    will do. A filter on something that no passage has is a mistake, and raises UserError.
    """
    if paths is None and not where:
        return contents.live_pieces
    masks = [
        is_live & _passing(shard.table, paths, where)[shard.owners]
        for shard, is_live in zip(contents.shards, contents.live_pieces, strict=True)
    ]
    if len(contents) and not any(mask.any() for mask in masks):
        _check_fields(contents, where)
        if paths and not any(contents.table["path"].unique().to_pylist()):
            raise UserError("--path: no passage of this index has a path. Leave it out.")
    return masks


def _check_fields(contents: Contents, names: Iterable[str]) -> None:
    known = contents.fields()
    for name in names:
        if name.partition("=")[0] not in known:
            hint = " To choose files, use --path." if name == "path" else suggestion(name, known)
            raise UserError(
                f"--where: no passage has a field {name!r}. The index has these fields: "
                f"{listing(sorted(known), 20)}.{hint}"
            )


def _passing(table: pa.Table, patterns: Sequence[str] | None, where: Fields) -> NDArray[np.bool_]:
    passes = np.ones(len(table), bool)
    if patterns is not None:
        matching = _matching_paths(table["path"].unique().to_pylist(), patterns)
        passes &= pc.is_in(table["path"], pa.array(matching, pa.string())).to_numpy()
    for key, values in where.items():
        accepted = pa.array(facets({key: values}), pa.string())
        is_accepted = pc.is_in(pc.list_flatten(table["facets"]), accepted)
        has_value = np.zeros(len(table), bool)
        has_value[pc.list_parent_indices(table["facets"]).filter(is_accepted).to_numpy()] = True
        passes &= has_value
    return passes


def _matching_paths(paths: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Those that match a pattern, or lie below it."""
    matching = []
    for pattern in map(os.path.normpath, patterns):
        matching += [p for p in paths if pattern == "." or f"{p}/".startswith(f"{pattern}/")]
        matching += fnmatch.filter(paths, pattern)
    return matching
