"""The text script at toy size, and the plain step that it must equal."""

import random

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence


def toy_options(model, corpus, **changes):
    two_views = {"num_neighbors": 0, "head_hidden_size": 16, "projection_size": 8}
    return neighbor_options(model, corpus, **two_views) | changes


def neighbor_options(model, corpus, **changes):
    """40 training examples in batches of 6: 7 steps an epoch, the last one filled."""
    return {
        "model_name_or_path": model,
        "train_file": corpus,
        "output_dir": "run",
        "max_steps": 4,
        "per_device_train_batch_size": 6,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "num_threads": 1,
        "report_to": "none",
    } | changes


def topical_rows(count, seed=0, topics=4):
    """Texts and labels. Each topic has its own 15 words, and half of a text is common words."""
    rng = random.Random(seed)
    for row in range(count):
        own = [f"w{60 + 15 * (row % topics) + rng.randrange(15)}" for _ in range(6)]
        words = own + [f"w{rng.randrange(8)}" for _ in range(rng.randint(3, 9))]
        yield " ".join(rng.sample(words, len(words))), f"topic {row % topics}"


def table_of(rows, header="text,label"):
    return "\n".join([header, *map(",".join, rows)]) + "\n"


def plain_loss(online, target, masked, clean, labels, options):
    """Padded batches, a forward for each view and network, and transformers' own masked-LM loss."""

    def padded(sequences, padding):
        return pad_sequence(list(map(torch.tensor, sequences)), True, padding)

    def embed(encoder, sequences):
        ids = padded(sequences, 1)
        mask = (ids != 1).long()
        states = encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        if options.pooling == "first":
            return states[:, 0]
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    ids = padded(masked, 1)
    mlm = online.masked_lm(ids, attention_mask=(ids != 1).long(), labels=padded(labels, -100)).loss
    byol = 0
    for seen, other in ((masked, clean), (clean, masked)) if target else ():
        prediction = online.predictor(online.projector(embed(online.encoder, seen)))
        projection = target.projector(embed(target.encoder, other)).detach()
        byol = byol + (2 - 2 * functional.cosine_similarity(prediction, projection)).mean()
    first, second = embed(online.encoder, masked), embed(online.encoder, clean)
    logits = functional.cosine_similarity(first[:, None], second, dim=2) / 0.05
    contrast = -(logits.log_softmax(0) + logits.log_softmax(1)).diagonal().mean() / 2
    return mlm + options.byol_weight * byol + options.contrastive_weight * contrast
