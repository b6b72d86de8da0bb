"""The script's fast step against the plain one."""

import pickle
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from support.models import save_tiny_model, sentences, tiny_tokenizer
from support.scripts import TEXT, flags, import_script, reset_accelerate
from support.text import plain_loss
from torch.nn.functional import normalize

from byolkit import update_ema
from byolkit.core import pt
from byolkit.core.data.examples import ExampleList
from byolkit.core.data.randomness import mix
from byolkit.core.options import fill, parse_options
from byolkit.jobs.text.recipes import with_recipe
from byolkit.text.corpus import CorpusStats
from byolkit.text.encoder import load_encoder
from byolkit.text.masking import Masker

script = import_script(TEXT)
TOKENIZER = tiny_tokenizer()


@pytest.fixture
def accelerator():
    reset_accelerate()
    yield Accelerator(cpu=True)
    reset_accelerate()


class Built(NamedTuple):
    online: object
    method: object
    make_batch: object
    options: object


def build(accelerator, examples=(), kind="roberta", fixed_length=None, dropout=0.0, **settings):
    """The script's own set-up, on a tiny model and these training examples."""
    heads = {"head_hidden_size": 16, "projection_size": 8, "num_neighbors": 0}
    settings = ({} if settings.get("num_neighbors") else heads) | settings
    settings = {"contrastive_weight": 10, "pooling": "mean", "byol_weight": 1} | settings
    save_tiny_model("base", kind, dropout)
    base_model = load_encoder(
        "base", max_seq_length=fixed_length, pooling=settings["pooling"], is_padded=fixed_length
    )
    options = parse_options(script.Options, flags(settings | {"per_device_eval_batch_size": 7}))
    options = fill(options, **base_model.settings, mlm_weight=1.0)
    options = with_recipe(options, base_model, CorpusStats(max(1, len(examples)), 10), 1)
    data = SimpleNamespace(train=ExampleList(examples, ""))
    online, method, make_batch = script.build(base_model, data, options, accelerator)
    for target in script.modules_of(method):
        for weight in target.parameters():
            weight += 0.05 * torch.randn_like(weight)  # it differs, as it does after a few steps
    method.before_first_step()
    return Built(online, method, make_batch, options)


def fast_loss(examples, seeds, parts, built, accelerator):
    size = len(examples) // parts
    batches = [
        built.make_batch(examples[i : i + size], seeds[i : i + size])
        for i in range(0, len(examples), size)
    ]
    batches = pt.MicroBatches(send_to_device(batches, accelerator.device))
    losses = []
    run = SimpleNamespace(step=1, add_up=lambda **parts: losses.append(parts.get("loss", 0)))
    script.backward_pass(batches, built.online, built.method, built.options, accelerator, run)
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
    online, method, _, options = built = build(accelerator, kind=kind, **settings)
    texts = sentences(6) + sentences(1, 1, 9, 9) + sentences(1, 2, 99, 99)
    examples = examples_of(texts, sentences(8, seed=3) if pairs else None)
    seeds = mix(np.arange(8))
    loss = fast_loss(examples, seeds, parts, built, accelerator)
    fast = gradients(online)

    masked, masks = Masker(TOKENIZER, 0.15)([example["first"] for example in examples], seeds)
    labels = [[-100] * len(ids) for ids in masked]
    for text, offset, label in zip(*(part.tolist() for part in masks[:3]), strict=True):
        labels[text][offset] = label
    clean = [example["second"] or example["first"] for example in examples]
    target = method.state.get("target")
    expected = plain_loss(online, target, masked, clean, labels, options)
    expected.backward()

    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(fast, gradients(online), atol=2e-5, rtol=1e-4)
    assert not target or all(weight.grad is None for weight in target.parameters())


def test_cached_embeddings_have_the_dropout_of_the_forward_that_follows(accelerator):
    built = build(accelerator, dropout=0.3)
    seen = []
    built.online.register_forward_hook(lambda _, inputs, outputs: seen.append(outputs[1]))
    fast_loss(examples_of(sentences(8)), mix(np.arange(8)), 2, built, accelerator)
    torch.testing.assert_close(seen[:2], seen[2:], rtol=0, atol=0)


def test_the_head_runs_on_masked_positions_alone_and_each_encoder_once(accelerator):
    online, method, _, _ = built = build(accelerator)
    target, calls = method.target, []
    for name, module in [
        ("head", online.masked_lm.lm_head),
        ("online", online.encoder),
        ("target", target.encoder),
    ]:
        module.register_forward_hook(
            lambda _, inputs, output, name=name: calls.append((name, inputs))
        )
    fast_loss(examples_of(sentences(4, 0, 20, 20)), mix(np.arange(4)), 1, built, accelerator)
    assert [name for name, _ in calls] == ["target", "online", "head"]
    assert calls[2][1][0].shape == (1, 4 * 3, 16)
    assert not any("lm_head" in name for name in target.state_dict())


