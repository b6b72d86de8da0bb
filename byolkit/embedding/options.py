"""The encoder that a script uses and does not train, and the rows that it is given."""

from dataclasses import dataclass
from pathlib import Path

from byolkit.core.errors import UserError
from byolkit.core.options.data_groups import CacheOptions
from byolkit.core.options.fields import option
from byolkit.readers.options import TextColumnOptions
from byolkit.vision.options import PixelOptions


@dataclass(frozen=True)
class EmbeddingOptions(PixelOptions):
    """The encoder."""

    model: str = option(
        ..., "The encoder: a run's folder, its model/ or best/, a checkpoint, or a Hub model."
    )
    prompt: str = option(
        None, "Put this before each text, such as 'query: '. Default: the model's own prompt."
    )
    int8: bool = option(False, "Compute in 8 bits on a CPU. It is quicker, and nearly the same.")
    num_threads: int | None = option(
        None, "The number of CPU threads. Default: all cores.", at_least=1
    )


@dataclass(frozen=True)
class InputOptions(EmbeddingOptions, TextColumnOptions, CacheOptions):
    """The rows and their labels."""

    input: str | None = option(None, "A file, folder or glob of texts or of images.")
    output_dir: str | None = option(None, "The folder to write into.")
    labels_file: str | None = option(
        None,
        "A table of labelled texts or image paths, a folder of explore.py (for all its sheets), "
        "a folder of images for each class, or a list of class names.",
    )
    classifier: str | None = option(
        None, "A classifier that classify.py saved, to use in place of --labels_file."
    )
    multi_label: bool = option(
        False, "A row may have several labels, written as a|b or as a JSON list, or none."
    )
    exact_labels: bool = option(
        False, "Take the labels as written, so that US and us are two classes, and a,b is one."
    )
    label_column: str | None = option(
        None, "The column of labels, by name or number. Default: the only one that can be it."
    )
    id_column: str | None = option(
        None, "The column of ids, by name or number. Without one, a row's id is its number."
    )
    batch_size: int | None = option(
        None,
        "The maximum number of inputs in one forward pass. Default: 64 images, or as many texts as "
        "suit the device.",
        at_least=1,
    )

    def check(self) -> None:
        super().check()
        if self.labels_file and self.classifier:
            raise UserError("--labels_file and --classifier are both given. Choose one.")
        if self.output_dir and self.input:
            folder = Path(self.output_dir).resolve()
            # The next run would read a folder inside the input as input.
            if folder.is_file() or folder.is_relative_to(Path(self.input).resolve()):
                raise UserError(f"--output_dir: {self.output_dir} must be a folder beside --input.")
