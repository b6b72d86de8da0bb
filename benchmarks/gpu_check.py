"""Does byolkit work on this GPU, and how fast? It downloads nothing, and writes one report.

    make gpu-check

Models of full size with random weights go through every script: in each precision, with a kill
and a resume, beside the CPU, and beside their peers. Without a GPU the same runs at toy size.
"""

import contextlib
import importlib
import importlib.util
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from byolkit.core.options import option, parse_options
from byolkit.core.runs.hardware import describe_environment

ROOT = Path(__file__).resolve().parents[1]
os.environ.update(HF_HUB_OFFLINE="1", TF_CPP_MIN_LOG_LEVEL="3", KERAS_BACKEND="tensorflow")
sys.path += [str(ROOT / "tests"), str(ROOT / "benchmarks/speed")]
from support import images, labelled, models, retrieval, scripts  # noqa: E402

_TOLERANCES = {"no": 0.01, "bf16": 0.1, "fp16": 0.1}  # of the first loss, beside the CPU's
_ROBERTA = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
_ROBERTA |= {"intermediate_size": 3072, "vocab_size": 50265}
_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12}
_MINILM |= {"intermediate_size": 1536, "vocab_size": 30522}

_HAS_TENSORFLOW = importlib.util.find_spec("tensorflow") is not None  # it is an extra

Job = tuple[Path, dict[str, Any]]
Check = Literal["text", "image", "coil", "tf", "serving", "text_speed", "coil_speed", "tf_speed"]
Precision = Literal["no", "bf16", "fp16"]
_CONTESTS = {
    "text_speed": "text_contests.sentences",
    "coil_speed": "coil_contests.training",
    "tf_speed": "tf_contests.training",
}


@dataclass(frozen=True)
class Options:
    """The check."""

    report: Path = option(Path("gpu-check.md"), "The file to write.")
    checks: tuple[Check, ...] = option(get_args(Check), "serving needs text, image and coil.")
    precisions: tuple[Precision, ...] = option(get_args(Precision), "serving needs no (fp32).")


def started(work: Callable[[], Any]) -> Any:
    """A fork, so this process must never touch the GPU. Its output is in `output.txt`."""

    def logged() -> None:
        with open("output.txt", "w", buffering=1) as output:
            for stream in (1, 2):
                os.dup2(output.fileno(), stream)
            sys.stdout = sys.stderr = output
            sys.exit(work())

    process = multiprocessing.get_context("fork").Process(target=logged)
    process.start()
    return process


def finish(process: Any) -> None:
    process.join()
    if process.exitcode:
        raise RuntimeError(f"status {process.exitcode}:\n{Path('output.txt').read_text()[-1500:]}")


def launch(script: Path, *words: str, precision: str | None = "no", **options: Any) -> Any:
    """A `precision` of None is fp32 on the CPU."""
    env = {"ACCELERATE_MIXED_PRECISION": precision or "no"}
    return started(partial(scripts.run_here, script, *words, env=env, cpu=not precision, **options))


def make_models_and_data(is_full: bool) -> None:
    import torch
    from transformers import AutoModelForMaskedLM

    for kind, size in {"roberta": _ROBERTA, "bert": _MINILM}.items():
        config = models.tiny_config(kind, dropout=0.0)
        config.update(
            size | {"initializer_range": 0.02, "max_position_embeddings": 514} if is_full else {}
        )
        torch.manual_seed(0)
        AutoModelForMaskedLM.from_config(config).save_pretrained(kind)
        models.tiny_tokenizer().save_pretrained(kind)
    texts = models.sentences(3300 if is_full else 900, 0, 5, 45 if is_full else 9)
    rows = list(zip(texts, texts[1:], texts[2:], strict=False))[:800]
    files = {
        "sentences/wiki.txt": texts,
        "formats/msmarco-triples.tsv": [
            "\t".join([a[:20], f"{a} {b}", f"{b} {c}"]) for a, b, c in rows
        ],
        "mrpc/train.tsv": [
            "text\ttext_pair\tlabel",
            *(f"{a}\t{b}\t{len(c) % 2}" for a, b, c in rows),
        ],
    }
    for name, lines in files.items():
        Path(name).parent.mkdir()
        Path(name).write_text("\n".join(lines))
    images.save_shapes("pictures", 200 if is_full else 18)
    retrieval.save_beir("beir", 400, 300)
    labelled.save_labelled(".")


