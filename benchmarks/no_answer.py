"""Where "no answer" begins: the best hit's score for questions that an index can and cannot answer.

    python benchmarks/no_answer.py --squad_file DATA/squad/xquad.en.json

Every other article's paragraphs are indexed. The other articles' questions have no answer there.
"""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from byolkit.core.console import format_table, say
from byolkit.core.options import option, parse_options
from byolkit.retrieval import Index


@dataclass(frozen=True)
class Options:
    """The data."""

    squad_file: Path = option(..., "Articles, paragraphs and questions in SQuAD's layout.")
    model: str | None = option(None, "The encoder. Default: that of an index.")
    floors: tuple[float, ...] = option(
        (0.4, 0.5, 0.6, 0.7, 0.8), "The values of --min_score to try."
    )


def main(options: Options) -> None:
    articles = json.loads(options.squad_file.read_bytes())["data"]
    inside = [paragraph for article in articles[0::2] for paragraph in article["paragraphs"]]
    outside = [paragraph for article in articles[1::2] for paragraph in article["paragraphs"]]
    with tempfile.TemporaryDirectory() as scratch:
        texts = {str(number): paragraph["context"] for number, paragraph in enumerate(inside)}
        index = Index.build(scratch, texts, model=options.model)
        kept = []
        for paragraphs in (inside, outside):
            questions = [qa["question"] for paragraph in paragraphs for qa in paragraph["qas"]]
            best = np.array([hits[0].score for hits in index.search_many(questions, 1)])
            kept.append([f"{len(best):,}", *(f"{(best >= f).mean():.0%}" for f in options.floors)])
    head = ["with a hit at --min_score", "questions", *map(str, options.floors)]
    say(format_table([head, ["answerable", *kept[0]], ["on other topics", *kept[1]]]))


if __name__ == "__main__":
    main(parse_options(Options, description=__doc__))
