"""Export an encoder for deployment, or upload it to the Hugging Face Hub.

    python scripts/export.py --model runs/a --output_dir onnx [--classifier router.safetensors]
    python scripts/export.py --model runs/a/best --push_to_hub my-name/my-encoder

model.onnx holds the pooling, the normalisation and any classifier, and takes any batch size and
length. It is checked in onnxruntime before it counts. A model of train_tf.py becomes a SavedModel.
"""

import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

from byolkit.base.console import say
from byolkit.formats.models import TASKS, model_folder
from byolkit.formats.stamps import read_stamp
from byolkit.options import EmbeddingOptions, UserError, check_files, option, parse_options


@dataclass
class Options(EmbeddingOptions):
    """Exporting."""

    output_dir: str | None = option(None, "The folder to write.")
    classifier: str | None = option(None, "One of classify.py's, to put inside.")
    normalize: bool = option(False, "Scale each vector to length 1, if the model does not.")
    push_to_hub: str | None = option(None, "Upload the model, and any export, under this name.")
    public: bool = option(False, "Let everyone see it there.")

    def check(self) -> None:
        super().check()
        check_files(self, "classifier")
        if not (self.output_dir or self.push_to_hub):
            raise UserError("give --output_dir, --push_to_hub, or both.")
        if not self.output_dir:
            return
        folder = Path(self.output_dir)
        is_ours = read_stamp(folder).get("kind") in ("onnx", "saved-model")
        holds_input = self.classifier and Path(self.classifier).resolve().is_relative_to(
            folder.resolve()
        )
        if folder.is_file() or holds_input or (any(folder.glob("*")) and not is_ours):
            raise UserError(f"--output_dir: {folder} holds other files. Choose a new folder.")


if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(Options, description=__doc__)

import torch

from byolkit import pt, serving


def write_onnx(folder: Path, options: Options) -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError("ONNX is not installed. Run: pip install onnx onnxruntime onnxscript")
    embedder, classifier = serving.load_embedder(options, torch.device("cpu"), "export"), None
    if options.classifier:
        classifier = serving.Classifier.load(Path(options.classifier), embedder.fingerprint)
    serving.export_onnx(
        folder, embedder, classifier, normalized=options.normalize, int8=options.int8
    )


def write_saved_model(folder: Path, model: Path, options: Options) -> None:
    if options.int8 or options.classifier:
        raise UserError(f"{model} becomes a SavedModel. Leave --int8 and --classifier out.")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    from byolkit.tf import saved_model_of

    saved_model_of(model, folder)


def export(options: Options) -> None:
    model = Path(
        model_folder(options.model, "--model", "export" if options.output_dir else "embed")
    )
    is_fine_tuned = read_stamp(model).get("kind") in TASKS
    folder = Path(options.output_dir).resolve() if options.output_dir else None
    if folder:
        with serving.hub.replacing_export(folder) as staging:
            if is_fine_tuned:
                write_saved_model(staging, model, options)
            else:
                write_onnx(staging, options)
        say(f"The export is in {options.output_dir}")
    if options.push_to_hub:
        onnx = None if is_fine_tuned else folder
        serving.push_to_hub(model, onnx, options.push_to_hub, public=options.public)


if __name__ == "__main__":
    with pt.launch_job(num_threads=OPTIONS.num_threads):
        export(OPTIONS)
