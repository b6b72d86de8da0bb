"""What is indexed is what a reader sees, with its place in the file."""

import re
import shutil
import subprocess
import zipfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright
from support.scripts import SEARCH, run_here

from byolkit.core.atomic import write_whole
from byolkit.retrieval import Index
from byolkit.retrieval.splitting import Splitter, UnreadableDocument

SPACE = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
LEFT = [
    "Claims for water damage must",
    "reach the office in a week, and",
    "name the insured building.",
]
RIGHT = [
    "Travel costs are paid back at",
    "the end of the month, against",
    "the receipts that were kept.",
]


def read(name, content=None, room=200):
    """With a token for each word."""
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    tokenizer = SimpleNamespace(room=room, words=lambda texts: [text.split() for text in texts])
    return Splitter(tokenizer).passages(Path(name), name, 1)


def flat(passages):
    return " ".join(" ".join(passage.text for passage in passages).split())


def word_file(path, body, **parts):
    with zipfile.ZipFile(path, "w") as file:
        for name, inner in ({"document": f"<w:body>{body}</w:body>"} | parts).items():
            file.writestr(f"word/{name}.xml", f"<w:{name} {SPACE}>{inner}</w:{name}>")
    return path


def run(text, properties=""):
    return f"<w:r><w:rPr>{properties}</w:rPr><w:t>{text}</w:t></w:r>"


def paragraph(text, style="Normal"):
    return f'<w:p><w:pPr><w:pStyle w:val="{style}"/></w:pPr>{run(text)}</w:p>'


def pdf_file(path, *pages, font_type=42):
    """A page is its texts, each with a column and a row, in the order of drawing; or a scan."""
    with matplotlib.rc_context({"pdf.fonttype": font_type}), PdfPages(path) as file:
        for texts in pages:
            figure = Figure((8, 8))
            if texts == "scan":
                figure.figimage(np.eye(50))
            for column, row, text in texts if texts != "scan" else [(0, 30, "7")]:
                figure.text(0.05 + 0.3 * column, 0.9 - 0.022 * row, text)
            file.savefig(figure)
    return path


def cells(*columns):
    return [(c, r, text) for c, own in enumerate(columns) for r, text in enumerate(own)]


@pytest.mark.parametrize("font_type", [3, 42])
@pytest.mark.parametrize(
    "order",
    [lambda c: c[:2], lambda c: (c[1], c[0]), lambda c: (-c[0], c[1])],
    ids=["by-column", "line-by-line", "right-first"],
)
def test_pdf_columns_are_read_down_and_tables_across_however_they_were_drawn(order, font_type):
    table = cells(["Plan", "Basic", "Plus"], ["Seats", "1", "2"], ["Days", "5", "7"])
    title = [(0, -3, "A title that is drawn last, and that runs across both of the columns")]
    pages = sorted(cells(LEFT, RIGHT), key=order) + title, sorted(table, key=order)
    first, second = read(pdf_file("a.pdf", *pages, font_type=font_type))
    assert flat([first]) == " ".join([title[0][2], *LEFT, *RIGHT])
    assert second.text == "Plan Seats Days\nBasic 1 5\nPlus 2 7"
    assert [(p.page, p.line_start) for p in (first, second)] == [(1, None), (2, None)]


def test_pdf_words_are_whole_and_scans_are_named(capsys):
    lines = ["The \ufb01nal certi\ufb01cate covers \ufb02ood reim-", "bursement by a third-"]
    lines += ["party. Any third-party gets a con-"]
    pages = cells(lines), cells(["firmation in München."]), "scan", cells(["Конец."])
    assert flat(read(pdf_file("a.pdf", *pages))) == (
        "The final certificate covers flood reimbursement by a third-party. Any third-party gets a "
        "confirmation in München. 7 Конец."
    )
    assert re.search(r"a\.pdf: .* page 3\.", capsys.readouterr().err)


def annotated_pdf(annotation, page=b"", appearance=b""):
    """One page with one annotation, whose appearance may be object 5."""
    font = b"/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    objects = [
        b"<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[4 0 R]>>>>",
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 300 300]/Annots[4 0 R]/Contents 6 0 R%s>>" % font,
        b"<</F 4/Rect[10 10 210 30]%s>>" % annotation,
        b"<</Subtype/Form/BBox[0 0 200 20]%s/Length %d>>stream\n%s\nendstream"
        % (font, len(appearance), appearance),
        b"<</Length %d>>stream\n%s\nendstream" % (len(page), page),
    ]
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % pair for pair in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer<</Root 1 0 R>>"


