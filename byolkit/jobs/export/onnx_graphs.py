"""What an ONNX file computes, as torch modules that are only there to be exported.

Each graph gives the vectors of embed.py, and with a classifier the scores of classify.py. Where
those scripts give a text no vector or no score, the graph gives zeros.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from byolkit.embedding.classifier import Classifier
from byolkit.embedding.embedders import ImageEmbedder, StaticEmbedder, TextEmbedder


class Graph(nn.Module):
    """The part that all kinds of model share, after their vectors."""

    def __init__(self, classifier: Classifier | None, normalizes: bool) -> None:
        super().__init__()
        self.classifier = classifier
        self._normalizes = normalizes

    def outputs(self, embedding: Tensor, classified: Tensor, is_scored: Tensor) -> list[Tensor]:
        """`classified` are the vectors for the classifier. `is_scored` has the shape (batch, 1)."""
        outputs = [normalize(embedding) if self._normalizes else embedding]
        if self.classifier:
            outputs.append(self.classifier(classified) * is_scored)
        return outputs


class ImageGraph(Graph):
    """It takes RGB from 0 to 1, and subtracts the mean itself."""

    def __init__(
        self, embedder: ImageEmbedder, classifier: Classifier | None, normalizes: bool
    ) -> None:
        super().__init__(classifier, normalizes)
        settings = embedder.encoder.settings
        self.backbone = embedder.encoder.backbone.to(memory_format=torch.contiguous_format)
        self.mean = torch.tensor(settings.image_mean)[:, None, None]
        self.std = torch.tensor(settings.image_std)[:, None, None]

    def forward(self, pixel_values: Tensor) -> list[Tensor]:
        vectors = self.backbone((pixel_values - self.mean) / self.std)
        return self.outputs(vectors, vectors, _is_not_zero(vectors))


class StaticGraph(Graph):
    def __init__(
        self, embedder: StaticEmbedder, classifier: Classifier | None, normalizes: bool
    ) -> None:
        super().__init__(classifier, normalizes)
        self.encoder = embedder.encoder
        self.votes = torch.from_numpy(embedder.token_votes)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> list[Tensor]:
        vectors = self.encoder(input_ids, attention_mask)
        is_readable = _is_readable(self.votes, input_ids, attention_mask)
        return self.outputs(vectors, vectors, is_readable & _is_not_zero(vectors))


class TransformerGraph(Graph):
    """A row of ids is a prefix with any prompt, the text's tokens, a suffix, and then padding."""

    def __init__(
        self, embedder: TextEmbedder, classifier: Classifier | None, normalizes: bool
    ) -> None:
        super().__init__(classifier, normalizes)
        self.transformer = embedder.network
        self.pooler = embedder.encoder.pooler
        votes = embedder.token_votes if classifier else None
        self.votes = None if votes is None else torch.from_numpy(votes)
        self._reads_whole_texts = embedder.usage.whole_texts
        tokenize = embedder.encoder.tokenize
        self._prefix_length = len(tokenize.prefix)
        self._frame_length = len(tokenize.prefix) + len(tokenize.suffix)
        self._room = tokenize.room  # for the text's tokens, in one window

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> list[Tensor]:
        num_tokens = attention_mask.sum(1, keepdim=True) - self._frame_length
        if self._reads_whole_texts:
            vectors, classified = self._in_windows(input_ids, num_tokens)
        else:
            vectors = classified = self._embed(input_ids, attention_mask)
        has_tokens = is_scored = num_tokens > 0
        if self.votes is not None:
            is_text = attention_mask * (torch.arange(input_ids.shape[1]) >= self._prefix_length)
            is_scored = has_tokens & _is_readable(self.votes, input_ids, is_text)
        return self.outputs(torch.where(has_tokens, vectors, 0), classified, is_scored)

    def _embed(self, ids: Tensor, mask: Tensor) -> Tensor:
        states = self.transformer(input_ids=ids, attention_mask=mask)[0]
        return self.pooler.finished(self.pooler.padded(states, mask.sum(1)))

    def _in_windows(self, ids: Tensor, num_tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each text's first window's vector, and the sum over its windows, weighted by tokens.

        A window is the text's prefix and suffix around the next `room` of its tokens.
        """
        room = self._room
        starts = torch.arange(0, ids.shape[1], room)
        # For each window of the batch: its text's row, and its number within that text.
        rows, numbers = ((starts < num_tokens) | (starts == 0)).nonzero().unbind(1)
        torch._check(rows.shape[0] > 1)  # for the tracer, which treats one row apart
        start = starts[numbers, None]
        size = (num_tokens[rows] - start).clamp(0, room)

        # Each column of a window is copied from so many columns later in its text's row.
        columns = torch.arange(torch.sym_min(ids.shape[1], room + self._frame_length))[None]
        shift_before_suffix = start * (columns >= self._prefix_length)
        shift_of_suffix = num_tokens[rows] - size
        is_before_suffix = columns < self._prefix_length + size
        shift = torch.where(is_before_suffix, shift_before_suffix, shift_of_suffix)
        sources = (columns + shift).clamp(0, ids.shape[1] - 1)
        mask = (columns < self._frame_length + size).long()
        vectors = self._embed(ids[rows[:, None], sources], mask)
        vectors = torch.where(size > 0, vectors, 0)  # some poolings give NaN for an empty text

        has_window = torch.arange(ids.shape[0])[:, None] == rows  # (texts, windows)
        firsts = (has_window & (numbers == 0)).float() @ vectors
        return firsts, has_window.float() @ (size * normalize(vectors))


def _is_readable(votes: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
    """As `Embedder.can_read`."""
    return (votes[ids].long() * mask).sum(1, keepdim=True) >= 0


def _is_not_zero(vectors: Tensor) -> Tensor:
    return vectors.abs().sum(1, keepdim=True) > 0
