"""Further sentence encoders, whose view of the corpus improves the memory bank."""

from collections.abc import Sequence
from pathlib import Path

from accelerate import Accelerator
from torch import Tensor

from byolkit.core.console import say
from byolkit.core.errors import UserError
from byolkit.encoders.pretrained import load_tokenizer
from byolkit.encoders.quantization import for_inference
from byolkit.formats.models import model_folder
from byolkit.formats.trained_rows import read_trained_rows
from byolkit.jobs.text.options import NO_TEACHER, RecipeOptions
from byolkit.text.encoder import TextEncoder, load_for_embedding
from byolkit.tokens.languages import check_reads, knows_texts

_FLAG = "--teacher"


def choose_teachers(
    options: RecipeOptions, base_model: TextEncoder, texts: Sequence[str]
) -> tuple[str, ...]:
    """The value of `--teacher` for a new run. `texts` are a sample of the corpus.

    A named teacher that cannot read them is refused, and the default one is left out.
    """
    if options.teacher is not None:
        for name in options.teachers:
            tokenizer = load_tokenizer(_folder(name), _FLAG)
            check_reads(tokenizer.backend_tokenizer, texts, name, _FLAG)
        return options.teacher

    name = options.default_teacher
    if not (name and _suits_a_teacher(options, base_model)) or _is_same(name, base_model.name):
        return (NO_TEACHER,)
    try:
        tokenizer = load_tokenizer(_folder(name), _FLAG)
    except UserError as error:
        raise UserError(f"{error} To train without a teacher, give --teacher none.") from None
    if not knows_texts(tokenizer.backend_tokenizer, texts):
        say(f"{name} does not know these texts' language, so it is not used as a teacher.")
        return (NO_TEACHER,)
    return (name,)


def rows_seen_by(teachers: Sequence[str]) -> frozenset[str]:
    """The labelled texts that any of them was fine-tuned on, which their student learns too."""
    return frozenset().union(*(read_trained_rows(_folder(name)) for name in teachers))


def teacher_embeddings(
    name: str, texts: Sequence[str], options: RecipeOptions, accelerator: Accelerator
) -> Tensor:
    """(texts, the teacher's size), on the CPU of every process."""
    say(f"The teacher {name} is embedding them too.")
    teacher = load_for_embedding(_folder(name), accelerator.device, flag=_FLAG)
    for_inference(teacher.encoder, int8=options.int8)
    batch_size = options.per_device_eval_batch_size
    vectors = teacher.embed_on_all_processes(teacher.tokenize(texts), accelerator, batch_size)
    if not vectors.isfinite().all():
        raise UserError(f"{_FLAG}: {name} gives vectors that are not finite. Use bf16 or fp32.")
    return vectors


def _suits_a_teacher(options: RecipeOptions, base_model: TextEncoder) -> bool:
    """Whether the run gets a recipe with a frozen bank, in which a teacher was found to help."""
    if not (options.do_train and options.uses_neighbors) or options.has_moving_bank:
        return False
    if options.recipe:
        return options.recipe in ("sentences", "documents")
    return base_model.origin.is_sentence_encoder and not base_model.origin.trained_folder


def _is_same(first: str, second: str) -> bool:
    return Path(first).name == Path(second).name


def _folder(name: str) -> str:
    return model_folder(name, _FLAG, "teach")
