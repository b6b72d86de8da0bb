"""Export an encoder for deployment, or upload it to the Hugging Face Hub.

    python scripts/export.py --model runs/a --output_dir onnx [--classifier classifier.safetensors]
    python scripts/export.py --model runs/a/best --push_to_hub my-name/my-encoder

model.onnx holds the pooling, the normalisation and any classifier, and takes any batch size and
length. Before it is kept, it is checked in onnxruntime, on --input if you give one. A model of
train_tf.py becomes a SavedModel. An earlier export in --output_dir is replaced; your files stay.
"""

import importlib.util
import itertools
import os
import random
from dataclasses import dataclass, replace
from pathlib import Path

from byolkit.core.console import say
from byolkit.core.options import UserError, check_files, option, parse_options
from byolkit.core.outputs import check_outside_inputs
from byolkit.embedding.options import EmbeddingOptions
from byolkit.formats.manifests import read_manifest
from byolkit.formats.models import TASKS, model_folder
from byolkit.readers.options import TextColumnOptions


@dataclass(frozen=True)
class Options(EmbeddingOptions, TextColumnOptions):
    """Exporting."""

    output_dir: str | None = option(None, "The folder to write the export into.")
    classifier: str | None = option(
        None, "A classifier that classify.py saved. It becomes part of the ONNX file."
    )
    normalize: bool = option(False, "Scale each vector to length 1, if the model does not.")
    input: str | None = option(
        None, "Texts or images of yours to check the export on. They are not exported."
    )
    push_to_hub: str | None = option(None, "Upload the model, and any export, under this name.")
    public: bool = option(False, "Make the uploaded model public. Default: it is private.")

    usual_options = ("model", "output_dir", "classifier", "int8", "input", "push_to_hub")

    def check(self) -> None:
        super().check()
        check_files(self, "classifier", "input")
        if self.output_dir:
            self._check_output_dir(Path(self.output_dir))
            return
        if not self.push_to_hub:
            raise UserError("give --output_dir, --push_to_hub, or both.")
        for_any_model = (self.classifier, self.input, self.int8, self.normalize)
        for_images = (self.image_size, self.image_fit, self.pixel_range)
        if any(for_any_model) or any(for_images) or self.prompt is not None:
            raise UserError("without --output_dir, the model is uploaded as it is. Add it.")

    def _check_output_dir(self, folder: Path) -> None:
        is_export = read_manifest(folder).get("kind") in ("onnx", "saved-model")
        if folder.is_file() or (any(folder.glob("*")) and not is_export):
            raise UserError(f"--output_dir: {folder} holds other files. Choose a new folder.")
        check_outside_inputs(folder / "tokenizer.json", "--output_dir", {"--input": self.input})


if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(Options, description=__doc__)

import torch

from byolkit.core import pt
from byolkit.embedding.embedders import load_embedder, load_models
from byolkit.jobs.export.onnx_export import export_onnx
from byolkit.jobs.export.uploading import push_to_hub, replacing_export

CHECKED_INPUTS = 200  # enough to show a label that differs in 1% of the rows
SAMPLED_INPUTS = 20_000  # they are drawn from so many at the start of --input


def write_onnx(folder: Path, options: Options) -> Path:
    """Returns the folder of the model that was exported."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError("ONNX is not installed. Run: pip install onnx onnxruntime onnxscript")
    cpu = torch.device("cpu")
    if options.classifier:
        embedder, classifier = load_models(options, cpu, "export", options.classifier)
    else:
        embedder = load_embedder(options, cpu, "export")
        classifier = None
    sample = []
    if options.input:
        inputs = embedder.inputs(options.input, "--input", options.text_column)
        first = list(itertools.islice(inputs, SAMPLED_INPUTS))
        sample = random.Random(0).sample(first, min(len(first), CHECKED_INPUTS))
    export_onnx(
        folder, embedder, classifier, sample, normalized=options.normalize, int8=options.int8
    )
    return Path(embedder.name)


def write_saved_model(folder: Path, model: Path, options: Options) -> None:
    """For a model of train_tf.py, which has a head of its own."""
    if options.int8 or options.classifier:
        raise UserError(f"{model} becomes a SavedModel. Leave --int8 and --classifier out.")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    from byolkit.jobs.tf.export import saved_model_of

    saved_model_of(model, folder)


def export(options: Options) -> None:
    """Write the export, and then upload the model and that export."""
    if not options.classifier:  # a classifier tells which of a run's models it was fitted on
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