FIELD = b"/Subtype/Widget/T(name)"


@pytest.mark.parametrize(
    ("annotation", "appearance", "text"),
    [
        (FIELD + b"/FT/Tx/AP<</N 5 0 R>>", b"BT /F 12 Tf 2 5 Td (Acme Ltd) Tj ET", "Acme Ltd"),
        (FIELD + b"/FT/Tx/V(Acme Ltd)", b"", "Acme Ltd"),
        (FIELD + b"/FT/Tx/V(Acme Ltd)/AP<</N 5 0 R>>", b"", "name: Acme Ltd"),
        (FIELD + b"/FT/Ch/Ff 131072/Opt[[(de)(Germany)][(fr)(France)]]/V(fr)", b"", "France"),
        (FIELD + b"/TU(Member)/FT/Btn/V/Yes/AS/Yes/AP<</N<</Yes 5 0 R>>>>", b"", "Member: Yes"),
        (FIELD + b"/FT/Tx/Ff 8192/V(secret)", b"", "******"),
        (b"/Subtype/FreeText/Contents(Paid in May)", b"", "Paid in May"),
    ],
    ids=["drawn", "undrawn", "blank-appearance", "choice", "tick", "password", "note"],
)
def test_a_forms_answers_are_text(annotation, appearance, text):
    assert flat(read("a.pdf", annotated_pdf(annotation, appearance=appearance))) == text


def test_a_reviewers_strike_out_removes_its_words():
    page = b"BT /F 12 Tf 10 100 Td (Now) Tj 40 0 Td (90) Tj 30 0 Td (70 euros) Tj ET"
    strike_out = b"/Subtype/StrikeOut/QuadPoints[49 111 65 111 49 97 65 97]"
    assert flat(read("a.pdf", annotated_pdf(strike_out, page))) == "Now 70 euros"


def test_real_pdfs_have_the_words_that_pdftotext_finds():
    files = sorted(Path("/usr/share/doc").glob("*/*.pdf"))[:3]
    if not (files and shutil.which("pdftotext")):
        pytest.skip("it needs poppler-utils, and PDFs in /usr/share/doc")
    for file in files:
        theirs = subprocess.check_output(["pdftotext", file, "-"], text=True)
        expected, found = (
            Counter(re.findall("[a-z]{3,}", t)) for t in (theirs, flat(read(str(file))))
        )
        assert (expected - found).total() < 0.01 * expected.total()


def test_word_as_it_is_shown():
    field = f'<w:fldSimple w:instr="REF a">{run("Acme")}</w:fldSimple>'
    changes = f"<w:del><w:r><w:delText>June</w:delText></w:r></w:del><w:ins>{run('May')}</w:ins>"
    code = "<w:r><w:instrText>PAGE</w:instrText></w:r>" + run("unseen", "<w:vanish/>")
    body = paragraph("Terms", "berschrift1")
    words = run("The supplier is ") + field + run(" ", "<w:b/>") + run("until ")
    body += f"<w:p>{words}{changes}{code}</w:p>"
    merges = ['<w:vMerge w:val="restart"/>', "<w:vMerge/>"]
    rows = [[("Plan", ""), ("Price", '<w:gridSpan w:val="2"/>')]]
    rows += [
        [(name, merge), ("", ""), ("9", "")]
        for name, merge in zip(["max_retries", ""], merges, strict=True)
    ]
    body += "<w:tbl>"
    for row in rows:
        inner = "".join(
            f"<w:tc><w:tcPr>{own}</w:tcPr>{paragraph(text)}</w:tc>" for text, own in row
        )
        body += f"<w:tr>{inner}</w:tr>"
    body += "</w:tbl>"
    styles = '<w:style w:styleId="berschrift1"><w:name w:val="heading 1"/></w:style>'
    notes = f"<w:footnote>{paragraph('A note.')}</w:footnote>"
    terms, note = read(word_file("a.docx", body, styles=styles, footnotes=notes))
    assert terms.text == (
        "Terms\nThe supplier is Acme until May\n\n| Plan | Price | Price |\n"
        "| max_retries |  | 9 |\n| max_retries |  | 9 |"
    )
    assert (terms.heading, terms.line_start, terms.page, note.text) == (
        "Terms",
        None,
        None,
        "A note.",
    )


