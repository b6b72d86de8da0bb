import csv
import io
import random
import string
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance
from sklearn.feature_extraction.text import HashingVectorizer
from support.scripts import real_data
from support.tickets import FOOTER, ticket_export

from byolkit.embedding.duplicates import first_duplicates, first_matches
from byolkit.embedding.image_duplicates import ImageComparison
from byolkit.readers.inputs import Input

CANCEL = "I do want to cancel the subscription that I bought last week"
REQUESTS = ["Please close my account.", "Where is my new card?", "I was charged twice."]
REQUESTS += ["Raise my daily limit.", "The app crashes at login.", "Send me a statement."]


def firsts_of(texts):
    """The vectors are of letter sequences, so that similar texts are always candidates."""
    letters = HashingVectorizer(analyzer="char", ngram_range=(1, 2), n_features=256)
    vectors = letters.transform(texts).toarray().astype(np.float32)
    embedder = SimpleNamespace(key=lambda item: item.content)
    return first_duplicates(embedder, [Input("", text) for text in texts], vectors).tolist()


def document(sentences, seed=0):
    rng = random.Random(seed)
    words = ["".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(10 * sentences)]
    return [" ".join(words[start : start + 10]) + "." for start in range(0, len(words), 10)]


ARTICLE = document(40)


def edited(position, *sentences):
    return " ".join([*ARTICLE[:position], *sentences, *ARTICLE[position + 1 :]])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (CANCEL, f"  {CANCEL.upper()}!!"),
        (CANCEL, f"Re: Fwd: [Ticket #48213] {CANCEL}"),
        (CANCEL, f"Hi team, {CANCEL}. Thanks!"),
        (CANCEL, f"{CANCEL}\n\nSent from my iPhone"),
        (f"{CANCEL}\nBest regards,\nAnn Reed\n+44 20 7946", f"{CANCEL}\r\n\r\nThanks,\r\nOmar"),
        (CANCEL, CANCEL.replace("subscription", "subscirption")),
        (CANCEL, CANCEL.replace("cancel", "cancl")),
        ("My top-up didn't work", "my top up didn\u2019t work"),
        ("Order 123456 shipped on 2025-03-01", "Order A7X9K2 shipped on 2025-04-17"),
        ("我的信用卡丢了。", "我的信用卡丢了"),
        (edited(20, ARTICLE[20]), edited(20, *document(1, seed=1))),
        (edited(39, ARTICLE[39]), edited(39, ARTICLE[39], "Read more on our site.")),
        (f"Slimmer console sells. {edited(1)}", f"Slim console sells. {edited(1)}"),
    ],
    ids=lambda text: text[-25:],
)
def test_a_text_that_says_the_same_is_a_duplicate(first, second):
    assert firsts_of([first, *REQUESTS, second]) == [0, 1, 2, 3, 4, 5, 6, 0]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (CANCEL, CANCEL.replace("do", "do not")),
        (CANCEL, CANCEL.replace("do", "don't")),
        (CANCEL, CANCEL.replace("cancel", "renew")),
        ("I am able to log in to my account", "I am unable to log in to my account"),
        ("Ich habe eine Rechnung erhalten", "Ich habe keine Rechnung erhalten"),
        ("我想取消上周购买的订阅服务", "我不想取消上周购买的订阅服务"),
        ("The blue shirt I ordered is too small", "The blue skirt I ordered is too small"),
        ("Move money from savings to checking", "Move money from checking to savings"),
        ("I give this hotel 1 star", "I give this hotel 5 star"),
        ("How to install SQL Server 2005", "How to install SQL Server 2008"),
        ("Where is the RTX3080 driver", "Where is the RTX4090 driver"),
        ("How do I sort a list in C++", "How do I sort a list in C#"),
        ("The parcel came today 👍", "The parcel came today 😡"),
        ("Error 10054", "Error 10061"),
        ("No", "No, thanks"),
        ("???", "..."),
        (CANCEL, f"Forget that, keep it.\n> {CANCEL}"),
        (f"Any news?\n> {CANCEL}", f"Any news?\n> {REQUESTS[1]}"),
        ("It is blocked.\nThanks\nIt works now", "It is blocked.\nThanks\nIt is still broken"),
        (f"Yes.\n> {edited(1)}", f"Maybe.\n> {edited(1)}"),
        (f"{REQUESTS[0]} {edited(1)}", f"Why was my transfer to Spain declined? {edited(1)}"),
        (edited(39, "Who wrote it?"), edited(39, "When was it?")),
        (edited(20, "It is safe."), edited(20, "It is not safe.")),
    ],
    ids=lambda text: text[:25],
)
def test_a_text_that_says_something_else_is_none(first, second):
    assert firsts_of([first, second]) == [0, 1]


