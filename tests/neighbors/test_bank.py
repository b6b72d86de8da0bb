import numpy as np
import pytest
import torch
from scipy.linalg import fractional_matrix_power, orthogonal_procrustes
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

from byolkit.neighbors.bank import Bank, Entries
from byolkit.neighbors.diffusion import diffuse


def entries(keys, seed=0):
    rng = np.random.default_rng(seed)
    embeddings = rng.normal(1, np.linspace(0.1, 2, 6), (len(keys), 6)).astype(np.float32)
    words = np.stack([rng.choice(np.arange(1, 30), 5, replace=False) for _ in keys])
    words[::2, 3:] = 0
    return Entries(torch.tensor(list(keys)), torch.tensor(embeddings), torch.tensor(words))


def filled(rows, **settings):
    bank = Bank(torch.device("cpu"), vocabulary=30, **settings)
    bank.fill(entries(range(100, 100 + rows)))
    return bank


@pytest.mark.parametrize(("whitening", "word_weight"), [(0, 0), (0.5, 0.4), (1, 1)])
def test_neighbours_follow_whitened_cosines_and_tf_idf(whitening, word_weight):
    bank, own = filled(50, whitening=whitening, word_weight=word_weight), entries(range(100, 150))
    centred = normalize(own.embeddings) - normalize(own.embeddings).mean(0)
    scatter = centred.T @ centred
    scatter += 0.01 * np.trace(scatter) / 6 * np.eye(6)
    vectors = normalize(centred @ fractional_matrix_power(scatter, -whitening / 2))
    np.testing.assert_allclose(bank.vectors, vectors, atol=1e-4)

    documents = [[word for word in row if word] for row in own.words.tolist()]
    tfidf = TfidfVectorizer(analyzer=list, norm=None).fit(documents)
    tfidf.idf_ = tfidf.idf_ - 1
    words = normalize(tfidf.transform(documents)).toarray()
    similarity = (1 - word_weight) * vectors @ vectors.T + word_weight * words @ words.T
    chosen = np.take_along_axis(similarity, bank.neighbors(own, 4).numpy(), 1)
    np.testing.assert_allclose(chosen, -np.sort(-similarity)[:, :4], atol=1e-4)


def test_known_texts_keep_their_rows_and_new_ones_never_grow_the_bank():
    bank = filled(10)
    before = bank.vectors.clone()
    bank.refresh([entries([103], 1), entries([107], 2)], step=1)
    assert (bank.vectors != before).any(1).nonzero().flatten().tolist() == [3, 7]
    for step in range(2, 50):
        newcomers = entries([1000 * step, 1000 * step + 1], step)
        bank.refresh([newcomers], step)
        assert bank.neighbors(newcomers, 99)[:, 0].tolist() == [0, 1]
    assert bank.neighbors(newcomers, 99).shape == (2, 10)


def test_the_order_of_a_steps_entries_changes_nothing():
    parts = [entries([key], key) for key in (5, 15, 25, 105)]  # all want row 5
    first, second = filled(10), filled(10)
    first.refresh(parts, 1), second.refresh(parts[::-1], 1)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_an_overflow_does_not_stay():
    bank, bad = filled(10, whitening=0.5), entries([100, 101])
    bad.embeddings[0, 0], bad.embeddings[1] = torch.inf, torch.nan
    bank.refresh([bad], step=20)
    assert bank.vectors.isfinite().all()


def test_smoothing_is_repeated_averaging_over_mostly_mutual_links():
    bank, own = filled(600, smoothing=3), entries(range(100, 700))
    vectors = normalize(normalize(own.embeddings) - normalize(own.embeddings).mean(0))
    links = np.zeros((600, 600))
    for row, cosines in enumerate(vectors @ vectors.T):
        links[row, np.argsort(-cosines)[:6]] = np.arange(1, 7) ** -0.5
    steps = normalize(np.sqrt(links * links.T) + 0.025 * (links + links.T), "l1")
    rounds = [np.linalg.matrix_power(steps, power) @ vectors for power in (1, 2, 3)]
    expected = normalize(sum(normalize(moved - moved.mean(0)) for moved in rounds))
    expected = normalize(expected + 0.7 * vectors)
    np.testing.assert_allclose(bank.vectors, expected, atol=1e-4)
    chosen = np.take_along_axis(expected @ expected.T, bank.neighbors(own, 4).numpy(), 1)
    np.testing.assert_allclose(chosen, -np.sort(-expected @ expected.T)[:, :4], atol=1e-4)


@pytest.mark.parametrize(
    ("distance", "strength", "looseness"), [(0, 0, 1), (0.55, 1, 1), (2, 1, 0)], ids=str
)
def test_smoothing_tells_a_cloud_from_wide_and_tight_clusters(distance, strength, looseness):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(2000, 64)) + distance * rng.normal(size=(5, 64)).repeat(400, 0)
    bank, stored = (Bank(torch.device("cpu"), smoothing=20) for _ in range(2))
    bank.fill(entries(range(2000))._replace(embeddings=torch.tensor(points)))
    stored.load_state_dict(bank.state_dict())
    assert bank.cluster_strength == stored.cluster_strength == pytest.approx(strength, abs=0.2)
    assert bank.looseness == stored.looseness == looseness


@pytest.mark.parametrize("teacher_size", [4, 6, 9])
def test_a_teacher_is_rotated_onto_the_rows_and_blended_in(teacher_size):
    rows = entries(range(300))
    teacher = np.random.default_rng(1).normal(1, 1, (300, teacher_size))
    target, taught = (normalize(normalize(x) - normalize(x).mean(0)) for x in (rows[1], teacher))
    size = max(6, teacher_size)  # scipy needs equal sizes, which zeros give
    padded = [np.pad(x, [(0, 0), (0, size - x.shape[1])]) for x in (taught, target)]
    rotated = (padded[0] @ orthogonal_procrustes(*padded)[0])[:, :6]
    blended = torch.tensor(normalize(target + 1.5 * rotated)).float()

    bank = Bank(torch.device("cpu"), smoothing=2)
    bank.fill(rows, [torch.tensor(teacher)])
    expected, _ = diffuse(blended, (blended @ blended.T).topk(3).indices, rounds=2)
    torch.testing.assert_close(bank.vectors, expected, atol=1e-4, rtol=0)