def test_html_without_its_boilerplate_and_with_its_lines():
    page = """<html><head><title>Site</title><style>p {}</style></head><body>
        <nav><h3>Contents</h3></nav><template>a</template><noscript>b</noscript><!-- c
        --><div role="navigation">d</div><p hidden>e</p><header>Shop</header>
        <h1>Billing<a class="headerlink" href="#x">¶</a></h1>
        <p>Send the<b> </b>invoice<i> </i>to<wbr>day,
        by e&shy;mail.<ul><li>one<li>two</ul>
        <h2><a href="http://x.org">Code</a></h2><pre>if a:
    b_c(*d)</pre><footer>Imprint</footer></body></html><p>Late."""
    assert [(p.text, p.line_start, p.line_end) for p in read("a.html", page)] == [
        ("Billing\nSend the invoice today, by email.\none\ntwo", 4, 6),
        ("Billing > Code\nif a:\n    b_c(*d)\n\nLate.", 7, 8),
    ]


@pytest.mark.parametrize(
    ("label", "codec", "text"),
    [
        ("windows-1251", "cp1251", "Да"),
        ("iso-8859-1", "cp1252", "5 €"),
        ("Shift_JIS", "cp932", "請求書"),
        ("iso-8859-1", "utf-8", "Grüße"),
        ("utf-8", "utf-16", "Grüße"),
    ],
)
def test_html_is_read_in_its_own_encoding(label, codec, text):
    assert flat(read("a.html", f'<meta charset="{label}"><p>{text}'.encode(codec))) == text


ROWS = [(f"plan{n}", f"{n}0") for n in range(30)]
RULE = "====== =====\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.html",
            "<table><tr><th>Name<th>Price" + "".join(f"<tr><td>{a}<td>{b}" for a, b in ROWS),
        ),
        ("a.html", "<dl><dt>Name Price<dd>" + "".join(f"<p>{a} {b}</p>" for a, b in ROWS)),
        ("a.md", "Name | Price\n--- | ---\n" + "".join(f"{a} | {b}\n" for a, b in ROWS)),
        ("a.rst", f"{RULE}Name   Price\n{RULE}" + "".join(f"{a:6} {b}\n" for a, b in ROWS) + RULE),
    ],
)
def test_each_part_of_a_table_has_its_head_and_of_a_definition_its_term(name, content):
    passages = read(name, content, room=24)
    assert len(passages) > 2
    assert all(re.match(r"\W*Name\W+Price", p.text) and len(p.text.split()) <= 24 for p in passages)
    assert re.findall(r"(plan\d+)\W+(\d+)", flat(passages)) == ROWS


def test_markdown_without_addresses_and_with_its_code():
    page = """---
title: Refunds
---
Ask [the
desk](http://a.org/x_(y) "t") &amp; set max\\_retries. <!-- secret
-->
# [![CI](http://b.org/b.svg)](http://b.org) The [`pay`][p] *tool* {#pay}

```python
  links[0](x) &amp; <b c="d">
```
Or `a[0](b)`, <your-key>.

[p]: http://c.org
"""
    assert [(p.heading, p.text, p.line_start, p.line_end) for p in read("a.md", page)] == [
        ("Refunds", "Refunds\nAsk the\ndesk & set max_retries.", 4, 5),
        (
            "Refunds > The pay tool",
            'Refunds > The pay tool\n```python\n  links[0](x) &amp; <b c="d">\n```\n'
            "Or `a[0](b)`, <your-key>.",
            7,
            12,
        ),
    ]


def test_rest_by_its_headings():
    page = """.. _top:

=======
 Guide
=======
.. a comment
   of two lines

See :func:`~pay` and `us <http://a.org>`_::

    :ref:`x`
    --------

Usage
=====
.. note:: Mind this.

Deep
~~~~
More
====
Text.
"""
    assert [(p.text, p.line_start, p.line_end) for p in read("a.rst", page)] == [
        ("Guide\nSee `pay` and `us`::\n\n    :ref:`x`\n    --------", 4, 12),
        ("Guide > Usage\n.. note:: Mind this.", 14, 16),
        ("Guide > Usage > Deep", 18, 19),
        ("Guide > More\nText.", 20, 22),
    ]


