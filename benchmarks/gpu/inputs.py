"""Made-up data, and models with random weights: of full size on a GPU, or else of toy size."""

import json
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from byolkit.encoders.sentence_modules import SentenceModules
from byolkit.vision.shapes import draw_shapes


class Shape(NamedTuple):
    kind: str
    layers: int
    width: int
    vocabulary: int


# The shapes of all-MiniLM-L6-v2, e5-small-v2 and roberta-base, and a RoBERTa that saves quickly.
_TEXT_MODELS = {
    "minilm": Shape("bert", 6, 384, 30_522),
    "e5": Shape("bert", 12, 384, 30_522),
    "roberta-base": Shape("roberta", 12, 768, 50_265),
    "roberta-small": Shape("roberta", 4, 384, 50_265),
}
_TOY_WIDTH = 24
_HEADS = 12
_SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_TOPICS = 20
_WORDS_OF_A_TOPIC = 20
_WORDS = [f"w{number}" for number in range((_TOPICS + 1) * _WORDS_OF_A_TOPIC)]


def makers(is_full: bool) -> list[Callable[[], None]]:
    """Each writes some of the inputs into the current folder. They may run side by side."""
    text_models = [partial(_save_text_model, name, is_full) for name in _TEXT_MODELS]
    others = [partial(save, is_full) for save in (_save_backbones, _save_texts, _save_images)]
    return [*text_models, *others]


def _save_text_model(name: str, is_full: bool) -> None:
    """A BERT is saved as a sentence encoder, and a RoBERTa as a masked LM. Neither has dropout."""
    shape = _TEXT_MODELS[name]
    if not is_full:
        shape = Shape(shape.kind, 1, _TOY_WIDTH, len(_SPECIAL_TOKENS) + len(_WORDS))
    config = transformers.AutoConfig.for_model(
        shape.kind,
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        intermediate_size=4 * shape.width,
        num_attention_heads=_HEADS,
        vocab_size=shape.vocabulary,
        max_position_embeddings=514,
        pad_token_id=_SPECIAL_TOKENS.index("<pad>"),
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    torch.manual_seed(shape.layers)
    if shape.kind == "bert":
        model = transformers.AutoModel.from_config(config)
        SentenceModules(max_seq_length=256).save_with(Path(name), model, _tokenizer())
    else:
        transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(name)
        _tokenizer().save_pretrained(name)


def _tokenizer() -> transformers.PreTrainedTokenizerFast:
    vocabulary = {token: number for number, token in enumerate(_SPECIAL_TOKENS + _WORDS)}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    roles = ["cls_token", "pad_token", "sep_token", "unk_token", "mask_token"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", "attention_mask"],
        **dict(zip(roles, _SPECIAL_TOKENS, strict=True)),
    )


def _save_backbones(is_full: bool) -> None:
    """The shapes of the student and the teacher in configs/image_adapt.yaml."""
    import timm

    torch.manual_seed(0)
    student = timm.create_model("resnet18" if is_full else "test_resnet", zero_init_last=False)
    timm.models.save_for_hf(student, "resnet", safe_serialization=True)
    config = transformers.Dinov2Config(
        hidden_size=384 if is_full else _TOY_WIDTH,
        num_hidden_layers=12 if is_full else 1,
        num_attention_heads=6,
    )
    transformers.AutoModel.from_config(config).save_pretrained("dinov2")
    transformers.ViTImageProcessor().save_pretrained("dinov2")


def _save_texts(is_full: bool) -> None:
    """Messages about as long as Banking77's, a few with labels, and passages with queries."""
    rng = random.Random(0)

    def text(number: int, fewest_words: int, most_words: int) -> str:
        first = _WORDS_OF_A_TOPIC * (1 + number % _TOPICS)
        words = _WORDS[:_WORDS_OF_A_TOPIC] + _WORDS[first : first + _WORDS_OF_A_TOPIC]
        return " ".join(rng.choices(words, k=rng.randint(fewest_words, most_words)))

    messages = [text(number, 5, 25) for number in range(30_000 if is_full else 400)]
    _write("many.txt", messages)
    _write("corpus.txt", messages[:10_000])
    _write("few.txt", messages[:400])
    labelled = [f"{message},topic {row % _TOPICS}" for row, message in enumerate(messages[:200])]
    _write("labelled.csv", ["text,label", *labelled])

    passages = [text(number, 40, 160) for number in range(800 if is_full else 60)]
    queries = [" ".join(rng.sample(passage.split(), 8)) for passage in passages]
    for name, texts in {"corpus": passages, "queries": queries}.items():
        rows = [json.dumps({"_id": f"{name}{row}", "text": text}) for row, text in enumerate(texts)]
        _write(f"beir/{name}.jsonl", rows)
    judgments = [f"queries{row}\tcorpus{row}\t1" for row in range(len(queries))]
    for split, lines in {"train": judgments[8:], "dev": judgments[:8]}.items():
        _write(f"beir/qrels/{split}.tsv", ["query-id\tcorpus-id\tscore", *lines])


def _write(name: str, lines: list[str]) -> None:
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("\n".join(lines) + "\n")


def _save_images(is_full: bool) -> None:
    """Drawn shapes in class folders. `photos` has the usual size of ImageNet's files."""
    pixels, labels = draw_shapes(1200 if is_full else 96)
    for number, (array, label) in enumerate(zip(pixels, labels, strict=True)):
        image = Image.fromarray(array)
        images = {"photos": image.resize((500, 375)) if is_full else image}
        if number < 96:
            images["shapes"] = image
        for folder, saved in images.items():
            Path(folder, label).mkdir(parents=True, exist_ok=True)
            saved.save(Path(folder, label, f"{number}.jpg"), quality=90)
