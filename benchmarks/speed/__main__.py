"""Each script's real step beside its fastest peer, on the same data, model and threads.

    make bench
    python benchmarks/speed --contests text coil_search --turns 3

The contenders take turns, so that a busy machine slows them alike. A GPU is used if there is one.
"""

import os

import coil_contests
import image_contests
import index_contests
import inference_contests
import launch_contests
import text_contests
import tf_contests
from report import HEADER, Settings
from turns import CPU_TIME

from byolkit.core.console import format_table, say
from byolkit.core.errors import UserError, plain_errors
from byolkit.core.options import parse_options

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
    "embedding": inference_contests.short_texts,
    "long_embedding": inference_contests.long_texts,
    "one_message": inference_contests.one_message,
    "photo_embedding": image_contests.photo_embedding,
    "indexing": inference_contests.indexing,
    "frozen_passes": inference_contests.frozen_passes,
    "tf": tf_contests.training,
    "start_up": launch_contests.start_up,
    "small_runs": launch_contests.small_runs,
    "main_job": launch_contests.main_job,
}


def main(settings: Settings) -> None:
    if unknown := set(settings.contests) - set(CONTESTS):
        raise UserError(f"--contests: there is no {min(unknown)}. There are {', '.join(CONTESTS)}.")
    if settings.cpu_time:
        os.environ[CPU_TIME] = "1"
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
