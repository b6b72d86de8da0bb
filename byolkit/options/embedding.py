"""The encoder that a script uses and does not train."""

from dataclasses import dataclass

from byolkit.options.fields import option
from byolkit.options.pictures import PixelOptions


@dataclass
class EmbeddingOptions(PixelOptions):
    """The encoder."""

    model: str = option(
        ..., "A run, its model/ or best/, a checkpoint, or a Hub model.", alias="model_name_or_path"
    )
    prompt: str = option("", "Put before each text, as 'query: '. Default: the model's own.")
    int8: bool = option(False, "8-bit arithmetic on a CPU: quicker, and nearly the same.")
    num_threads: int | None = option(None, "CPU threads. Default: all cores.", at_least=1)
