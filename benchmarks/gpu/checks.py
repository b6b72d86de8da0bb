"""What gpu_check.py checks. A check gives the details of its row, or raises CheckFailedError."""

import importlib.util
import json
import shutil
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from gpu.launching import (
    CPU,
    ROOT,
    CheckFailedError,
    Command,
    measure,
    run,
    run_until,
    sharing_the_device,
)

Check = Callable[[], str]

_TEXT = "pretrain_roberta_byol.py"
_IMAGE = "pretrain_image_byol.py"
_LOSS_TOLERANCES = {"no": 0.02, "bf16": 0.1, "fp16": 0.1}  # of the first loss, beside the CPU's
_LOWEST_COSINE = 0.999  # of a vector, with the CPU's
_IN_EVERY_PRECISION = ("sentences", "image-byol", "coil")
_NEVER = 100_000  # steps


def all_checks(has_gpu: bool) -> dict[str, Check]:
    """By name. The speeds come last, since they wait until the others have ended."""
    usual = "bf16" if has_gpu else "no"
    checks: dict[str, Check] = {}
    for name, command in _trainers(has_gpu).items():
        precisions = _LOSS_TOLERANCES if name in _IN_EVERY_PRECISION else [usual]
        checks[f"cpu/{name}"] = partial(_first_step_on_the_cpu, name, command)
        for precision in precisions:
            check = partial(_trains_and_resumes, name, command, precision, has_gpu)
            checks[f"train/{name}/{_named(precision)}"] = check
    checks["use/embed-texts"] = partial(_embeds_as_the_cpu, "minilm", "few.txt")
    checks["use/embed-images"] = partial(_embeds_as_the_cpu, "resnet", "shapes")
    checks["use/explore"] = partial(_explores, usual)
    checks["use/classify-export"] = partial(_classifies_and_exports, usual)
    checks["use/search"] = partial(_indexes_and_searches, usual)
    checks = {name: partial(_beside_others, check) for name, check in checks.items()}
    for name, (command, precision) in _timed_jobs(usual, has_gpu).items():
        checks[f"speed/{name}/{_named(precision)}"] = partial(_speed, command, precision, has_gpu)
    return checks


def _named(precision: str) -> str:
    return "fp32" if precision == "no" else precision


def _beside_others(check: Check) -> str:
    with sharing_the_device():
        return check()


def _default_recipes() -> dict[str, Command]:
    """The documented commands, with models of the same shapes."""
    configs = ROOT / "configs"
    sentences = {"config": configs / "text_adapt.yaml", "model_name_or_path": "minilm"}
    roberta = {"model_name_or_path": "roberta-base", "train_file": "corpus.txt"}
    scratch = {"arch": "resnet50", "image_size": 224}
    distilling = {"config": configs / "image_adapt.yaml", "init_from": "resnet"}
    coil = {"config": configs / "coil_cpu.yaml", "model_name_or_path": "minilm"}
    return {
        "sentences": Command(_TEXT, sentences | {"teacher": "e5", "train_file": "corpus.txt"}),
        "masked-lm": Command(_TEXT, roberta),
        "two-views": Command(_TEXT, roberta | {"num_neighbors": 0}),
        "image-byol": Command(_IMAGE, scratch | {"train_dir": "photos"}),
        "image-teacher": Command(_IMAGE, distilling | {"teacher": "dinov2", "train_dir": "photos"}),
        "coil": Command("train_coil.py", coil | {"beir_dir": "beir"}),
        "static": Command("train_static.py", {"teacher": "minilm", "train_file": "corpus.txt"}),
    }


def _trainers(has_gpu: bool) -> dict[str, Command]:
    """Every training script, in a short run whose checkpoints are small."""
    commands = _default_recipes()
    few = {"train_file": "few.txt"}
    labelled = {"model_name_or_path": "minilm", "labels_file": "labelled.csv"}
    small_roberta = few | {"model_name_or_path": "roberta-small"}
    backbone = "resnet18" if has_gpu else "small_cnn"
    changes: dict[str, Mapping[str, object]] = {
        "sentences": few | {"labels_file": "labelled.csv"},
        "masked-lm": small_roberta,
        "two-views": small_roberta,
        "image-byol": {"train_dir": "shapes", "arch": backbone, "image_size": 32},
        "image-teacher": {"train_dir": "shapes"},
        "coil": {"max_passage_length": 64},
        "static": few | {"num_lone_words": 100},
    }
    commands = {name: command.changed(**changes[name]) for name, command in commands.items()}
    commands["finetune"] = Command("finetune_text.py", labelled | {"unlabelled_file": "few.txt"})
    commands["minimal-text"] = Command("examples/minimal_text.py", small_roberta)
    commands["minimal-signals"] = Command("examples/minimal_signals.py", {})
    if importlib.util.find_spec("tensorflow"):  # it is an extra
        table = {"model_name_or_path": "minilm", "train_file": "labelled.csv"}
        commands["tensorflow"] = Command("train_tf.py", table)
    steps = 40 if has_gpu else 4  # fp16 may skip 16 steps while it finds its loss scale
    short = {
        "max_steps": steps,
        "save_steps": steps // 2,
        "eval_steps": _NEVER,
        "logging_steps": 1,
        "per_device_train_batch_size": 16,
        "max_eval_samples": 8,
        "learning_rate": 1e-5,  # random weights may not bear a recipe's rate
        "report_to": "none",
    }
    return {name: command.changed(**short) for name, command in commands.items()}


def _first_step_on_the_cpu(name: str, command: Command) -> str:
    try:
        run_until("log", command.changed(output_dir=f"{name}-cpu"), CPU)
    finally:
        Path(f"{name}-cpu.done").touch()
    return f"first loss {_first_loss(Path(f'{name}-cpu')):.4g}"


