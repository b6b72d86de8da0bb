"""Text recipes beside SimCSE, from the same model and sentences, in the same time.

    python benchmarks/text_quality.py --sentences 'sentences/*.txt' --stsb_dir stsb \\
        --sst2_dir sst2 --output_dir runs/text-quality

Curves come from validation data. The table is the last step's model on test data.
"""

import csv
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import sentence_peer
import torch
import yaml
from equal_time import ROOT, Contest, Job, Row, compare, evaluated, run_script, sample
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForMaskedLM, set_seed

from byolkit.core.atomic import whole_folder, write_whole
from byolkit.core.data.examples import ExampleList, hold_out
from byolkit.core.errors import plain_errors
from byolkit.core.options import option, parse_options
from byolkit.core.paths import find_data_files
from byolkit.jobs.image.probes import linear_classes
from byolkit.jobs.text.scoring import read_scored_pairs
from byolkit.metrics.correlation import spearman
from byolkit.readers.columns import Column
from byolkit.readers.tables import read_rows
from byolkit.text.encoder import load_for_embedding

_SCRIPT = "pretrain_roberta_byol.py"
_MASKED_LM = {"byol_weight": 0, "contrastive_weight": 0, "noise_probability": 0}
_BYOL = {"byol_weight": 1, "contrastive_weight": 0}
_VARIANTS = {"masked-lm": _MASKED_LM, "masked-lm-byol": _BYOL, "ours": {}}
_VALIDATION_SENTENCES, _TEST_SENTENCES = 100, 1000
_VALIDATION_PAIRS = 500
_PROBE_SENTENCES = 3000


@dataclass(frozen=True)
class Options(Contest):
    """The data."""

    sentences: str = option(..., "A file or glob of sentences, to train on and to hold out from.")
    stsb_dir: Path = option(..., "With dev.csv and test.csv.")
    sst2_dir: Path = option(..., "With train.tsv and dev.tsv.")
    recipe: Path = option(ROOT / "configs/text_cpu.yaml", "Ours. It names the starting model.")

    def part(self, name: str) -> Path:
        return self.output_dir / "data" / name

    @property
    def start(self) -> str:
        return str(yaml.safe_load(self.recipe.read_text())["model_name_or_path"])


def split_data(options: Options) -> None:
    rows = read_rows(find_data_files(options.sentences, "--sentences"), [Column(("text",))])
    sentences = list(dict.fromkeys(row.values[0] for row in rows if row.values[0]))
    wanted = _VALIDATION_SENTENCES + _TEST_SENTENCES
    train, held_out = (
        part.take(range(len(part)))
        for part in hold_out(ExampleList(sentences, ""), max_eval=wanted)
    )
    size = min(_VALIDATION_SENTENCES, len(held_out) // 2)
    for name, lines in {"train": train, "valid": held_out[:size], "test": held_out[size:]}.items():
        write_whole(options.part(f"{name}.txt"), "\n".join(lines) + "\n")
    pairs = sample(read_scored_pairs(str(options.stsb_dir / "dev.csv")), _VALIDATION_PAIRS)
    with options.part("sts.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("sentence1", "sentence2", "score"), *pairs])


def train_ours(options: Options, changes: dict[str, Any], job: Job) -> None:
    data = {"train_file": options.part("train.txt"), "eval_file": options.part("valid.txt")}
    validation = {"max_eval_samples": 2} if job.is_trial else {"sts_file": options.part("sts.csv")}
    flags = data | validation | changes | job.flags
    run_script(_SCRIPT, config=options.recipe, **flags)


def train_simcse(options: Options, job: Job) -> None:
    """With the settings of sentence-transformers' SimCSE example."""
    first, second, scores = zip(*read_scored_pairs(str(options.part("sts.csv"))), strict=True)

    def validate(encoder: SentenceTransformer) -> dict[str, float]:
        cosines = encoder.similarity_pairwise(encoder.encode(first), encoder.encode(second))
        return {"eval_sts_spearman": spearman(cosines.cpu().numpy(), scores)}

    set_seed(job.seed)
    encoder = SentenceTransformer(options.start)
    encoder.max_seq_length = 32
    sentences = options.part("train.txt").read_text(encoding="utf-8").splitlines()
    columns = {"anchor": sentences, "positive": sentences}
    sentence_peer.fit(
        encoder, columns, job, validate, per_device_train_batch_size=128, learning_rate=5e-5
    )
    # SimCSE has no masked-LM head, so its encoder is scored under the starting model's.
    masked_lm = AutoModelForMaskedLM.from_pretrained(options.start)
    trained = encoder.transformers_model.state_dict()  # type: ignore[union-attr]
    base = masked_lm.base_model
    base.load_state_dict({name: trained[name] for name in base.state_dict()})
    with whole_folder(job.folder / "model") as folder:
        masked_lm.save_pretrained(folder)
        encoder.tokenizer.save_pretrained(folder)


def score(options: Options, model: str | Path) -> dict[str, float]:
    results = evaluated(
        _SCRIPT,
        config=options.recipe,
        model_name_or_path=model,
        eval_file=options.part("test.txt"),
        max_eval_samples=_TEST_SENTENCES,
        sts_file=options.stsb_dir / "test.csv",
        **_MASKED_LM,
    )
    return {
        "STS-B": results["eval_sts_spearman"],
        "masked-LM loss": results["eval_mlm_loss"],
        "SST-2 probe": sentiment_accuracy(options.sst2_dir, str(model)),
        "noisy copies found": results["eval_noisy_accuracy"],
    }


def sentiment_accuracy(folder: Path, model: str) -> float:
    """SST-2's test labels are not public. Its dev set stands in, and nothing is tuned on it."""
    embed = load_for_embedding(model, torch.device("cpu")).embed

    def embedded(name: str) -> tuple[torch.Tensor, torch.Tensor]:
        rows = read_rows([folder / name], [Column(("sentence",)), Column(("label",))])
        texts, labels = zip(*sample([row.values for row in rows], _PROBE_SENTENCES), strict=True)
        vectors = [embed(texts[start : start + 128]) for start in range(0, len(texts), 128)]
        return torch.cat(vectors), torch.tensor(list(map(int, labels)))

    vectors, labels = embedded("dev.tsv")
    return float((linear_classes(*embedded("train.tsv"), vectors) == labels).float().mean())


def main(options: Options) -> None:
    def score_run(folder: Path) -> dict[str, float]:
        return score(options, folder / "model")

    split_data(options)
    rows = {"untouched": Row(lambda _: score(options, options.start))}
    for name, changes in _VARIANTS.items():
        rows[name] = Row(score_run, partial(train_ours, options, changes))
    rows["simcse"] = Row(score_run, partial(train_simcse, options), trial_steps=4)
    curves = {
        "STS-B dev": "eval_sts_spearman",
        "masked-LM loss": "eval_mlm_loss",
        "noisy copies found": "eval_noisy_accuracy",
    }
    compare(rows, options, curves)


if __name__ == "__main__":
    with plain_errors():
        main(parse_options(Options, description=__doc__))