def test_an_id_keeps_its_passage_and_its_lines_hold_it():
    rows = [" ".join(f"é{n}x{m}" for m in range(n % 7)) for n in range(60)]
    before = read("a b.txt", "\r\n".join(rows), room=20)
    after = read("a b.txt", "\r\n".join(rows := ["new words", "", *rows]), room=20)
    texts = {passage.id: passage.text for passage in before}
    assert all(texts.get(p.id, p.text) == p.text and " " not in p.id for p in after)
    assert len(texts.keys() & {passage.id for passage in after}) > len(texts) / 2
    assert all("\n".join(rows[p.line_start - 1 : p.line_end]) == p.text for p in after)


def test_a_folder_of_documents_is_split_at_headings_and_nothing_is_cut_off(encoder, capsys):
    long = " ".join(f"w{n}" for n in range(100))
    manual = "---\nyear: 2024\ntags: [a b, c]\n---\n"
    manual += f"# w110\n## w111\n{long}\n## w112\n```\n# w5\n```\n# w113\n"
    write_whole(Path("docs/manuals/index.md"), manual)
    write_whole(Path("docs/other things/index.md"), "w114\n====\nw7 w8")
    write_whole(Path("docs/README"), "# w9")
    Path("docs/old.TXT").write_text("w10\r\nw11", encoding="utf-16")
    Path("docs/page.html").write_text("<script>w1</script><h2>w115</h2><p>w12 <a href=x>w13</a>")
    word_file("docs/letter.docx", paragraph("w116", "Heading1") + paragraph("w14"))
    pdf_file("docs/paper.pdf", cells(["w15 w16"]))
    broken = "broken.pdf", "broken.docx", "binary.txt", "photo.png"
    for name in broken:
        Path("docs", name).write_bytes(b"\x89PNG\0\0\0")
    options = {"docs_dir": "docs", "index_dir": "docs/index", "model": "encoder"}
    for _ in range(2):  # the index lies in the folder, and must not index itself
        assert run_here(SEARCH, "index", **options) == 0
    printed, warnings = capsys.readouterr()
    assert all(name in warnings for name in broken)

    index = Index("docs/index")
    assert f"{len(index)} passages; {len(index)} to encode" in printed
    passages = [index.collection.passage(row) for row in range(len(index))]
    pieces = [p.text.partition("\n")[2] for p in passages if p.heading == "w110 > w111"]
    assert (" ".join(pieces), len(pieces) > 4) == (long, True)
    assert all(len(encoder.tokenizer(f"w101 w102 {p.text}").input_ids) <= 24 for p in passages)
    assert {(p.path, p.heading, p.text) for p in passages if p.heading != "w110 > w111"} == {
        ("README", "", "# w9"),
        ("letter.docx", "w116", "w116\nw14"),
        ("manuals/index.md", "w110 > w112", "w110 > w112\n```\n# w5\n```"),
        ("manuals/index.md", "w113", "w113"),
        ("old.TXT", "", "w10\nw11"),
        ("other things/index.md", "w114", "w114\nw7 w8"),
        ("page.html", "w115", "w115\nw12 w13"),
        ("paper.pdf", "", "w15 w16"),
    }
    asking = {"index_dir": "docs/index", "query": "w7 w99", "top_k": 1}
    assert run_here(SEARCH, "search", path="other things", **asking) == 0
    assert re.match(
        r"1. other things/index.md > w114  score \S+  matched: w7 \S+\n   w7 w8\n.*index.md:1-3",
        capsys.readouterr().out,
    )
    assert run_here(SEARCH, "search", "--where", "tags=a b", "--where", "year=2024", **asking) == 0
    assert capsys.readouterr().out.startswith("1. manuals/index.md")
    assert run_here(SEARCH, "search", "--where", "year=2023", "--where", "tags=c", **asking) == 0
    assert "No passage passes the filters" in capsys.readouterr().out


def test_pdf_words_are_whole_across_footers_and_keep_their_own_hyphens():
    first = [(0, 0, "The self-"), (0, 1, "employed ask for reim-"), (0, 30, "Page 1 of 2")]
    second = [(0, 0, "Acme Handbook"), (0, 3, "bursement at http://a.org/my-"), (0, 4, "costs.")]
    assert [flat([page]) for page in read(pdf_file("a.pdf", first, second))] == [
        "The self-employed ask for reimbursement Page 1 of 2",
        "Acme Handbook at http://a.org/my-costs.",
    ]


def test_a_pdfs_sidebar_is_not_read_into_its_prose():
    sidebar = ["Python", "SQL", "Excel"]
    assert flat(read(pdf_file("a.pdf", cells(sidebar, LEFT)))) == " ".join(sidebar + LEFT)


