"""The script's fast step against the plain one."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from support.models import sentences, tiny_masked_lm, tiny_tokenizer
from support.scripts import TEXT, import_script, reset_accelerate
from support.text import plain_loss

from byolkit import pt, update_ema
from byolkit.pt.encoders import Packer
from byolkit.pt.loaders import MicroBatches
from byolkit.randomness import mix
from byolkit.text import Masker, WordNoise

script = import_script(TEXT)
TOKENIZER = tiny_tokenizer()


@pytest.fixture
def accelerator():
    reset_accelerate()
    yield Accelerator(cpu=True)
    reset_accelerate()


def build(kind="roberta", fixed_length=None, **settings):
    settings = {"contrastive_weight": 10} | settings
    options = script.Options(head_hidden_size=16, projection_size=8, **settings)
    online = script.Online(tiny_masked_lm(kind, dropout=0.0), options)
    target = script.Target(online)
    for weight in target.parameters():  # a target that differs, as it does after a few steps
        weight += 0.05 * torch.randn_like(weight)
    packer = Packer.for_encoder(online.encoder, 1, fixed_width=fixed_length)
    return options, online, target, Masker(TOKENIZER, 0.15, fixed_length), packer


def fast_loss(examples, seeds, parts, options, online, target, masker, packer, accelerator):
    size = len(examples) // parts
    two_views = options.byol_weight > 0 or options.contrastive_weight > 0
    parts_of_a_batch = masker, WordNoise(None, 0, ()), packer, two_views
    batches = MicroBatches(
        script.make_batch(examples[i : i + size], seeds[i : i + size], *parts_of_a_batch)
        for i in range(0, len(examples), size)
    )
    batches = MicroBatches(send_to_device(list(batches), accelerator.device))
    losses = []
    run = SimpleNamespace(measure=lambda **parts: losses.append(parts.get("loss", 0)))
    target = target if options.byol_weight else None
    script.backward_pass(batches, online, target, accelerator, run, options)
    return sum(losses)


def examples_of(first, second=None):
    ids = [
        TOKENIZER(texts)["input_ids"] if texts else [None] * len(first) for texts in (first, second)
    ]
    return [{"first": a, "second": b} for a, b in zip(*ids, strict=True)]


def gradients(model):
    found = {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}
    model.zero_grad()
    return found


@pytest.mark.parametrize(
    ("kind", "parts", "pairs", "settings"),
    [
        *(
            (kind, 1, False, {})
            for kind in ("roberta", "bert", "distilbert", "xlm-roberta", "modernbert")
        ),
        ("roberta", 1, True, {"pooling": "first", "byol_weight": 0.3}),
        ("roberta", 1, True, {"head_norm": "batch"}),
        ("roberta", 1, False, {"fixed_length": 110}),
        ("roberta", 1, True, {"contrastive_weight": 0}),
        ("roberta", 2, True, {"head_norm": "layer"}),
        ("roberta", 8, False, {"head_norm": "layer"}),
        ("roberta", 8, False, {"byol_weight": 0, "contrastive_weight": 0}),
        ("roberta", 4, False, {"byol_weight": 0}),
    ],
)
def test_loss_and_gradients_equal_the_plain_steps(kind, parts, pairs, settings, accelerator):
    options, online, target, _, _ = built = build(kind, **settings)
    texts = sentences(6) + sentences(1, 1, 9, 9) + sentences(1, 2, 99, 99)
    examples = examples_of(texts, sentences(8, seed=3) if pairs else None)
    seeds = mix(np.arange(8))
    loss = fast_loss(examples, seeds, parts, *built, accelerator)
    fast = gradients(online)

    masked, masks = Masker(TOKENIZER, 0.15)([example["first"] for example in examples], seeds)
    labels = [[-100] * len(ids) for ids in masked]
    for text, offset, label in zip(*(part.tolist() for part in masks[:3]), strict=True):
        labels[text][offset] = label
    clean = [example["second"] or example["first"] for example in examples]
    expected = plain_loss(
        online, target, masked, clean, labels, options.byol_weight, options.contrastive_weight
    )
    expected.backward()

    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(fast, gradients(online), atol=2e-5, rtol=1e-4)
    assert all(weight.grad is None for weight in target.parameters())


def test_cached_embeddings_have_the_dropout_of_the_forward_that_follows(accelerator):
    options, _, target, masker, packer = build()
    online, seen = script.Online(tiny_masked_lm("roberta", dropout=0.3).train(), options), []
    online.register_forward_hook(lambda _, inputs, outputs: seen.append(outputs[1]))
    parts = options, online, target, masker, packer, accelerator
    fast_loss(examples_of(sentences(8)), mix(np.arange(8)), 2, *parts)
    torch.testing.assert_close(seen[:2], seen[2:], rtol=0, atol=0)


def test_the_head_runs_on_masked_positions_alone_and_each_encoder_once(accelerator):
    _, online, target, _, _ = built = build()
    calls = []
    for name, module in [
        ("head", online.masked_lm.lm_head),
        ("online", online.encoder),
        ("target", target.encoder),
    ]:
        module.register_forward_hook(
            lambda _, inputs, output, name=name: calls.append((name, inputs))
        )
    fast_loss(examples_of(sentences(4, 0, 20, 20)), mix(np.arange(4)), 1, *built, accelerator)
    assert [name for name, _ in calls] == ["online", "head", "target"]
    assert calls[1][1][0].shape == (1, 4 * 3, 16)
    assert not any("lm_head" in name for name in target.state_dict())


@pytest.mark.parametrize("kind", ["roberta", "bert", "distilbert", "modernbert"])
def test_a_step_on_the_meta_device_reads_no_value_and_mixes_no_devices(kind, accelerator):
    """A meta tensor has no values, so any hidden sync raises, as does a stray CPU tensor."""
    options, online, target, *rest = build(kind, head_norm="batch")
    accelerator.state.device = torch.device("meta")
    online.to("meta"), target.to("meta")
    optimizer = pt.adamw(online, options)
    state = pt.TrainingState(accelerator, exported=online.masked_lm, online=online, target=target)
    state.mark()
    examples, seeds = examples_of(sentences(8)), mix(np.arange(8))
    loss = fast_loss(examples, seeds, 2, options, online, target, *rest, accelerator)
    norm = pt.clip_gradients(accelerator, online, 1.0)
    optimizer.step()
    update_ema(target, online, decay=0.9)
    assert loss.is_meta
    assert norm.is_meta


def test_masks_follow_berts_recipe_and_the_seed_alone():
    sequences = TOKENIZER(sentences(3000, 0, 20, 40))["input_ids"]
    masker, seeds = Masker(TOKENIZER, 0.15), mix(np.arange(3000))
    masked, (texts, offsets, labels, counts) = masker(sequences, seeds)
    places = list(zip(texts.tolist(), offsets.tolist(), strict=True))
    now = np.array([masked[text][offset] for text, offset in places])
    assert labels.tolist() == [sequences[text][offset] for text, offset in places]
    assert labels.min() >= 5  # never a special token
    assert int(counts.sum()) / sum(len(ids) - 2 for ids in sequences) == pytest.approx(
        0.15, abs=0.002
    )
    assert (now == 4).mean() == pytest.approx(0.8, abs=0.015)
    assert (now == labels.numpy()).mean() == pytest.approx(0.1, abs=0.015)
    assert now.min() == 4
    for text, offset in places:
        masked[text][offset] = sequences[text][offset]
    assert masked == sequences
    assert masker(sequences[7:9], seeds[7:9])[0] == masker(sequences, seeds)[0][7:9]
    assert masker(sequences[7:9], seeds[:2])[0] != masker(sequences, seeds)[0][7:9]


def test_a_one_word_text_is_masked_and_one_without_words_is_not():
    _, masks = Masker(TOKENIZER, 0.15)([[0, 9, 2], [0, 3, 2]], mix([0, 1]))
    assert masks.counts.tolist() == [1, 0]
