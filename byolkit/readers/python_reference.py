"""The language reference that ships inside every Python: real text that needs no download."""

import re

from byolkit.core.errors import UserError

DESCRIPTION = "the Python language reference"


def reference_paragraphs() -> dict[str, list[str]]:
    """The paragraphs of prose under each topic, without code, tables, headings and repeats."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise UserError(
            "this Python lacks pydoc_data, the text of the demo. Give your own training data."
        ) from None
    seen = set()
    paragraphs: dict[str, list[str]] = {}
    for topic, text in sorted(topics.items(), key=lambda item: (len(item[1]), item[0])):
        for block in re.split(r"\n\s*\n", text):
            paragraph = " ".join(block.split())
            if _is_prose(paragraph) and paragraph not in seen:
                seen.add(paragraph)
                paragraphs.setdefault(topic, []).append(paragraph)
    return paragraphs


def sentence_sections() -> dict[str, str]:
    """Each sentence of six words or more, and the topic in which it first stands."""
    sections: dict[str, str] = {}
    for topic, paragraphs in reference_paragraphs().items():
        for paragraph in paragraphs:
            for sentence in split_sentences(paragraph):
                if len(sentence.split()) >= 6:
                    sections.setdefault(sentence, topic)
    return sections


def split_sentences(paragraph: str) -> list[str]:
    return re.split(r"(?<=[a-z)\"]{2}\.) (?=[A-Z])", paragraph)


def _is_prose(paragraph: str) -> bool:
    if len(paragraph.split()) < 8 or not paragraph[0].isupper() or paragraph[-1] not in ".:":
        return False
    return sum(c.isalpha() or c == " " for c in paragraph) > 0.85 * len(paragraph)
