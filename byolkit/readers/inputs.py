"""One text or image that is to be embedded or labelled."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from byolkit.core.paths import find_data_files
from byolkit.readers.columns import ID, TEXT
from byolkit.readers.tables import read_rows


class Input(NamedTuple):
    name: str
    content: Any  # None if it is unusable
    fault: str = ""
    id: str | None = None  # if it is not the name
    label: str = ""
    purpose: str = ""  # why explore.py offered it for labelling: "fit" or "check"


def read_texts(
    pattern: str, flag: str, text_column: str | None = None, id_column: str | None = None
) -> Iterator[Input]:
    """An input's id is its table's, or else its row's number."""
    columns = TEXT.named(text_column), ID.named(id_column)
    rows = read_rows(find_data_files(pattern, flag), columns)
    for number, (place, (text, own)) in enumerate(rows, 1):
        yield Input(place, text or None, "blank", str(number if own in (None, "") else own))
