"""The encoder that a script uses and does not train, and the rows that it is given."""

from dataclasses import dataclass
from pathlib import Path

from byolkit.core.errors import UserError
from byolkit.core.options.data_groups import CacheOptions
from byolkit.core.options.fields import option
from byolkit.vision.options import PixelOptions


@dataclass(frozen=True)
class EmbeddingOptions(PixelOptions):
    """The encoder."""

    model: str = option(..., "A run, its model/ or best/, a checkpoint, or a Hub model.")
    prompt: str = option(None, "Put before each text, as 'query: '. Default: the model's own.")
    int8: bool = option(False, "8-bit arithmetic on a CPU: quicker, and nearly the same.")
    num_threads: int | None = option(None, "CPU threads. Default: all cores.", at_least=1)


@dataclass(frozen=True)
class InputOptions(EmbeddingOptions, CacheOptions):
    """The rows, and what is known of them."""

    input: str | None = option(None, "A file, folder or glob of texts or of images.")
    output_dir: str | None = option(None, "The folder to write into.")
    labels_file: str | None = option(None, "Labelled texts or paths, class folders or class names.")
    classifier: str | None = option(None, "In its place: one that classify.py saved.")
    exact_labels: bool = option(False, "Take labels as written: US beside us, a,b as one class.")
    text_column: str | None = option(None, "By name or number. Default: the one that can be it.")
    label_column: str | None = option(None, "Likewise.")
    id_column: str | None = option(None, "Likewise; without one, a row's number is its id.")
    batch_size: int = option(64, "The most inputs in one forward.", at_least=1)

    def check(self) -> None:
        super().check()
        if self.labels_file and self.classifier:
            raise UserError("--labels_file and --classifier are both given. Choose one.")
        if self.output_dir and self.input:
            folder, pile = (Path(name).resolve() for name in (self.output_dir, self.input))
            if folder.is_file() or folder.is_relative_to(pile):  # it would be read the next time
                raise UserError(f"--output_dir: {self.output_dir} must be a folder beside --input.")
