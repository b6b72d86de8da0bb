"""An encoder that knows the topics of `topical_rows`, and the tables of classify and explore."""

import csv
import random

import torch

from support.models import SPECIALS, tiny_masked_lm, tiny_tokenizer
from support.scripts import SCRIPTS

CLASSIFY, EXPLORE = SCRIPTS / "classify.py", SCRIPTS / "explore.py"


def save_topical_encoder(folder):
    """A text's vector is the mean of its words'. Each run of 15 words shares a direction."""
    model = tiny_masked_lm("bert")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if any(part in name for part in ("output.dense", "position_emb", "token_type")):
                weight.zero_()
        words = model.get_input_embeddings().weight[len(SPECIALS) :]
        words += torch.eye(16)[torch.arange(len(words)) // 15]
        words[:8] = 0.2 * torch.randn(8, 16)  # the common words
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def off_topic(count):
    rng = random.Random(0)
    return [" ".join(f"w{rng.randrange(15, 45)}" for _ in range(9)) for _ in range(count)]


def read_table(name="out.csv"):
    with open(name, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write_table(name, header, rows):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return name


def fill_in(name, label_of=lambda row: f"class {len(str(row)) % 3}"):
    """A sheet of explore.py, as its user would. Returns the rows."""
    rows = [row | {"label": label_of(row)} for row in read_table(name)]
    write_table(name, ",".join(rows[0]), [row.values() for row in rows])
    return rows