@pytest.mark.parametrize("banner", ["", " ".join(document(5))])
@pytest.mark.parametrize("footer", [FOOTER, " ".join(ARTICLE)], ids=["short", "long"])
def test_different_requests_under_one_footer_stay_apart(banner, footer):
    texts = [f"{banner}\n{request}\n{footer}" for request in REQUESTS]
    assert firsts_of([*texts, *document(20, seed=2), texts[2].upper()]) == [*range(26), 2]


@pytest.mark.parametrize(("count", "others"), [(60, 70), (12, 6)])
def test_templated_notices_form_one_set(count, others):
    rng = random.Random(0)
    notices = [
        f"Dear {rng.choice(['Ann', 'Mr. Khan'])}, your order {rng.randrange(10**5, 10**6)} has "
        f"left our warehouse, and arrives in {rng.randrange(2, 9)} days."
        for _ in range(count)
    ]
    assert firsts_of([*notices, *document(others)]) == [0] * count + [*range(count, count + others)]


def test_a_ticket_export_has_no_false_duplicates():
    with real_data("banking77/test.csv").open(newline="", encoding="utf-8") as file:
        requests = [row["text"].strip() for row in csv.DictReader(file)][::3]
    tickets = ticket_export(requests)
    firsts = firsts_of([ticket.body for ticket in tickets])
    flagged = [(tickets[row], tickets[first]) for row, first in enumerate(firsts) if first != row]
    assert np.mean([ticket.request == first.request for ticket, first in flagged]) >= 0.98
    assert len(flagged) >= 0.95 * (len(tickets) - len(requests))


def image_firsts(images):
    comparison = ImageComparison(range(len(images)), images.__getitem__)
    return first_matches(comparison.outlines, comparison.repeats).tolist()


def scenery(width=200, height=150, seed=0):
    rng = np.random.default_rng(seed)
    layers = [rng.integers(0, 256, (height // n, width // n, 3), np.uint8) for n in (40, 8)]
    coarse, fine = (Image.fromarray(layer).resize((width, height)) for layer in layers)
    return Image.blend(coarse, fine, 0.3)


def compressed(image, quality):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


def test_an_image_that_was_resized_compressed_cropped_or_brightened_is_a_duplicate():
    image = scenery()
    copies = [image.resize((100, 75)), compressed(image, 40), image.crop((6, 4, 196, 146))]
    copies.append(ImageEnhance.Brightness(image).enhance(1.15))
    assert image_firsts([image, scenery(seed=1), *copies]) == [0, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("margin", [30, 100])
def test_a_product_in_another_colour_is_none(margin):
    images = []
    for colour in ("red", "navy", "green", "black", "gray", "maroon", "red"):
        images.append(Image.new("RGB", (300, 300), "white"))
        ImageDraw.Draw(images[-1]).ellipse((margin, margin, 300 - margin, 300 - margin), colour)
    images[-1] = compressed(images[-1].resize((150, 150)), 70)
    assert image_firsts(images) == [0, 1, 2, 3, 4, 5, 0]


def test_a_form_with_other_words_is_none():
    forms = []
    for line in document(3):
        forms.append(Image.new("RGB", (310, 440), "white"))
        ImageDraw.Draw(forms[-1]).rectangle((20, 15, 290, 55), "navy")
        ImageDraw.Draw(forms[-1]).text((20, 90), line[:35], "black", font_size=14)
    assert image_firsts(forms) == [0, 1, 2]


def test_the_frames_of_a_slow_pan_form_no_chain():
    panorama = scenery(width=400)
    firsts = image_firsts([panorama.crop((n, 0, n + 200, 150)) for n in range(48)])
    assert max(frame - first for frame, first in enumerate(firsts)) <= 0.08 * 200