def training_jobs(is_full: bool) -> dict[str, Job]:
    jobs = scripts.toy_jobs("bert", "sentences/wiki.txt", "pictures", "beir", ".")
    larger: dict[str, dict[str, Any]] = {
        "text": {"learning_rate": 1e-5},
        "image": {
            "arch": "resnet50",
            "image_size": 224,
            "head_hidden_size": 4096,
            "projection_size": 256,
        },
        "coil": {"token_dim": 32, "cls_dim": 768, "learning_rate": 1e-5},
        "tf": {"learning_rate": 1e-5},
    }
    # Left open, BYOL's weight would follow the run's length, and the CPU takes only one step.
    jobs["text"][1].update(model_name_or_path="roberta", max_train_samples=96, byol_weight=1)
    for name, (_, options) in jobs.items():
        options |= {"max_eval_samples": 8, "eval_steps": 1000, "save_total_limit": 1}
        options |= {"max_steps": 6, "save_steps": 2}
        if is_full:  # fp16 may skip 16 steps while it finds its loss scale
            options |= larger[name] | {"per_device_train_batch_size": 16, "num_threads": None}
            options |= {"max_steps": 40, "save_steps": 20}
    return jobs


def check_training(
    name: str, job: Job, precisions: Sequence[str], has_gpu: bool
) -> Iterator[list[str]]:
    script, options = job
    finish(
        launch(script, precision=None, **options | {"output_dir": f"{name}-cpu", "max_steps": 1})
    )
    expected = scripts.logged(f"{name}-cpu", "loss")[1]
    for precision in precisions:
        folder = Path(f"{name}-{precision}")
        start = partial(launch, script, precision=precision, **options | {"output_dir": folder})
        process = start()
        while process.is_alive() and not any(folder.glob("checkpoint-*")):
            time.sleep(0.002)
        if not process.is_alive():
            finish(process)
        process.kill()
        process.join()
        finish(start())
        was_resumed = "resuming from" in Path("output.txt").read_text()
        loss, about = (
            scripts.logged(folder, "loss").get(1),
            json.loads((folder / "environment.json").read_text()),
        )
        faults = ["it did not resume"] * (not was_resumed)
        faults += ["it ran on the CPU"] * (has_gpu and " CPU" in about["devices"])
        faults += ["its loss is not the CPU's"] * (
            loss is not None and abs(loss / expected - 1) > _TOLERANCES[precision]
        )
        seconds = statistics.median(scripts.logged(folder, "step_seconds").values())
        first = "skipped" if loss is None else f"{loss:.4g}"
        yield [
            f"{name}, {about['precision'][:4]}",
            f"FAILED: {', '.join(faults)}" if faults else "passed",
            f"first loss {first} (CPU {expected:.4g}), {scripts.results(folder)['skipped_steps']} "
            f"skipped, {1000 * seconds:.0f} ms a step, {about['devices']}",
        ]
        shutil.rmtree(next(folder.glob("checkpoint-*")))


