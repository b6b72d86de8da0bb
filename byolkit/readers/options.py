"""The option that every script which reads texts inherits."""

from dataclasses import dataclass

from byolkit.core.options.fields import adjustable
from byolkit.core.options.groups import OptionGroup


@dataclass(frozen=True)
class TextColumnOptions(OptionGroup):
    """Columns."""

    text_column: tuple[str, ...] = adjustable(
        (),
        "The column that holds the text, by name or number. Several columns are joined, as in "
        "--text_column subject body. Default: the only column that can be the text.",
        verbatim=True,
    )

    @property
    def text_column_key(self) -> str | tuple[str, ...] | None:
        """The value for fingerprints and cache keys, which store a single name as a string."""
        if len(self.text_column) > 1:
            return self.text_column
        return self.text_column[0] if self.text_column else None
