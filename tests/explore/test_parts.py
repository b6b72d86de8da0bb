import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from scipy.cluster.hierarchy import fcluster, ward
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import normalize
from support.routing import read_table, write_table
from support.scripts import ROOT
from support.tickets import ANSWERS, FOOTER, ticket_export

from byolkit.jobs.explore import clusters
from byolkit.jobs.explore.boilerplate import find_boilerplate, print_boilerplate
from byolkit.jobs.explore.corpus import Corpus
from byolkit.jobs.explore.names import name_image_clusters, name_text_clusters
from byolkit.jobs.explore.selection import EarlierRounds, draw_sheet

THINGS = ("card", "loan", "transfer", "statement", "password", "address", "refund", "limit")
REQUESTS = [f"{verb} my {thing}." for verb in ("Check", "Explain", "Change") for thing in THINGS]


def blobs(sizes, noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    topics = np.repeat(np.arange(len(sizes)), sizes)
    vectors = normalize(rng.normal(size=(len(sizes), 48)))[topics]
    return normalize(vectors + noise * rng.normal(size=vectors.shape)).astype(np.float32), topics


def corpus_of(vectors, expected_clusters=10):
    return Corpus(vectors, np.arange(len(vectors)), expected_clusters)


def test_the_ward_tree_is_scipys_where_each_row_is_a_leaf():
    points, _ = blobs([80])
    tree = clusters._WardTree(points, 80, seed=0)
    for count in (2, 7, 30):
        expected = fcluster(ward(points), count, "maxclust")
        assert adjusted_rand_score(expected, tree.cut(count)) == 1


@pytest.mark.parametrize("sizes", [[100, 60, 40], [15, 45] * 15])
def test_the_number_of_clusters_is_found(sizes):
    vectors, topics = blobs(sizes)
    found = clusters.cluster(corpus_of(vectors), None, seed=0)
    assert found.max() + 1 == len(sizes)
    assert adjusted_rand_score(topics, found) > 0.98


@pytest.mark.parametrize(("sizes", "num_groups"), [([4, 4], 10), ([8, 9], 10), ([30, 30], 40)])
def test_the_outlier_of_a_small_corpus_is_the_odd_row(sizes, num_groups):
    vectors, _ = blobs([*sizes, 1], noise=0.05)
    assert clusters.find_outliers(corpus_of(vectors, num_groups))[0] == sum(sizes)


def test_where_no_row_stands_out_there_is_no_outlier():
    assert not len(clusters.find_outliers(corpus_of(np.eye(30, dtype=np.float32))))


def test_check_rows_are_drawn_in_proportion_to_their_duplicates():
    firsts = np.r_[np.arange(400), np.arange(100).repeat(3)]
    corpus = Corpus(blobs([400])[0][firsts], firsts)
    drawn = Counter(row for seed in range(300) for row in draw_sheet(corpus, 0, 10, seed))
    assert sum(drawn[row] for row in range(100)) / 3000 == pytest.approx(400 / 700, abs=0.03)


def test_a_very_frequent_message_is_taught_and_never_checked():
    firsts = np.r_[np.arange(100), [77] * 60]
    sheet = draw_sheet(Corpus(blobs([100])[0][firsts], firsts), 4, 30, seed=0)
    assert next(iter(sheet.items())) == (77, "fit")
    assert Counter(sheet.values()) == {"fit": 4, "check": 30}


def test_no_model_sways_the_check_rows_of_a_later_round():
    vectors, topics = blobs([100, 100])
    corpus = corpus_of(vectors)
    first = draw_sheet(corpus, 2, 20, seed=0)
    checks = []
    for unsure in (0, 1):
        confidence = np.where(topics == unsure, 0.2, 0.99)
        earlier = EarlierRounds(np.array(list(first)), vectors[list(first)[:2]], confidence)
        second = draw_sheet(corpus, 2, 20, 0, earlier)
        assert not second.keys() & first.keys()
        assert topics[next(iter(second))] == unsure
        checks.append(list(second)[2:])
    assert checks[0] == checks[1]


@pytest.mark.parametrize(
    ("texts", "name"),
    [
        (["My top-up didn't work", "I've had a Top-Up fail", "a top-up, once"], "top-up"),
        (["Sort a list in C#", "C# and mp3", "mp3 at http://a.example/sort"], "C#, mp3"),
        (
            ["Ich habe die Straße nicht gefunden", "Ich habe meine Straße leider nicht genannt"],
            "Straße",
        ),
        (["No puedo abrir mi cuenta desde ayer", "Tampoco puedo usar mi cuenta nueva"], "cuenta"),
        (["Moja karta nie działa już od wczoraj", "Gdzie jest moja karta, już czekam"], "karta"),
        (["信用卡丢了", "我的信用卡在哪", "申请信用卡"], "信用卡"),
        (["บัตรเครดิตหาย", "สมัครบัตรเครดิต"], "บัตรเครดิต"),
        (["one lost parcel", "another invoice"], "cluster 1"),
    ],
)
def test_a_name_is_the_texts_own_words_without_stop_words(texts, name):
    assert name_text_clusters([texts, ["123", "456"]], set()) == [name, "cluster 2"]


def test_one_file_does_not_name_a_cluster_of_images():
    plain = [f"holiday/{number}.jpg" for number in range(38)] + ["holiday/7 copy.jpg"]
    cats = [f"holiday/cats/{number}.jpg" for number in range(9)]
    assert name_image_clusters([plain, cats]) == ["cluster 1", "cats"]
    assert name_image_clusters([plain]) == ["cluster 1"]


def test_boilerplate_is_counted_and_names_no_cluster(capsys):
    tickets = [ticket.body for ticket in ticket_export(REQUESTS, repeated=0)]
    texts = [*tickets, *["Your order has left our warehouse."] * 20]
    repeated = find_boilerplate(texts, list(dict.fromkeys(texts)))
    assert all(count == sum(text in t for t in texts) for text, count in repeated.passages[:5])
    listed = " ".join(text for text, _ in repeated.passages)
    assert all(sentence in listed for sentence in FOOTER.split(". "))
    assert "warehouse" not in listed
    assert repeated.num_with_quotes == sum(any(a in t for a in ANSWERS) for t in texts)
    print_boilerplate(repeated)
    assert f"quoted in {repeated.num_with_quotes} rows" in capsys.readouterr().out

    with_footer = [f"{request}\n{FOOTER}" for request in REQUESTS[::8]]
    assert name_text_clusters([with_footer, REQUESTS[1::8]], repeated.keys) == ["card", "loan"]
    print_boilerplate(find_boilerplate(REQUESTS, REQUESTS))
    assert not capsys.readouterr().out


def test_the_docs_recipe_leaves_only_the_request():
    pytest.importorskip("mailparser_reply")
    bodies = [ticket.body for ticket in ticket_export(REQUESTS, repeated=0)]
    write_table("tickets.csv", "id,body", [(f"00{n}", b) for n, b in enumerate([*bodies, ""])])
    page = (ROOT / "docs/exploring.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    rows = read_table(Path("stripped.csv"))
    assert [re.sub(r"^H.*,\s+", "", row["body"]) for row in rows] == [*REQUESTS, ""]
    assert rows[7]["id"] == "007"
