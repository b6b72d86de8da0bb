"""Whether a model can read one text. It takes token ids alone, so an ONNX graph can tell too."""

import unicodedata
from collections import Counter

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

_UNKNOWN_VOTE = -4  # an unknown token hides a word, which has about four letters
# A vocabulary knows a script, even as single characters, if it has this many tokens in it...
_TOKENS_OF_A_KNOWN_SCRIPT = 1000
_FRACTION_OF_A_KNOWN_SCRIPT = 0.05  # ...or this fraction of all its tokens


def token_votes(tokenizer: Tokenizer) -> NDArray[np.int8]:
    """For each token id, how much text it stands for: positive if read, and negative if lost.

    A text is unreadable if its tokens' votes have a negative sum, as emoji or Thai have for an
    English model. Lost are unknown tokens, loose bytes, and the letters of a script that the
    vocabulary can only spell out. Numbers, punctuation and special tokens do not vote.
    """
    pieces = token_texts(tokenizer)
    spelled_out = _spelled_out_scripts(pieces)
    votes = np.array([_vote(piece, spelled_out) for piece in pieces]).clip(-100, 100)
    unknown = unknown_token_id(tokenizer)
    if unknown is not None:
        votes[unknown] = _UNKNOWN_VOTE
    return votes.astype(np.int8)


def token_texts(tokenizer: Tokenizer) -> list[str]:
    """The text of each token id. A special token has none."""
    last_id = max(tokenizer.get_vocab().values())
    single_tokens = [[token_id] for token_id in range(last_id + 1)]
    return tokenizer.decode_batch(single_tokens, skip_special_tokens=True)


def unknown_token_id(tokenizer: Tokenizer) -> int | None:
    """A Unigram model does not show its unknown token, which has the usual name."""
    return tokenizer.token_to_id(getattr(tokenizer.model, "unk_token", None) or "<unk>")


def _vote(piece: str, spelled_out: set[str]) -> int:
    if "\N{REPLACEMENT CHARACTER}" in piece:  # some of the bytes of a character
        return -1
    if not any(map(str.isalpha, piece)):
        return sum(unicodedata.category(character) == "So" for character in piece)  # emoji
    length = sum(map(str.isalnum, piece))
    return -length if _script(piece) in spelled_out else length


def _spelled_out_scripts(pieces: list[str]) -> set[str]:
    """The scripts of which the vocabulary holds little more than an alphabet."""
    tokens = Counter[str]()
    single_letters = Counter[str]()
    for piece in pieces:
        script = _script(piece)
        tokens[script] += 1
        if script != "LATIN" and sum(map(str.isalpha, piece)) == 1:
            single_letters[script] += 1
    enough = min(_TOKENS_OF_A_KNOWN_SCRIPT, _FRACTION_OF_A_KNOWN_SCRIPT * len(pieces))
    return {
        script
        for script, count in single_letters.items()
        if count > tokens[script] / 2 and tokens[script] < enough
    }


def _script(piece: str) -> str:
    """That of its first letter, such as THAI. Without a letter it counts as LATIN."""
    first_letter = "a" if piece.isascii() else next(filter(str.isalpha, piece), "a")
    return unicodedata.name(first_letter, "UNNAMED").split()[0]
