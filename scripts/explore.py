"""See what is in a corpus of texts or images, and which of its rows are worth labelling.

    python scripts/explore.py --model runs/a --input pile.csv --output_dir seen --num_to_label 100
    python scripts/explore.py --model runs/a --input pile.csv --output_dir seen \\
        --labels_file seen/to_label.csv

Open seen/report.html, fill in seen/to_label.csv, and give that to classify.py. With labels or a
classifier, it marks the groups that are new, and offers the rows to label next.
"""

import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from byolkit.core.console import say
from byolkit.core.options import UserError, check_files, option, parse_options
from byolkit.embedding.options import InputOptions


@dataclass(frozen=True)
class Options(InputOptions):
    """Exploring."""

    input: str = ...  # type: ignore[assignment]
    output_dir: str = ...  # type: ignore[assignment]
    num_groups: int | None = option(None, "Default: the number that parts best.", at_least=1)
    num_to_label: int = option(100, "Rows chosen to teach a classifier most.", at_least=0)
    num_to_check: int = option(50, "Rows drawn at random, to measure it on.", at_least=0)
    seed: int = option(0, "Another gives other groups and rows.", at_least=0, below=2**32)

    def check(self) -> None:
        super().check()
        check_files(self, "input", "labels_file", "classifier")


if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(Options, description=__doc__)

import numpy as np
import regex
import torch
from sklearn.cluster import KMeans
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from sklearn.manifold import TSNE
from sklearn.metrics import silhouette_score
from threadpoolctl import threadpool_limits

from byolkit.core import pt
from byolkit.embedding.classifier import Classifier, one_hot
from byolkit.embedding.duplicates import first_duplicates
from byolkit.embedding.embedders import Embedder, load_labelled, load_models
from byolkit.jobs.explore.findings import Findings, write_findings
from byolkit.neighbors.search import Floats, Rows, SmoothedCorpus, nearest, sample, sums_by, unit

FITTED_ROWS = 20_000  # k-means looks at no more, and then places the rest
LANDMARKS = 2000  # and t-SNE at no more than these
FILLERS = ENGLISH_STOP_WORDS - {"amount", "bill", "call", "fire", "interest", "system", "top"}
# A word, but not half of "didn't"; in a script without spaces, a few letters stand in for one.
WORD = regex.compile(
    r"(?V1)(?=([\p{Han}\p{Hiragana}\p{Katakana}]{2}|\p{Line_Break=SA}{5}))"
    r"|([[\p{L}\p{M}]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=SA}]]{2,}+)(?!['\u2019]t)"
)


def main_axes(vectors: Floats, count: int = 64) -> Floats:
    """k-means is quicker along these, and no worse."""
    axes = np.linalg.eigh(vectors.T @ vectors)[1][:, -count:]
    return unit(vectors @ axes)


def k_means(points: Floats, count: int, seed: int, starts: int = 1) -> Rows:
    """Each row's cell, from the best of several starts. No number is left out."""
    some = points[sample(len(points), max(FITTED_ROWS, count))]
    model = KMeans(min(count, len(some)), n_init=starts, max_iter=50, random_state=seed)
    # More threads would add up in any order. Equal points give fewer cells, which is no fault.
    with threadpool_limits(1, "openmp"), warnings.catch_warnings(action="ignore"):
        return np.unique(model.fit(some).predict(points), return_inverse=True)[1]


def centrality(vectors: Floats, cells: Rows) -> Floats:
    return np.einsum("ij,ij->i", vectors, unit(sums_by(cells, vectors))[cells])


