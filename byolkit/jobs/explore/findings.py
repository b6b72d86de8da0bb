"""What explore.py found, as three tables and a page that works offline."""

import base64
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from byolkit.core.atomic import write_whole
from byolkit.core.console import say
from byolkit.embedding.embedders import Embedder, ImageEmbedder
from byolkit.embedding.sheets import unedited, write_sheet
from byolkit.neighbors.search import Floats, Rows, sample
from byolkit.readers.inputs import Input

_BYTES_OF_ROWS = 8_000_000  # in the page, which so stays small enough to mail


class Findings(NamedTuple):
    """A row is a place in `items`. Groups count from 0, the largest first."""

    items: list[Input]
    groups: Rows
    places: Floats
    firsts: Rows  # the first of each row's copies
    members: list[Rows]  # of each group, the most typical first
    names: list[str]
    are_new: list[bool] | None
    outliers: Rows
    sheet: dict[int, str]  # the rows to label, and their purposes


def write_findings(folder: Path, found: Findings, inputs: Sequence[Input], model: Embedder) -> None:
    """`inputs` has the unusable rows too, which keep their places in rows.csv."""
    items, sizes, cells = found.items, np.bincount(found.groups), {}
    for row, (item, first) in enumerate(zip(items, found.firsts, strict=True)):
        place = (f"{value:.3f}" for value in found.places[row].tolist())
        cells[id(item)] = [found.groups[row] + 1, *place, items[first].id if first != row else ""]
    rows = ([item.id, *cells.get(id(item), [""] * 4), item.content] for item in inputs)
    groups = [
        [n + 1, sizes[n], found.names[n], " | ".join(items[row].content[:200] for row in own[:3])]
        + ([str(found.are_new[n]).lower()] if found.are_new else [])
        for n, own in enumerate(found.members)
    ]
    sheet = [[items[row].id, items[row].content, "", why] for row, why in found.sheet.items()]
    with unedited(folder, "rows.csv") as path:
        write_sheet(path, ["id", "group", "x", "y", "duplicate_of", model.column], rows)
    with unedited(folder, "groups.csv") as path:
        write_sheet(path, ["group", "size", "name", "examples", "new"][: len(groups[0])], groups)
    with unedited(folder, "to_label.csv") as path:
        # Without the mark, Excel would garble the texts, and they would come back so.
        encoding = "utf-8" if str(sheet).isascii() else "utf-8-sig"
        write_sheet(path, ["id", model.column, "label", "purpose"], sheet, encoding)
    say(f"Fill in the labels of the {len(sheet):,} rows in {path}")
    with unedited(folder, "report.html") as path:
        write_whole(path, _page(found, model))
    say(f"The report is in {path}")


def _page(found: Findings, model: Embedder) -> str:
    counts = np.bincount(found.firsts)
    repeated = np.argsort(-counts, kind="stable")[: min(50, (counts > 1).sum())]
    copies = [np.flatnonzero(found.firsts == first)[:5].tolist() for first in repeated]
    members = [own[:12].tolist() for own in found.members]
    # What the lists name comes first; then, for the map, any other rows while there is room.
    wanted = [*found.sheet, *found.outliers, *(row for own in members + copies for row in own)]
    wanted += np.random.default_rng(0).permutation(sample(len(found.items), 30_000)).tolist()
    rows, room = {}, _BYTES_OF_ROWS
    for row in dict.fromkeys(map(int, wanted)):
        item, place = found.items[row], [round(value, 3) for value in found.places[row].tolist()]
        shown = [*place, int(found.groups[row]), (item.id or "")[-120:], _shown(item, model)]
        if (room := room - len(json.dumps(shown))) < 0:
            break
        rows[row] = shown
    data: dict[str, Any] = {"rows": rows, "pictures": model.column == "path", "members": members}
    data |= {"sizes": np.bincount(found.groups).tolist(), "names": found.names}
    data |= {"areNew": found.are_new, "outliers": found.outliers.tolist(), "copies": copies}
    data |= {"repeats": counts[repeated].tolist(), "copyCount": int((counts - 1).clip(0).sum())}
    data |= {"sheet": [int(row) for row in found.sheet]}
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    return template.replace("FINDINGS", json.dumps(data).replace("<", r"\u003c"))


def _shown(item: Input, model: Embedder) -> str:
    """The opening of a text, or an image's thumbnail."""
    if not isinstance(model, ImageEmbedder):
        return item.content[:300] + "…" * (len(item.content) > 300)
    picture, file = model.small(item.content), io.BytesIO()
    picture.thumbnail((96, 96))
    picture.save(file, "JPEG", quality=70, comment=b"")
    return base64.b64encode(file.getvalue()).decode()
