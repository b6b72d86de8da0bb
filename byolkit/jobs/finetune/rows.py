"""Which labelled rows are trained on or held out, and which texts of the corpus are used."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from byolkit.core.console import counted, listing, say, warn
from byolkit.core.errors import UserError
from byolkit.embedding.matching import match_labels, refuse_lost_texts
from byolkit.formats.trained_rows import text_hash
from byolkit.jobs.finetune.options import FinetuningOptions
from byolkit.readers import python_reference
from byolkit.readers.inputs import Input, read_texts
from byolkit.readers.labels import BULK, CHECK, read_labels, split_labels

MAX_SCORED_ROWS = 1000  # each evaluation embeds the held-out rows, and as many training rows

_HELD_OUT_FRACTION = 1 / 8
_ENOUGH_TO_JUDGE = 10  # held-out rows, which a file of _ROWS_THAT_SPARE_THEM or more can spare
_ROWS_THAT_SPARE_THEM = 64
_MAX_CORPUS = 20_000  # a run sees a few thousand
_DEMO_CLASSES = 6
_DEMO_ROWS_IN_A_CLASS = 8
_DEMO_CHECK_ROWS = 150


class LabelledText(NamedTuple):
    key: str  # the text's hash
    text: str
    labels: tuple[str, ...]  # empty for a row that belongs to no class
    purpose: str = ""


def read_rows(options: FinetuningOptions) -> tuple[list[LabelledText], list[str]]:
    """The labelled rows, each once and in a fixed random order, and all texts of the corpus."""
    if not options.labels_file:
        return _demo_rows(), list(python_reference.sentence_sections())
    corpus = []
    if options.unlabelled_file:
        corpus = list(read_texts(options.unlabelled_file, "--unlabelled_file", options.text_column))
    texts = [row.content for row in corpus if row.content]
    return _read_labelled(options.labels_file, corpus, options), texts


def _read_labelled(
    pattern: str, corpus: Sequence[Input], options: FinetuningOptions
) -> list[LabelledText]:
    """The rows that are filled in. The corpus restores texts that a spreadsheet has damaged."""
    inputs = read_labels(
        pattern,
        text_column=options.text_column,
        label_column=options.label_column,
        exact=options.exact_labels,
        multi_label=options.multi_label,
        has_corpus=bool(options.unlabelled_file),
    )
    matches = match_labels(inputs, corpus)
    refuse_lost_texts(matches.unmatched, len(matches.labelled), "--unlabelled_file")
    rows = set()
    for row in matches.labelled:
        if row.content:
            labels = split_labels(row.label)
            if labels and not options.multi_label:
                labels = [row.label]  # with --exact_labels, a class's name may hold a bar
            rows.add(LabelledText(text_hash(row.content), row.content, tuple(labels), row.purpose))
    _warn_of_conflicts(rows)
    return sorted(rows)


def split_rows(
    rows: Sequence[LabelledText], already_trained: Collection[str], options: FinetuningOptions
) -> tuple[list[LabelledText], list[LabelledText]]:
    """The rows to train on, and those to score.

    Check rows are never trained on. If they are too few, a random sample of the other rows joins
    them. No text is in both parts, and none is scored that the base model was trained on.
    """
    held_out = {row.key for row in rows if row.purpose == CHECK}
    class_sizes = Counter(label for row in rows if row.key not in held_out for label in row.labels)
    fewest_classes = 1 if options.multi_label else 2
    if len(class_sizes) < fewest_classes:
        raise UserError(
            f"--labels_file: the rows to train on have {counted(len(class_sizes), 'label')} "
            f"({listing(sorted(class_sizes))}), and check rows are never trained on. Label rows of "
            f"at least {fewest_classes}, or check --label_column."
        )

    scored = {key for key in held_out if key not in already_trained}
    if len(scored) < _ENOUGH_TO_JUDGE:
        # A row that was labelled with its cluster would only show that the encoder agrees with it.
        bulk = {row.key for row in rows if row.purpose == BULK}
        barred = {*held_out, *already_trained, *bulk}
        size = options.max_eval_samples or _held_out_size(len(rows) - len(bulk))
        for key, labels in _labels_by_key(rows).items():
            if len(scored) >= size:
                break
            remaining = class_sizes - Counter(labels)
            if key not in barred and len(remaining) >= fewest_classes:
                class_sizes = remaining
                held_out.add(key)
                scored.add(key)

    held_out_wordings = {_wording(row.text) for row in rows if row.key in held_out}
    train = [row for row in rows if _wording(row.text) not in held_out_wordings]
    evaluation = [row for row in rows if row.key in scored and row.purpose != BULK]
    if not options.multi_label:  # the scores compare classes, and cannot say "none of these"
        evaluation = [row for row in evaluation if row.labels]
    return train[: options.max_train_samples], evaluation[: options.max_eval_samples]


def sample_corpus(
    texts: Sequence[str], train: Sequence[LabelledText], options: FinetuningOptions
) -> list[str]:
    """A fixed sample of the texts to pseudo-label.

    A held-out text stays in it, without its label. If it were the only kind of text that is never
    pseudo-labelled, its score would not be like those of the corpus, and classify.py could not
    promise a precision on them.
    """
    if not (texts or options.unlabelled_file):
        return []
    known = {row.key for row in train}
    keyed = ((text_hash(text), text) for text in texts)
    sample = dict(heapq.nsmallest(_MAX_CORPUS, (pair for pair in keyed if pair[0] not in known)))

    reason = ""
    if not sample:
        reason = "it holds no text that is not labelled already"
    elif options.multi_label:
        reason = "with several labels a row, pseudo-labels do more harm than good"
    elif len(train) > MAX_SCORED_ROWS:
        reason = f"with over {MAX_SCORED_ROWS:,} training rows, the time is better spent on those"
    if reason:
        say(f"The corpus is not trained on, since {reason}.")
        return []
    return list(sample.values())


def _wording(text: str) -> str:
    """Equal for texts that differ only in letter case, white space and closing punctuation."""
    return text_hash(text.strip().rstrip(".?! ") or text)


def _held_out_size(rows: int) -> int:
    size = max(1, round(_HELD_OUT_FRACTION * rows))
    if rows >= _ROWS_THAT_SPARE_THEM:
        size = max(size, _ENOUGH_TO_JUDGE)
    return min(size, MAX_SCORED_ROWS)


def _labels_by_key(rows: Collection[LabelledText]) -> dict[str, list[str]]:
    labels: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        labels[row.key] += row.labels
    return labels


def _warn_of_conflicts(rows: Collection[LabelledText]) -> None:
    labels: dict[str, tuple[str, ...]] = {}
    conflicts = {}
    for row in sorted(rows):
        if labels.setdefault(row.key, row.labels) != row.labels:
            conflicts[row.key] = row.text
    if conflicts:
        warn(
            f"--labels_file gives different labels to {counted(len(conflicts), 'text')} "
            f"({listing(sorted(conflicts.values()), most=3)}). Each label counts once."
        )


def _demo_rows() -> list[LabelledText]:
    """Sentences from the longest sections of the Python reference, labelled with their section."""
    sections = python_reference.sentence_sections()
    names = {name for name, _ in Counter(sections.values()).most_common(_DEMO_CLASSES)}
    rows = [LabelledText(text_hash(text), text, (name,)) for text, name in sections.items()]
    rows = sorted(row for row in rows if row.labels[0] in names)
    checked = [row._replace(purpose=CHECK) for row in rows[:_DEMO_CHECK_ROWS]]
    chosen = []
    for name in names:
        of_class = [row for row in rows[_DEMO_CHECK_ROWS:] if row.labels == (name,)]
        chosen += of_class[:_DEMO_ROWS_IN_A_CLASS]
    return sorted(checked + chosen)
