"""COIL's score, touching only the pairs of tokens that have the same id."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from byolkit.core.pt.collectives import gather_with_gradients
from byolkit.core.pt.devices import to_device
from byolkit.core.runs.processes import Processes
from byolkit.retrieval.inputs import Encoded, Terms
from byolkit.retrieval.word_pieces import Words


@dataclass
class Matches:
    """Each pair of a query token and a passage token of the same id.

    A slot is one query token's pairs with one passage. A cell is one query and one passage.
    """

    query_tokens: Tensor  # (pairs,) rows of `queries.tokens`
    passage_tokens: Tensor  # (pairs,) rows of `passages.tokens`
    slots: Tensor  # (pairs,)
    cells: Tensor  # (slots,)
    shape: tuple[int, int]

    def best(self, values: Tensor) -> Tensor:
        """For each slot, the largest of its pairs' values, floored at 0."""
        return values.new_zeros(len(self.cells)).scatter_reduce(0, self.slots, values, "amax")

    def total(self, values: Tensor) -> Tensor:
        """The sum of the slots' values for each query and passage: (queries, passages)."""
        sums = values.new_zeros(self.shape[0] * self.shape[1])
        return sums.index_add(0, self.cells, values).view(self.shape)


def equal_tokens(queries: Encoded, passages: Encoded) -> Matches:
    """Find every pair of equal tokens, by a sort and a join on the host."""
    query_terms, passage_terms = queries.terms, passages.terms
    by_id = np.argsort(passage_terms.ids, kind="stable")  # within an id, passage by passage
    sorted_ids = passage_terms.ids[by_id]
    firsts = np.searchsorted(sorted_ids, query_terms.ids, "left")
    counts = np.searchsorted(sorted_ids, query_terms.ids, "right") - firsts
    query_tokens = np.repeat(np.arange(len(query_terms.ids)), counts)
    shifts = np.repeat(firsts - (np.cumsum(counts) - counts), counts)
    passage_tokens = by_id[np.arange(len(query_tokens)) + shifts]

    owners = passage_terms.owners[passage_tokens]
    opens_slot = np.diff(query_tokens * passage_terms.texts + owners, prepend=-1) != 0
    indices = {
        "query_tokens": query_tokens,
        "passage_tokens": passage_tokens,
        "slots": np.cumsum(opens_slot) - 1,
        "cells": (query_terms.owners[query_tokens] * passage_terms.texts + owners)[opens_slot],
    }
    tensors = {name: torch.from_numpy(array) for name, array in indices.items()}
    shape = query_terms.texts, passage_terms.texts
    return Matches(**to_device(tensors, queries.tokens.device), shape=shape)


def bm25_scores(queries: Encoded, passages: Encoded) -> Tensor | float:
    """The normalised BM25 times `--bm25_weight`: (queries, passages). It has nothing to learn."""
    query_words, passage_words = queries.terms.words, passages.terms.words
    if query_words is None or passage_words is None:
        return 0.0
    common_ids = np.intersect1d(query_words.ids, passage_words.ids)

    def dense(words: Words, texts: int) -> NDArray[np.float32]:
        weights = np.zeros((texts, len(common_ids)), np.float32)
        kept = np.isin(words.ids, common_ids)
        weights[words.owners[kept], common_ids.searchsorted(words.ids[kept])] = words.values[kept]
        return weights

    scores = dense(query_words, queries.terms.texts) @ dense(passage_words, passages.terms.texts).T
    return to_device(torch.from_numpy(scores), queries.pooled.device)


def coil_score(queries: Encoded, passages: Encoded) -> Tensor:
    """The score that an index reproduces: (queries, passages)."""
    matches = equal_tokens(queries, passages)
    products = queries.tokens[matches.query_tokens] * passages.tokens[matches.passage_tokens]
    token_scores = matches.total(matches.best(products.sum(1)))
    return token_scores + queries.pooled @ passages.pooled.T + bm25_scores(queries, passages)


def join(parts: Sequence[Encoded], processes: Processes | None = None) -> Encoded:
    """Concatenate the parts; with `processes`, those of all processes, with their gradients."""
    terms = _joined_terms([part.terms for part in parts])
    tokens = torch.cat([part.tokens for part in parts])
    pooled = torch.cat([part.pooled for part in parts])
    if processes is None or processes.count == 1:
        return Encoded(terms, tokens, pooled)
    all_terms = processes.gather(terms)
    sizes = [len(part.ids) for part in all_terms]
    if tokens.shape[1] and max(sizes):
        padded = gather_with_gradients(functional.pad(tokens, (0, 0, 0, max(sizes) - len(tokens))))
        blocks = padded.chunk(processes.count)
        tokens = torch.cat([block[:size] for block, size in zip(blocks, sizes, strict=True)])
    pooled = gather_with_gradients(pooled) if pooled.shape[1] else pooled.repeat(processes.count, 1)
    return Encoded(_joined_terms(all_terms), tokens, pooled)


def _joined_terms(parts: Sequence[Terms]) -> Terms:
    firsts = np.cumsum([0, *(part.texts for part in parts)])
    owners = [part.owners + first for part, first in zip(parts, firsts, strict=False)]
    bags = [
        part.words._replace(owners=part.words.owners + first)
        for part, first in zip(parts, firsts, strict=False)
        if part.words
    ]
    words = Words(*map(np.concatenate, zip(*bags, strict=True))) if bags else None
    ids = np.concatenate([part.ids for part in parts])
    return Terms(ids, np.concatenate(owners), int(firsts[-1]), words)