def test_pages_that_a_browser_printed():
    if not (browser := shutil.which("chromium")):
        pytest.skip("it needs Chromium")
    pages = {
        "<p dir=rtl>مرحبا بالعالم هذا مستند": "مرحبا بالعالم هذا مستند",
        "<p dir=rtl>שלום עולם זהו מסמך": "שלום עולם זהו מסמך",
        "<p>At most 10<sup>6</sup> of CO<sub>2</sub>": "At most 10^6 of CO2",
        "<p>It\xb4s late": "It\u2019s late",
        "<p><big style='float: left; font-size: 3em'>W</big>elcome here": "Welcome here",
        "<p>Now <s>90 euros, or so.</s> <u>only 70</u> euros": "Now only 70 euros",
        "<p>Over a rule<hr style='margin-top: -1.5em'>": "Over a rule",
    }
    with sync_playwright() as driver, driver.chromium.launch(executable_path=browser) as chromium:
        tab = chromium.new_page()
        for page, text in pages.items():
            tab.set_content(page)
            tab.pdf(path="a.pdf")
            assert flat(read("a.pdf")) == text


def test_word_keeps_the_sense_of_numbers_and_hides_by_style():
    fraction = f"<w:f><w:num>{run('1')}</w:num><w:den>{run('2')}</w:den></w:f>"
    micro = '<w:r><w:sym w:font="Symbol" w:char="F06D"/></w:r>'
    body = run("10") + run("6", '<w:vertAlign w:val="superscript"/>') + run(" in ") + fraction
    body += run(" ") + micro + run("g") + run("secret", '<w:rStyle w:val="Hidden"/>')
    styles = '<w:style w:styleId="Hidden"><w:rPr><w:vanish/></w:rPr></w:style>'
    file = word_file("a.docx", f"<w:p>{body}</w:p>" + paragraph("note", "Hidden"), styles=styles)
    assert flat(read(file)) == "10^6 in 1/2 µg"


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("a.html", "<title>Site</title><article><h1>A</h1><p>No body.</article>", "A No body."),
        (
            "a.html",
            "<header><h1>A</h1><ul><li>Home</ul></header><div><header><h3>B<a href=#b>#</a></h3>"
            "</header><p>c<footer>d</footer></div><blockquote>e<footer>f</footer></blockquote>"
            "<div><footer>Imprint</footer></div>",
            "A > B c d e f",
        ),
        (
            "a.md",
            "[//]: # (one)\n[//]: # (two)\n\n{/* three */}\nun<b>believ</b>able",
            "unbelievable",
        ),
        ("a.html", "<div><h3>Pro</h3><footer>9 euros</footer></div>", "Pro 9 euros"),
        ("a.md", "H<sub>2</sub>O, 10<sup>6</sup>", "H2O, 10^6"),
        ("a.rst", ".. warning ::\n\n   Mind this.", ".. warning :: Mind this."),
        ("a.rst", ".. |us| replace:: Acme\n\n|us|: `a\nb <http://a.org>`_", "Acme: `a b`"),
    ],
)
def test_what_is_seen_and_no_more(name, content, text):
    assert flat(read(name, content)) == text


def test_rows_of_code_keep_their_line_in_the_file():
    [found] = read("a.html", "<pre>a<br>b<br>c\n<div>d</div><div>e</div></pre>")
    assert (found.text, found.line_start, found.line_end) == ("a\nb\nc\nd\ne", 1, 2)


