"""The encoder that a run begins with, resumes with, or only scores."""

from collections.abc import Sequence
from pathlib import Path

from byolkit.encoders import choose_model
from byolkit.formats.manifests import read_manifest
from byolkit.formats.models import model_folder
from byolkit.text.encoder import Origin, TextEncoder, load_encoder
from byolkit.text.options import EncoderOptions
from byolkit.tokens.languages import check_reads

_FLAG = "--model_name_or_path"
_MULTILINGUAL_MASKED_LM = "FacebookAI/xlm-roberta-base"


def load_base_model(
    options: EncoderOptions, texts: Sequence[str], checkpoint: Path | None, *, mlm_head: bool | None
) -> TextEncoder:
    """The checkpoint's encoder, or else the one that the options name, or else the default.

    `texts` are a sample of the corpus. They choose the default's language, and a model that cannot
    read them is refused. The result's `settings` give values to the options that were left open.
    `mlm_head` is as in `load_encoder`.
    """
    is_new = checkpoint is None
    if not is_new or options.config_name:
        texts = []
    name = options.model_name_or_path
    if name is None:
        name = choose_model(options.default_model, texts)
        if mlm_head and name != options.default_model:
            name = _MULTILINGUAL_MASKED_LM
    folder = checkpoint or model_folder(name, _FLAG, "train" if options.do_train else "score")
    encoder = load_encoder(
        str(folder),
        origin=Origin(
            name,
            is_random=bool(options.config_name),
            trained_folder=Path(folder) if _was_trained(Path(folder)) else None,
        ),
        mlm_head=mlm_head,
        config_name=options.config_name if is_new else None,
        tokenizer_name=options.tokenizer_name if is_new else None,
        max_seq_length=options.max_seq_length,
        pooling=options.pooling,
        prompt=options.prompt,
        is_padded=options.pad_to_max_length,
    )
    if options.do_train:
        check_reads(encoder.tokenizer.backend_tokenizer, texts, name, _FLAG)
    return encoder


def _was_trained(folder: Path) -> bool:
    """A run's `best/` at step 0 is its base model, which an earlier run may have trained."""
    manifest = read_manifest(folder)
    has_steps = manifest.get("step") != 0 or manifest.get("came_adapted", False)
    return manifest.get("kind") == "text" and has_steps
