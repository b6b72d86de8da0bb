"""Toy data for the TensorFlow script. In each task, the word w7 decides the label."""

import json
import random
from pathlib import Path

from support.models import WORDS


def texts_with_a_marker(count, seed=0, length=(3, 9)):
    """Lists of words; every other one holds w7."""
    rng = random.Random(seed)
    texts = [rng.choices(WORDS[10:30], k=rng.randint(*length)) for _ in range(count)]
    for words in texts[::2]:
        words[rng.randrange(len(words))] = "w7"
    return texts


def save_labelled(folder):
    folder = Path(folder)
    texts = texts_with_a_marker(48)
    rows = [f"{' '.join(words)},{'yes' if 'w7' in words else 'no'}\n" for words in texts]
    (folder / "texts.csv").write_text("text,label\n" + "".join(rows))

    long_texts = texts_with_a_marker(48, length=(3, 30))  # some need several windows
    lines = [
        "".join(f"{word}\t{'B-X' if word == 'w7' else 'O'}\n" for word in words)
        for words in long_texts
    ]
    (folder / "tokens.conll").write_text("\n".join(lines))

    paragraphs = []
    for number, context in enumerate(map(" ".join, long_texts)):
        answers = [{"text": "w7", "answer_start": context.find("w7")}] if "w7" in context else []
        paragraphs.append(
            {"context": context, "qas": [{"id": str(number), "question": "w1", "answers": answers}]}
        )
    (folder / "answers.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    return folder


FILES = {
    "text-classification": "texts.csv",
    "token-classification": "tokens.conll",
    "question-answering": "answers.json",
}


def toy_options(model, folder, task="text-classification", **changes):
    return {
        "model_name_or_path": model,
        "task": task,
        "train_file": Path(folder) / FILES[task],
        "eval_file": Path(folder) / FILES[task],
        "output_dir": "run",
        "max_steps": 4,
        "max_seq_length": 16,
        "per_device_train_batch_size": 12,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "num_threads": 1,
        "report_to": "none",
    } | changes