def number_of_groups(points: Floats, seed: int) -> int:
    """The one with the best silhouette, less a little for each group that the user must read."""
    some, scores = points[sample(len(points), 3000)], {1: -2.0}
    for count in np.unique(np.geomspace(2, np.clip(len(some) // 5, 2, 120), 16).astype(int)):
        cells = k_means(some, count, seed)
        if 0 < cells.max() < len(some) - 1:
            scores[int(count)] = silhouette_score(some, cells) - count / 1000
    return max(scores, key=scores.__getitem__)


def far_from(known: Classifier, pile: SmoothedCorpus, points: Floats, seed: int) -> np.ndarray:
    """Which rows lie in a small cell that no known class explains.

    No known row would pass for a member of it, and its nearest class is no nearer than the
    second nearest is to most other cells.
    """
    cells = k_means(points, int(np.clip(len(points) // 20, 2, 300)), seed)
    centres, own = unit(sums_by(cells, pile.vectors)), centrality(pile.vectors, cells)
    fringes = [np.quantile(own[cells == cell], 0.1) for cell in range(len(centres))]
    to_classes = nearest(centres, known.directions.numpy(), 2)[0]
    to_rows = nearest(centres, known.anchors.numpy(), 1)[0]
    is_held = np.maximum(to_classes[:, 0], to_rows[:, 0]) >= fringes
    limit = np.quantile(to_classes[is_held, -1], 0.75) if is_held.any() else 1
    return (~is_held & (to_classes[:, 0] < limit))[cells]


def grouped(points: Floats, is_new: np.ndarray, count: int, seed: int) -> Rows:
    """New rows get their share of the groups to themselves."""
    if count == 1 or is_new.all() or not is_new.any():
        return k_means(points, count, seed, starts=8)
    share = int(np.clip(round(count * is_new.mean()), 1, count - 1))
    groups = np.zeros(len(points), np.int64)
    groups[is_new] = k_means(points[is_new], share, seed, starts=8)
    groups[~is_new] = groups.max() + 1 + k_means(points[~is_new], count - share, seed, starts=8)
    return groups


def worth_labelling(
    pile: SmoothedCorpus,
    points: Floats,
    is_free: np.ndarray,
    count: int,
    known: Classifier | None,
    seed: int,
) -> Rows:
    """The most central free row of each of `count` cells, the cell that matters most first.

    Where some rows are known there are more cells, and those count that are in doubt and hold
    few of the known rows.
    """
    free = np.flatnonzero(is_free)
    if not 0 < count < len(free):
        return free[:count]
    if known is None:
        cells = k_means(points, count, seed)
        worth = np.bincount(cells).astype(float)
    else:
        cells = k_means(points, round(1.3 * (count + min(len(known.anchors), 4 * count))), seed)
        homes = cells[nearest(known.anchors.numpy(), pile.vectors, 1)[1][:, 0]]
        doubt = np.bincount(cells, 1 - known.scores(pile.vectors).max(1))
        worth = doubt / (1 + np.bincount(homes, minlength=len(doubt)))
    ranked = free[np.lexsort((-centrality(pile.centred, cells)[free], -worth[cells[free]]))]
    is_first = np.zeros(len(ranked), bool)
    is_first[np.unique(cells[ranked], return_index=True)[1]] = True
    return np.append(ranked[is_first], ranked[~is_first])[:count]  # cells may be too few


def sheet_of(
    options: Options, pile: SmoothedCorpus, points: Floats, rows: Rows, known: Classifier | None
) -> dict[int, str]:
    """The rows to label, and their purposes. `rows` has each unlabelled one, once for each copy."""
    is_free = np.isin(np.arange(len(points)), rows)
    if known:  # a stored classifier holds its rows' vectors only
        is_free &= nearest(pile.vectors, known.anchors.numpy(), 1)[0][:, 0] < 1 - 2e-6
    # The check rows are drawn first, so that the choice of the others cannot bias them.
    drawn = list(
        dict.fromkeys(np.random.default_rng(options.seed).permutation(rows[is_free[rows]]))
    )
    room = max(len(drawn) - options.num_to_label, len(drawn) // 3)  # a small corpus is shared out
    to_check = drawn[: min(options.num_to_check, room)]
    is_free[to_check] = False
    to_fit = worth_labelling(pile, points, is_free, options.num_to_label, known, options.seed)
    return dict.fromkeys(to_fit, "fit") | dict.fromkeys(to_check, "check")


def map_of(points: Floats, seed: int) -> Floats:
    """t-SNE places some landmarks, and each row goes between those that are nearest to it."""
    landmarks = points[sample(len(points), LANDMARKS)]
    if len(np.unique(landmarks, axis=0)) < 5:
        return points[:, [-1, 0]]
    tsne = TSNE(perplexity=min(30, len(landmarks) / 4), max_iter=500, random_state=seed)
    with threadpool_limits(1, "openmp"):
        places = tsne.fit_transform(landmarks)
    cosines, near = nearest(points, landmarks, 4)
    spread, weights = places.std(), np.exp(20 * (cosines - cosines[:, :1]))
    weights *= np.linalg.norm(places[near] - places[near[:, :1]], axis=2) < spread / 4  # not afar
    between = (weights[..., None] * places[near]).sum(1) / weights.sum(1, keepdims=True)
    return between / spread + np.random.default_rng(seed).normal(0, 0.012, between.shape)


def names_of(groups: list[list[str]]) -> list[str]:
    """Each group's most telling words, by class-based TF-IDF. An image's are in its path."""

    def words(text: str) -> set[str]:
        return {a or b for a, b in WORD.findall(text[:2000].casefold())} - FILLERS

    shares = []
    for texts in groups:
        some = [texts[row] for row in sample(len(texts), 300)]
        counts = Counter(word for text in some for word in words(text))
        shares.append({word: count / len(some) for word, count in counts.items()})
    totals = Counter[str]()
    for own in shares:
        totals.update(own)
    names = []
    for number, own in enumerate(shares, 1):
        weights = {w: s * np.log(s * max(len(groups), 2) / totals[w]) for w, s in own.items()}
        telling = sorted((w for w in own if weights[w] > 0.02), key=lambda w: (-weights[w], w))[:20]
        forms = {word[:5].removesuffix("s"): word for word in reversed(telling)}  # card, not cards
        best = [word for word in telling if word in forms.values()][:4]
        names.append(", ".join(best) or f"group {number}")
    return names


def what_is_known(options: Options, embedder: Embedder) -> tuple[Classifier, set[bytes]]:
    """A classifier of the labels so far, and the keys of their rows."""
    items, vectors = load_labelled(options, embedder)
    if not items:
        raise UserError(
            f"--labels_file: no row of {options.labels_file} has a label. Fill some in."
        )
    labels, classes = np.unique([item.label for item in items], return_inverse=True)
    known = Classifier.fit(labels.tolist(), vectors, one_hot(classes, len(labels)))
    return known, set(map(embedder.key, items))


def explore(options: Options, device: torch.device) -> None:
    embedder, known = load_models(options, device, "classify", options.classifier)
    if known and known.version == 1:
        raise UserError("--classifier is of an older format, without examples. Give --labels_file.")
    known, done = what_is_known(options, embedder) if options.labels_file else (known, set())
    inputs = list(embedder.inputs(options.input, "--input", options.text_column, options.id_column))
    items, vectors = embedder.encode(inputs)
    if not items:
        raise UserError("--input holds nothing that can be explored. Check the path.")

    # Only the first of a row's copies takes part. The others share its group and its place.
    firsts = first_duplicates(embedder, items, vectors)
    originals, stand_in = np.unique(firsts, return_inverse=True)
    vectors = vectors[originals]
    pile, seed = SmoothedCorpus(vectors, options.num_groups or 10), options.seed
    points = main_axes(pile.smooth)
    del pile.smooth  # as large as the vectors

    is_new = far_from(known, pile, points, seed) if known else np.zeros(len(points), bool)
    groups = grouped(points, is_new, options.num_groups or number_of_groups(points, seed), seed)
    groups = np.argsort(-np.bincount(groups[stand_in]), kind="stable").argsort()[groups]  # by size
    typical = np.argsort(-centrality(pile.centred, groups), kind="stable")
    members = [typical[groups[typical] == group] for group in range(groups.max() + 1)]
    names = names_of([[items[row].content for row in originals[own]] for own in members])
    are_new = [bool(is_new[own].all()) for own in members] if known else None

    is_done = np.array([bool(done) and embedder.key(item) in done for item in items])
    sheet = sheet_of(options, pile, points, stand_in[~np.isin(stand_in, stand_in[is_done])], known)
    company = np.einsum("ij,ij->i", vectors, vectors[pile.neighbors[:, -1]])
    findings = Findings(
        items=items,
        groups=groups[stand_in],
        places=map_of(points, seed)[stand_in],
        firsts=firsts,
        members=[originals[own] for own in members],
        names=names,
        are_new=are_new,
        outliers=originals[np.argsort(company, kind="stable")[: min(30, len(points) // 10)]],
        sheet={originals[row]: purpose for row, purpose in sheet.items()},
    )
    news = f" ({sum(are_new):,} new)" if are_new else ""
    copies = len(items) - len(originals)
    say(f"{len(items):,} rows in {len(names):,} groups{news}; {copies:,} repeat an earlier row.")
    write_findings(Path(options.output_dir), findings, inputs, embedder)


if __name__ == "__main__":
    with pt.launch_job(num_threads=OPTIONS.num_threads) as accelerator:
        explore(OPTIONS, accelerator.device)
