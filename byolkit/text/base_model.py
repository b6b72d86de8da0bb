"""The encoder that a run starts from, goes on with, or scores."""

from pathlib import Path

from byolkit.core.console import warn
from byolkit.core.manifests import read_manifest
from byolkit.encoders import choose_model
from byolkit.formats.models import base_model_name, model_folder
from byolkit.text.corpus import Corpus
from byolkit.text.encoder import TextEncoder, load_encoder
from byolkit.text.options import TextOptions
from byolkit.tokens.languages import check_reads

_FLAG = "--model_name_or_path"
_MULTILINGUAL_MASKED_LM = "FacebookAI/xlm-roberta-base"


def load_base_model(
    options: TextOptions, corpus: Corpus, checkpoint: Path | None, needs_mlm_head: bool
) -> TextEncoder:
    """Its `settings` are what it tells about the options that were left open."""
    name, is_new = options.model_name_or_path, checkpoint is None
    texts = corpus.first_texts() if is_new and not options.config_name else []
    if name is None:
        name = choose_model(options.default_model, texts)
        if needs_mlm_head and name != options.default_model:
            name = _MULTILINGUAL_MASKED_LM
    folder = str(checkpoint or model_folder(name, _FLAG, "train" if options.do_train else "score"))
    start = load_encoder(
        folder,
        mlm_head=needs_mlm_head or None,
        config_name=options.config_name if is_new else None,
        tokenizer_name=options.tokenizer_name if is_new else None,
        max_seq_length=options.max_seq_length,
        pooling=options.pooling,
        prompt=options.prompt,
        is_padded=options.pad_to_max_length,
    )
    start.name = start.untouched.name = name
    start.is_random = bool(options.config_name)
    check_reads(start.tokenizer.backend_tokenizer, texts * options.do_train, name, _FLAG)
    manifest = read_manifest(Path(folder))
    if manifest.get("kind") == "text" and (manifest.get("step", 1) or manifest.get("came_adapted")):
        start.adapted_in = start.untouched.adapted_in = Path(folder)
        if is_new and options.do_train and start.embeds_sentences:
            base = base_model_name(Path(folder).parent) or "the model that it came from"
            warn(
                f"{name} is adapted already, so this run moves it little. For new texts it is "
                f"better to start from {base} again, with old and new texts in --train_file."
            )
    return start