def check_serving(precisions: Sequence[str]) -> Iterator[list[str]]:
    for model, source in {"text-no": "texts.csv", "image-no": "pictures/ring"}.items():
        for precision in (None, "no"):
            files = {"model": model, "input": source, "output": f"{precision}.npy"}
            finish(launch(scripts.EMBED, precision=precision, **files))
        on_cpu, here = np.load("None.npy"), np.load("no.npy")
        error = abs(here - on_cpu).max() / abs(on_cpu).max()
        yield [
            f"embed.py, {model[:-3]}",
            "passed" if error < 0.01 else "FAILED",
            f"{error:.1g} off the CPU",
        ]
    files = {"labels_file": "texts.csv", "input": "texts.csv", "output": "labels.csv"}
    finish(launch(scripts.SCRIPTS / "classify.py", model="text-no", **files))
    finish(launch(scripts.SCRIPTS / "export.py", model="bert", output_dir="onnx"))
    for precision in precisions:
        index = {"index_dir": f"index-{precision}", "precision": precision}
        finish(
            launch(
                scripts.SEARCH, "index", model="coil-no", corpus_file="beir/corpus.jsonl", **index
            )
        )
        finish(launch(scripts.SEARCH, "search", query="w1 w2", **index))
    yield ["classify.py, export.py, search_coil.py", "passed", ""]


def check_speed(contest: str, has_gpu: bool) -> Iterator[list[str]]:
    def measure() -> None:
        # A fork is quicker, but cannot use a GPU that its parent has looked at.
        os.environ["BYOLKIT_START_METHOD"] = "spawn" if has_gpu else "fork"
        (module, name), turns = contest.split("."), 3 if has_gpu else 1
        folders = {"text_model": os.path.abspath("roberta"), "small_model": os.path.abspath("bert")}
        settings = importlib.import_module("report").Settings(Path.cwd(), turns=turns, **folders)
        rows = list(getattr(importlib.import_module(module), name)(settings))
        Path("rows.json").write_text(json.dumps(rows))

    finish(started(measure))
    for work, beside, result, spread, *_ in json.loads(Path("rows.json").read_text()):
        yield [work, "measured", f"{result} beside {beside} {spread}".strip()]


def main(options: Options) -> int:
    began, report = time.monotonic(), options.report.resolve()
    probe = "import torch; print(torch.cuda.is_available() and torch.cuda.get_device_name())"
    gpu = subprocess.run(
        [sys.executable, "-c", probe], capture_output=True, text=True
    ).stdout.strip()
    has_gpu, rows, faults = gpu not in ("False", ""), [], []
    jobs, precisions = training_jobs(has_gpu), options.precisions
    checks = {name: check_training(name, job, precisions, has_gpu) for name, job in jobs.items()}
    checks["serving"] = check_serving(precisions)
    checks |= {name: check_speed(contest, has_gpu) for name, contest in _CONTESTS.items()}
    checks = {name: check for name, check in checks.items() if name in options.checks}
    modules = [
        "byolkit.jobs.text.scoring",
        "byolkit.jobs.image.features",
        "byolkit.jobs.coil.base_model",
    ]
    if checks.keys() & {"tf", "tf_speed"}:
        if _HAS_TENSORFLOW:
            modules.append("byolkit.jobs.tf.launching")
        else:
            checks = {name: check for name, check in checks.items() if not name.startswith("tf")}
            rows.append(["tf", "skipped", "TensorFlow is not installed"])
    for module in modules:  # once, for all forks
        importlib.import_module(module)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["XDG_CACHE_HOME"] = scratch
        finish(started(partial(make_models_and_data, has_gpu)))
        for name, check in checks.items():
            try:
                for row in check:
                    rows.append(row)
                    print(*row, sep="  ", flush=True)
            except Exception:  # the report is most wanted when something fails
                rows.append([name, "FAILED", "see below"])
                faults.append(f"{name}: {traceback.format_exc(limit=0)}")
    about = describe_environment(Path(__file__), {"gpu": gpu if has_gpu else "none, so toy size"})
    about["minutes"] = round((time.monotonic() - began) / 60, 1)
    table = [f"{name:<40}{outcome:<10} {details}" for name, outcome, details in rows]
    parts = [json.dumps(about, indent=2), "\n".join(table), *faults]
    report.write_text(
        "# byolkit's GPU check\n" + "".join(f"\n```\n{part}\n```\n" for part in parts)
    )
    print(*faults, f"The report is in {report}", sep="\n")
    return any("FAILED" in outcome for _, outcome, _ in rows)


if __name__ == "__main__":
    sys.exit(main(parse_options(Options, description=__doc__)))