def _trains_and_resumes(name: str, command: Command, precision: str, has_gpu: bool) -> str:
    """It is killed after its first checkpoint, and its first loss must be the CPU's."""
    folder = Path(f"{name}-{precision}")
    command = command.changed(output_dir=folder)
    run_until("save_checkpoint", command, precision)
    if "resuming from" not in run(command, precision):
        raise CheckFailedError("it did not resume")
    devices = json.loads((folder / "environment.json").read_text())["devices"]
    if has_gpu and " CPU" in devices:
        raise CheckFailedError("it ran on the CPU")
    skipped = json.loads((folder / "results.json").read_text())["skipped_steps"]
    loss = _first_loss(folder)
    shutil.rmtree(folder)

    while not Path(f"{name}-cpu.done").exists():
        time.sleep(0.1)
    expected = _first_loss(Path(f"{name}-cpu"))
    details = f"resumed; first loss {loss:.4g} (CPU {expected:.4g}); {skipped} steps skipped"
    is_skipped = precision == "fp16" and np.isnan(loss)
    if not (is_skipped or abs(loss - expected) <= _LOSS_TOLERANCES[precision] * abs(expected)):
        raise CheckFailedError(f"its loss is not the CPU's: {details}")
    return details


def _first_loss(folder: Path) -> float:
    """NaN if the first step was skipped."""
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    loss = next(record for record in records if record["step"] == 1).get("loss")
    return np.nan if loss is None else loss


def _embeds_as_the_cpu(model: str, source: str) -> str:
    vectors = {}
    for precision in (CPU, "no", "bf16"):
        output = f"{model}-{precision}.npy"
        options = {"model": model, "input": source, "output": output, "normalize": True}
        run(Command("embed.py", options), precision)
        vectors[_named(precision)] = np.load(output)
    on_cpu = vectors.pop(CPU)
    cosines = {name: (found * on_cpu).sum(1).min() for name, found in vectors.items()}
    listed = ", ".join(f"{cosine:.5f} in {name}" for name, cosine in cosines.items())
    if not all(cosine >= _LOWEST_COSINE for cosine in cosines.values()):
        raise CheckFailedError(f"its lowest cosine with the CPU's vectors is {listed}")
    return f"lowest cosine with the CPU's vectors: {listed}"


def _explores(precision: str) -> str:
    for model, source in {"minilm": "few.txt", "resnet": "shapes"}.items():
        options = {"model": model, "input": source, "output_dir": f"seen-{model}"}
        run(Command("explore.py", options), precision)
    return "texts and images"


def _classifies_and_exports(precision: str) -> str:
    fitting = {"labels_file": "labelled.csv", "save_classifier": "classifier.safetensors"}
    labelling = {"model": "minilm", "input": "few.txt", "output": "labels.csv"}
    run(Command("classify.py", fitting | labelling), precision)
    if not importlib.util.find_spec("onnxscript"):
        return "classify.py alone, since the onnx extra is not installed"
    options = {"model": "minilm", "classifier": "classifier.safetensors", "output_dir": "onnx"}
    output = run(Command("export.py", options), "no")
    return next(line for line in output.splitlines() if line.startswith("In onnxruntime"))


def _indexes_and_searches(precision: str) -> str:
    """A passage, as a query, must find itself."""
    passage = json.loads(Path("beir/queries.jsonl").read_text().splitlines()[3])
    corpus = {"model": "minilm", "corpus_file": "beir/queries.jsonl", "index_dir": "index"}
    run(Command("search_coil.py index", corpus), precision)
    query = {"index_dir": "index", "query": passage["text"], "top_k": 1}
    output = run(Command("search_coil.py search", query), precision)
    if passage["_id"] not in output:
        raise CheckFailedError(f"a passage did not find itself:\n{output}")
    return "a passage finds itself"


def _timed_jobs(precision: str, has_gpu: bool) -> dict[str, tuple[Command, str]]:
    """The default recipes, with their own batch sizes, and embed.py."""
    endless = {"max_steps": 100, "eval_steps": _NEVER, "save_steps": _NEVER, "report_to": "none"}
    if not has_gpu:
        endless["per_device_train_batch_size"] = 4
    jobs = {}
    for name, command in _default_recipes().items():
        if name == "image-byol" and not has_gpu:
            command = command.changed(arch="small_cnn", image_size=32)
        options = endless | {"output_dir": f"timed-{name}", "max_eval_samples": 8}
        jobs[name] = command.changed(**options), precision
    texts = {"model": "minilm", "input": "many.txt", "output": "texts.npy"}
    images = {"model": "resnet", "input": "photos", "output": "images.npy"}
    jobs["embed-texts"] = Command("embed.py", texts), precision
    jobs["embed-texts-exact"] = Command("embed.py", texts | {"output": "exact.npy"}), "no"
    jobs["embed-images"] = Command("embed.py", images | {"batch_size": 64 if has_gpu else 8}), "no"
    return jobs


def _speed(command: Command, precision: str, has_gpu: bool) -> str:
    is_embedding = command.script == "embed.py"
    if is_embedding or not has_gpu:
        speed = measure(command, precision, warm_up=1, timed=3)
    else:
        speed = measure(command, precision, warm_up=10, timed=20)
    figures = [f"{speed.examples_per_second:,.0f} examples a second"]
    if not is_embedding:  # there, reading and computing are one call
        figures.append(f"{speed.wait_for_data:.0%} waiting for data")
    fraction = speed.flops_per_second / speed.matmul_rate
    figures.append(f"{fraction:.1%} of the matmul rate ({speed.matmul_rate / 1e12:.3g} TFLOP/s)")
    return "; ".join(figures)