@pytest.mark.parametrize("parts", [1, 4])
def test_the_neighbour_loss_and_its_gradient_equal_the_formulas(parts, accelerator):
    settings = {"num_neighbors": 5, "contrastive_weight": 0, "mlm_weight": 0}
    settings |= {"bank_whitening": 0, "bank_word_weight": 0, "mlm_probability": 1e-9}
    settings |= {"pull_weight": 3}
    texts = sentences(30, 0, 6, 20)
    examples = examples_of(texts)
    online, method, _, options = built = build(accelerator, examples, **settings)
    target = method.target
    loss = fast_loss(examples[:8], mix(np.arange(8)), parts, built, accelerator)
    fast = gradients(online)

    def embedded(encoder, texts):
        rows = [encoder(**TOKENIZER(text, return_tensors="pt"))[0][0].mean(0) for text in texts]
        return normalize(torch.stack(rows))

    rows = embedded(target.encoder, texts)
    rows = normalize(rows - rows.mean(0))
    expected, weights = 0, torch.tensor([rank**-0.7 for rank in range(1, 6)])
    for own, embedding in enumerate(embedded(online.encoder, texts[:8])):
        nearest = (rows @ rows[own]).argsort(descending=True)[:5]
        assert nearest[0] == own
        negative_log_probabilities = (
            -(rows @ embedding / options.neighbor_temperature).softmax(0).log()
        )
        expected += negative_log_probabilities[nearest] @ weights / weights.sum() / 8
        expected += 3 * (1 - rows[own] @ embedding) / 8
    expected.backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(fast, gradients(online), atol=2e-5, rtol=1e-3)


def test_a_long_text_gives_two_crops_and_one_row(accelerator):
    settings = {"num_neighbors": 2, "mlm_weight": 0, "mlm_probability": 1e-9, "crop_length": 9}
    examples = examples_of([" ".join(f"w{number}" for number in range(100))] * 6)
    _, method, make_batch, _ = build(accelerator, examples, contrastive_weight=0, **settings)
    batch = make_batch(examples, mix(np.arange(6)))
    views = [
        texts.input_ids.flatten()[texts.starts[:, None] + torch.arange(1, 10)]
        for texts in (batch.texts, batch.queries.texts)
    ]
    assert batch.texts.lengths.tolist() == batch.queries.texts.lengths.tolist() == [11] * 6
    assert all((view.diff() == 1).all() for view in views)  # unbroken stretches
    assert len(torch.cat(views)[:, 0].unique()) > 8
    assert (len(method.bank.vectors), len(batch.queries.keys.unique())) == (1, 1)


def test_a_smoothed_bank_has_the_target_encode_only_texts_without_a_row(accelerator):
    examples, seeds = examples_of(sentences(12)), mix(np.arange(8))
    settings = {"num_neighbors": 3, "recipe": "sentences", "contrastive_weight": 0}
    _, method, _, _ = built = build(accelerator, examples[:8], crop_length=5, **settings)
    calls, before = [], method.bank.vectors.clone()
    method.target.register_forward_hook(lambda *_: calls.append(1))
    fast_loss(examples[:8], seeds, 2, built, accelerator)
    assert not calls
    whole = fast_loss(examples[4:], seeds, 1, built, accelerator)
    assert len(calls) == 1
    torch.testing.assert_close(fast_loss(examples[4:], seeds, 2, built, accelerator), whole)
    assert torch.equal(method.bank.vectors, before)


@pytest.mark.parametrize("recipe", ["masked_lm", "sentences"])
def test_a_step_with_neighbours_on_the_meta_device_reads_no_value(recipe, accelerator):
    examples = examples_of(sentences(8))
    online, method, _, _ = built = build(accelerator, examples[2:], num_neighbors=3, recipe=recipe)
    state = method.bank.state_dict()
    accelerator.state.device = torch.device("meta")
    online.to("meta")
    method.target.to("meta")
    method.bank._device = accelerator.device
    method.bank.load_state_dict(state)
    assert fast_loss(examples, mix(np.arange(8)), 2, built, accelerator).is_meta


@pytest.mark.parametrize("kind", ["roberta", "bert", "distilbert", "modernbert"])
def test_a_step_on_the_meta_device_reads_no_value_and_mixes_no_devices(kind, accelerator):
    """A meta tensor has no values, so any hidden sync raises, as does a stray CPU tensor."""
    online, method, _, options = built = build(accelerator, kind=kind, head_norm="batch")
    target = method.target
    accelerator.state.device = torch.device("meta")
    online.to("meta"), target.to("meta")
    optimizer = pt.adamw(online, options)
    state = pt.TrainingState(accelerator, exported=online.masked_lm, online=online, target=target)
    state.snapshot()
    examples, seeds = examples_of(sentences(8)), mix(np.arange(8))
    loss = fast_loss(examples, seeds, 2, built, accelerator)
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


def test_a_stored_smoothed_bank_encodes_texts_that_it_was_not_filled_with(accelerator):
    old, new = examples_of(sentences(8)), examples_of(sentences(8, seed=1))
    settings = {"num_neighbors": 3, "recipe": "sentences"}
    trained = build(accelerator, old, **settings).method
    _, scoring, make_batch, _ = build(accelerator, new, **settings)
    scoring.bank.load_state_dict(trained.bank.state_dict())
    batch = make_batch(new, mix(np.arange(8)))
    entries = scoring.bank.look_up(batch.queries, scoring.target)
    torch.testing.assert_close(entries.embeddings, scoring.target(batch.texts)[8:])


@pytest.mark.parametrize("settings", [{}, {"num_neighbors": 3, "recipe": "sentences"}])
def test_the_batch_maker_reaches_a_spawned_worker_without_any_weights(settings, accelerator):
    examples = examples_of(sentences(8))
    make_batch = build(accelerator, examples, **settings).make_batch
    pickled = pickle.dumps(make_batch)
    assert b"_rebuild_tensor" not in pickled
    seeds = mix(np.arange(8))
    copied = pickle.loads(pickled)(examples, seeds)
    torch.testing.assert_close(copied.texts, make_batch(examples, seeds).texts)
