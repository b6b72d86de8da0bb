"""Each script's real step beside its fastest peer, on the same data, model and threads.

    make bench
    python benchmarks/speed --contests text coil_search --turns 3

The contenders take turns, so that a busy machine slows them alike. A GPU is used if there is one.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import coil_contests
import image_contests
import index_contests
import inference_contests
import text_contests
import tf_contests
from report import HEADER, Settings, met
from turns import ROOT

from byolkit.core.console import format_table, say
from byolkit.core.errors import UserError, plain_errors
from byolkit.core.options import parse_options


def start_up(settings: Settings) -> Iterator[list[str]]:
    def seconds(*command: object) -> float:
        began = time.perf_counter()
        subprocess.run([sys.executable, *map(str, command)], capture_output=True)
        return time.perf_counter() - began

    timings = max(
        (
            [seconds(script, flag) for _ in range(settings.turns)]
            for script in (ROOT / "scripts").glob("*.py")
            for flag in ("--help", "--no_such_flag")
        ),
        key=statistics.median,
    )
    slowest, spread = statistics.median(timings), f"{min(timings):.2f} to {max(timings):.2f}"
    yield [
        "slowest --help or error",
        "",
        f"{slowest:.2f} s",
        spread,
        "1 s",
        met(slowest < 1),
        "",
        "",
    ]


CONTESTS = {
    "text": text_contests.sentences,
    "neighbors": text_contests.default_step,
    "text_blocks": text_contests.full_blocks,
    "masked_lm": text_contests.masked_lm_alone,
    "small_views": image_contests.small_views,
    "large_views": image_contests.large_views,
    "image_training": image_contests.training,
    "coil_scoring": coil_contests.scoring,
    "coil_step": coil_contests.training,
    "coil_search": coil_contests.search,
    "index_size": index_contests.size,
    "large_query": index_contests.large_query,
    "update": index_contests.update,
    "first_answer": index_contests.first_answer,
    "embedding": inference_contests.embedding,
    "indexing": inference_contests.indexing,
    "frozen_passes": inference_contests.frozen_passes,
    "tf": tf_contests.training,
    "start_up": start_up,
}


def main(settings: Settings) -> None:
    if unknown := set(settings.contests) - set(CONTESTS):
        raise UserError(f"--contests: there is no {min(unknown)}. There are {', '.join(CONTESTS)}.")
    rows = []
    for name in settings.contests or CONTESTS:
        for row in CONTESTS[name](settings):
            say(f"{name}: {' | '.join(row)}")
            rows.append(row)
    say(f"\n{format_table([HEADER, *rows])}")


if __name__ == "__main__":
    SETTINGS = parse_options(Settings, description=__doc__)
    with plain_errors():
        main(SETTINGS)
