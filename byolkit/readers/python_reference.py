"""The language reference that ships inside every Python: real text that needs no download."""

import re

from byolkit.core.errors import UserError

DESCRIPTION = "the Python language reference"

_FEWEST_WORDS_OF_A_SENTENCE = 6
_FEWEST_WORDS_OF_A_PARAGRAPH = 8
_LETTERS_OF_PROSE = 0.85  # with spaces, as a fraction of all characters; code has fewer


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
    # Long topics repeat short ones, so the short ones come first and keep their paragraphs.
    for topic, text in sorted(topics.items(), key=lambda item: (len(item[1]), item[0])):
        for block in re.split(r"\n\s*\n", text):
            paragraph = " ".join(block.split())
            if _is_prose(paragraph) and paragraph not in seen:
                seen.add(paragraph)
                paragraphs.setdefault(topic, []).append(paragraph)
    return paragraphs


def sentence_sections() -> dict[str, str]:
    """Each sentence but the shortest, and the topic in which it first stands."""
    sections: dict[str, str] = {}
    for topic, paragraphs in reference_paragraphs().items():
        for paragraph in paragraphs:
            for sentence in split_sentences(paragraph):
                if len(sentence.split()) >= _FEWEST_WORDS_OF_A_SENTENCE:
                    sections.setdefault(sentence, topic)
    return sections


def split_sentences(paragraph: str) -> list[str]:
    return re.split(r"(?<=[a-z)\"]{2}\.) (?=[A-Z])", paragraph)


def _is_prose(paragraph: str) -> bool:
    if len(paragraph.split()) < _FEWEST_WORDS_OF_A_PARAGRAPH:
        return False
    letters = sum(character.isalpha() or character == " " for character in paragraph)
    is_sentence = paragraph[0].isupper() and paragraph[-1] in ".:"
    return is_sentence and letters > _LETTERS_OF_PROSE * len(paragraph)
