"""Time and peak memory of the readers, evaluators and indexer, at one size and ten times it.

    python benchmarks/scaling.py

Memory is what a forked process allocates beyond its start. Memory-mapped files do not count, as
the system takes their pages back when it needs them.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from byolkit.core.console import format_table
from byolkit.readers.columns import Column
from byolkit.readers.conll import read_conll
from byolkit.readers.json_values import read_json_values
from byolkit.readers.tables import read_rows
from byolkit.readers.trec import read_qrels, read_run

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", TF_CPP_MIN_LOG_LEVEL="3")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import images, models, scripts, workspace

ROWS = 20_000


def write_files(rows: int) -> None:
    texts = models.sentences(rows)
    records = [{"text": text} for text in texts]
    contents = {
        "a.txt": "\n".join(texts),
        "few.txt": "\n".join(texts[: rows // 10]),
        "a.csv": "id,text\n" + "\n".join(f"{n},{text}" for n, text in enumerate(texts)),
        "a.jsonl": "\n".join(map(json.dumps, records)),
        "a.json": json.dumps(records),
        "a.conll": "\n\n".join(text.replace(" ", " O\n") + " O" for text in texts),
        "squad.json": json.dumps(
            {"data": [{"paragraphs": [{"context": t, "qas": []} for t in texts]}]}
        ),
        "labels.csv": "text,label\n"
        + "\n".join(f"{t},{'yes' if len(t) % 2 else 'no'}" for t in texts[: rows // 10]),
        "pairs.csv": "question,answer\n" + "\n".join(f"{t[:20]},{t}" for t in texts[: rows // 20]),
        "qrels.txt": "\n".join(f"{n // 10} 0 {n} 1" for n in range(rows)),
        "run.trec": "\n".join(f"{n // 1000} Q0 {n} 1 0.5 x" for n in range(rows)),
    }
    for name, content in contents.items():
        Path(name).write_text(content)
    pq.write_table(pa.table({"text": texts}), "a.parquet", row_group_size=10_000)
    images.save_shapes("many", rows // 20)


def work() -> dict[str, Callable[[], object]]:
    """What is measured, by name. Each job reads the files of `write_files`."""

    def drain(items: Iterable[object]) -> None:
        deque(items, maxlen=0)

    def table(name: str) -> Callable[[], None]:
        return lambda: drain(read_rows([Path(name)], [Column(("text",))]))

    def script(job: str, **changes: object) -> Callable[[], None]:
        path, options = workspace.jobs_here()[job]
        return lambda: sys.exit(
            scripts.run_here(path, **options | {"max_steps": 1, "output_dir": None} | changes)
        )

    index = {"model": "run/model", "corpus_file": "few.txt", "shard_size": 1000}
    return {
        **{
            f"{suffix} reader": table(f"a.{suffix}")
            for suffix in ("txt", "csv", "jsonl", "json", "parquet")
        },
        "CoNLL reader": lambda: drain(read_conll(Path("a.conll"))),
        "SQuAD reader": lambda: drain(read_json_values(Path("squad.json"))),
        "qrels reader": lambda: read_qrels("qrels.txt", ""),
        "run reader": lambda: read_run("run.trec", ""),
        "tokenizing a corpus": script("text", train_file="a.txt", max_eval_samples=8),
        "decoding images": script(
            "image", train_dir="many", max_probe_samples=8, image_storage="cache"
        ),
        "text evaluator": script("text", eval_file="few.txt"),
        "image evaluator": script("image", eval_dir="many", max_eval_samples=None),
        "COIL evaluator": script(
            "coil", beir_dir=None, train_file="pairs.csv", eval_file="pairs.csv", eval_depth=2
        ),
        "TensorFlow evaluator": script("tf", eval_file="labels.csv"),
        "indexer": lambda: sys.exit(
            scripts.run_here(
                scripts.SEARCH, "index", **index | {"index_dir": f"index-{os.getpid()}"}
            )
        ),
    }


def measure(job: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and peak megabytes."""

    def quietly() -> None:
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            job()

    def allocated(process: psutil.Process) -> int:
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    child = multiprocessing.get_context("fork").Process(target=quietly)
    start = peak = allocated(psutil.Process())
    began = time.perf_counter()
    child.start()
    watched = psutil.Process(child.pid)
    while child.is_alive():
        peak = max(peak, allocated(watched))
        time.sleep(0.002)
    if child.exitcode:
        raise SystemExit(f"a job ended with status {child.exitcode}")
    return time.perf_counter() - began, (peak - start) / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["XDG_CACHE_HOME"] = scratch
        for module in (
            "byolkit.jobs.text.scoring",
            "byolkit.jobs.image.features",
            "byolkit.jobs.coil.base_model",
            "byolkit.jobs.tf.launching",
        ):
            importlib.import_module(module)
        workspace.save_toy_data()
        script, options = workspace.jobs_here()["coil"]
        measure(lambda: scripts.run_here(script, **options))
        columns = []
        for rows in (ROWS, 10 * ROWS):
            measure(partial(write_files, rows))  # in a child, so that it leaves no free memory here
            columns.append({name: measure(job) for name, job in work().items()})
    table = [["", "seconds, 1x", "10x", "MB, 1x", "10x"]]
    for name in columns[0]:
        seconds, megabytes = zip(*(column[name] for column in columns), strict=True)
        table.append([name, *map("{:.1f}".format, seconds), *map("{:.0f}".format, megabytes)])
    print(format_table(table))


if __name__ == "__main__":
    main()