@pytest.mark.parametrize(
    "prose",
    [
        "if weight<limit and total=9 euros, or count>3.",
        "if a<b and c=9 or d>3",
        'if x<p and status="paid" or y>2',
        "Return a List<String> for <your-key>.",
        "See [1](page 4 of the manual).",
        "[^1]: Important.",
        "Run cp <source> <name>, and end with `</name>`.",
    ],
)
@pytest.mark.parametrize("name", ["a.md", "a.mdx"])
def test_prose_that_looks_like_markup_stays(name, prose):
    assert flat(read(name, f"{prose}\n\n<b>Bold</b> <p>text</p>")) == f"{prose} Bold text"


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("a.md", "# List<String> if a<b and c>d", "List<String> if a<b and c>d"),
        ("a.md", "Now ~~90~~ <del>80</del> 70, ~5 or ~6", "Now 70, ~5 or ~6"),
        (
            "a.md",
            '<details open><summary>Why?</summary><img alt="A map" src=a></details>',
            "Why? A map",
        ),
        ("a.md", "<div>\n<!-- old\n\n# Draft\n\n-->\n</div>\n\nnew", "new"),
        (
            "a.md",
            "Use `{/*` and\n\n```\n<!-- a -->\n*/}\n```",
            "Use `{/*` and ``` <!-- a --> */} ```",
        ),
        ("a.mdx", '<Accordion title="Why > 3?" icon="x" open>\nSo.\n</Accordion>', "Why > 3? So."),
        ("a.mdx", "<Card\n  title={'Pay'}\n  href='/pay'\n  price={9}\n/>", "Pay 9"),
        ("a.mdx", '<FAQ items={[{q: "Why?", a: "So."}]} />', "Why? So."),
        (
            "a.mdx",
            "import A from './a';\n\nnew {/* old\n\n# Draft\n\n```\nx\n```\n*/} text",
            "new text",
        ),
        ("a.mdx", "<Tabs>\n\n    <Tab label='Mac'>{/* old */}[a](b)</Tab>\n\n</Tabs>", "Mac a"),
        ("a.rst", "Write ``ls <path>`` here.", "Write ``ls <path>`` here."),
    ],
)
def test_markup_goes_and_the_text_that_it_shows_stays(name, content, text):
    assert flat(read(name, content)) == text


@pytest.mark.parametrize(
    "part",
    [
        "<div role=tabpanel hidden>KEPT</div>",
        "<div class='tabItem_Ymn6' hidden>KEPT</div>",
        "<div class=faq><h3>Refunds</h3><div style='display:none'>KEPT</div></div>",
        "<a href=#more1>Show</a><p>text</p><div id=more1 style='DISPLAY: none'>KEPT</div>",
        "<a data-bs-target=#x1>Show</a><p>text</p><div id=x1 hidden>KEPT</div>",
        "<h3><button>Refunds</button></h3><p hidden>KEPT</p>",
        "<h3>Can I return it?</h3><p hidden>KEPT</p>",
        "<dl><dt>Refunds<dd hidden>KEPT</dl>",
        "<div class=question>Refunds</div><div hidden>KEPT</div>",
        "<label>Mac</label><div hidden>one</div><div hidden>KEPT</div>",
        "<nav><button role=tab>KEPT</button></nav><nav><a>GONE</a></nav>",
        "<aside>KEPT</aside><aside><a>GONE</a></aside><main>text</main>",
        "<div><h3>Pro</h3><footer>KEPT</footer></div>",
        "<div class=card><div class=footer>KEPT</div></div>",
        "<div><header><h3>Pro</h3><ul><li>KEPT</ul></header><p>text</div>",
        "<p>KEPT <del>GONE</del> <s>GONE</s> <b style='text-decoration: line-through'>GONE</b>",
    ],
)
def test_html_keeps_what_a_click_reveals_and_what_belongs_to_a_card(part):
    page = f"<header>GONE</header><div id=page><h1>Plans</h1><p>Intro.</p><p hidden>GONE</p>{part}"
    text = flat(read("a.html", f"{page}<footer>GONE</footer></div>"))
    assert ("KEPT" in text, "GONE" in text) == (True, False)


def test_word_leaves_out_what_is_struck_out():
    styles = '<w:style w:styleId="Old"><w:rPr><w:strike/></w:rPr></w:style>'
    styles += '<w:style w:styleId="Older"><w:basedOn w:val="Old"/></w:style>'
    body = run("Now ") + run("90", "<w:strike/>") + run("85", "<w:dstrike/>")
    body += run("80", '<w:rStyle w:val="Older"/>')
    body += run("70", '<w:rStyle w:val="Old"/><w:strike w:val="0"/>')
    link = f"<w:hyperlink>{run('60')}</w:hyperlink>"
    body = f'<w:p>{body}</w:p><w:p><w:pPr><w:pStyle w:val="Old"/></w:pPr>{link}</w:p>'
    assert flat(read(word_file("a.docx", body, styles=styles))) == "Now 70"


@pytest.mark.parametrize("name", ["a.md", "a.html", "a.docx", "a.pdf", "a.txt"])
def test_a_damaged_file_is_not_taken_for_an_empty_one(name):
    with pytest.raises(UnreadableDocument):
        read(name, bytes(100))
