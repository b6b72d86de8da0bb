"""Export an encoder for deployment, or upload it to the Hugging Face Hub.

    python scripts/export.py --model runs/a --output_dir onnx [--classifier router.safetensors]
    python scripts/export.py --model runs/a/best --push_to_hub my-name/my-encoder

model.onnx holds the pooling, the normalisation and any classifier, and takes any batch size and
length. It is checked in onnxruntime before it counts, on --input if you give one. A model of
train_tf.py becomes a SavedModel. An earlier export in --output_dir is replaced; your files stay.
"""

import importlib.util
import itertools
import os
import random
from dataclasses import dataclass, replace
from pathlib import Path

from byolkit.core.console import say
from byolkit.core.manifests import read_manifest
from byolkit.core.options import UserError, check_files, option, parse_options
from byolkit.embedding.options import EmbeddingOptions
from byolkit.formats.models import TASKS, model_folder


@dataclass(frozen=True)
class Options(EmbeddingOptions):
    """Exporting."""

    output_dir: str | None = option(None, "The folder to write.")
    classifier: str | None = option(None, "One of classify.py's, to put inside.")
    normalize: bool = option(False, "Scale each vector to length 1, if the model does not.")
    input: str | None = option(None, "Texts or images of yours to check on. None is exported.")
    text_column: str | None = option(None, "In --input. Default: the one that can be it.")
    push_to_hub: str | None = option(None, "Upload the model, and any export, under this name.")
    public: bool = option(False, "Let everyone see it there.")

    def check(self) -> None:
        super().check()
        check_files(self, "classifier", "input")
        if not (self.output_dir or self.push_to_hub):
            raise UserError("give --output_dir, --push_to_hub, or both.")
        if not self.output_dir:
            changes = self.int8, self.normalize, self.image_size, self.image_fit, self.pixel_range
            if self.classifier or self.input or self.prompt is not None or any(changes):
                raise UserError("without --output_dir, the model is uploaded as it is. Add it.")
            return
        folder = Path(self.output_dir)
        is_ours = read_manifest(folder).get("kind") in ("onnx", "saved-model")
        if folder.is_file() or (any(folder.glob("*")) and not is_ours):
            raise UserError(f"--output_dir: {folder} holds other files. Choose a new folder.")


if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(Options, description=__doc__)

import torch

from byolkit.core import pt
from byolkit.embedding.embedders import load_models
from byolkit.jobs.export.onnx_export import export_onnx
from byolkit.jobs.export.uploading import push_to_hub, replacing_export

CHECKED = 200  # inputs, drawn from the first 20,000


def write_onnx(folder: Path, options: Options) -> Path:
    """Returns the folder of the model that it took."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError("ONNX is not installed. Run: pip install onnx onnxruntime onnxscript")
    cpu = torch.device("cpu")
    embedder, classifier = load_models(options, cpu, "export", options.classifier)
    rows = embedder.inputs(options.input, "--input", options.text_column) if options.input else []
    first = list(itertools.islice(rows, 100 * CHECKED))
    sample = random.Random(0).sample(first, min(len(first), CHECKED))
    export_onnx(
        folder, embedder, classifier, sample, normalized=options.normalize, int8=options.int8
    )
    return Path(embedder.name)


def write_saved_model(folder: Path, model: Path, options: Options) -> None:
    if options.int8 or options.classifier:
        raise UserError(f"{model} becomes a SavedModel. Leave --int8 and --classifier out.")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    from byolkit.jobs.tf.export import saved_model_of

    saved_model_of(model, folder)


def export(options: Options) -> None:
    if not options.classifier:  # which itself tells which of a run's models it was fitted on
        job = "export" if options.output_dir else "embed"
        options = replace(options, model=model_folder(options.model, "--model", job))
    model = Path(options.model)
    folder = Path(options.output_dir).resolve() if options.output_dir else None
    if folder:
        with replacing_export(folder) as staging:
            if read_manifest(model).get("kind") in TASKS:
                write_saved_model(staging, model, options)
            else:
                model = write_onnx(staging, options)
        say(f"The export is in {options.output_dir}")
    if options.push_to_hub:
        push_to_hub(model, folder, options.push_to_hub, public=options.public)


if __name__ == "__main__":
    with pt.launch_job(num_threads=OPTIONS.num_threads):
        export(OPTIONS)
