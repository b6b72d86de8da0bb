import io
import os
import pickle
import shutil
import struct
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image, ImageOps
from sklearn.neighbors import KNeighborsClassifier
from support.images import filled_options, save_shapes
from support.scripts import real_data

from byolkit.core.errors import UserError
from byolkit.jobs.image.datasets import load_images
from byolkit.jobs.image.features import Features
from byolkit.jobs.image.probes import knn_classes, linear_classes, probe_metrics
from byolkit.vision.decoding import UnreadableImageError, decode
from byolkit.vision.deep import find_pixel_range
from byolkit.vision.files import class_folders
from byolkit.vision.labelled import find_metadata, image_labels

RAMP = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
COLOURS = np.stack([RAMP, RAMP[::-1], RAMP[:, ::-1]], axis=2)


def encoded(image, kind, **settings):
    buffer = io.BytesIO()
    image.save(buffer, kind, **settings)
    return buffer.getvalue()


def pixels(content, pixel_range=()):
    return np.asarray(decode(content, 1000, pixel_range)[0]).astype(int)


def png(width, height, depth, rows):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0))
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", data) + chunk(b"IEND", b"")


def load(**options):
    return load_images(
        filled_options(**{"image_size": 32, "cache_dir": "cache"} | options), torch.device("cpu")
    )


def everything(examples):
    return examples.take(range(len(examples)))


@pytest.mark.parametrize(
    ("mode", "kind"), [("P", "PNG"), ("RGBA", "PNG"), ("CMYK", "TIFF"), ("RGB", "BMP")]
)
def test_colour_modes_give_the_same_image(mode, kind):
    image = Image.fromarray(COLOURS)
    image = image.quantize() if mode == "P" else image.convert(mode)
    assert np.abs(pixels(encoded(image, kind)) - COLOURS).max() <= 1


def icon(*rings, size=40):
    """Nested squares of these colours, from the outside in, on a transparent ground."""
    image = Image.new("RGBA", (size, size), (255, 255, 255, 0))
    for number, colour in enumerate(rings):
        margin = size // 5 + number * size // 20
        image.paste(colour, (margin, margin, size - margin, size - margin))
    return image


@pytest.mark.parametrize(
    ("image", "background"),
    [
        (icon(), "white"),
        (icon("black"), "white"),
        (icon("yellow"), "white"),
        (icon("black", "white"), "white"),  # a white fill inside an outline
        (
            ImageOps.expand(ImageOps.expand(Image.new("RGBA", (40, 40), "brown"), 1, "white"), 9),
            "white",
        ),  # a fringe
        (icon("white"), "black"),
        (icon("#f4f0f0", size=1000), "black"),
        (icon((255, 255, 255, 90)), "black"),
        (icon("white").convert("LA"), "black"),
        (icon("white").quantize(), "black"),
    ],
)
def test_a_transparent_ground_becomes_one_on_which_the_shape_shows(image, background):
    expected = Image.alpha_composite(
        Image.new("RGBA", image.size, background), image.convert("RGBA")
    )
    assert np.array_equal(pixels(encoded(image, "PNG")), expected.convert("RGB"))


def test_a_logo_in_black_and_white_keeps_both_parts():
    logo = Image.new("RGBA", (80, 40))
    logo.paste(icon("white"), (0, 0))
    logo.paste(icon("black"), (40, 0))
    assert pixels(encoded(logo, "WEBP", lossless=True))[20, [0, 20, 60], 0].tolist() == [
        128,
        255,
        0,
    ]


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_exif_rotation_is_applied_to_pixels_and_size(kind):
    exif = Image.Exif()
    exif[274] = 6
    content = encoded(Image.fromarray(np.rot90(COLOURS)), kind, exif=exif, lossless=True)
    assert (pixels(content) == COLOURS).all()
    assert decode(content, 1, ())[1] == (4, 6)


@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize("is_format_1", [False, True])
def test_deep_images_keep_their_contrast(bits, is_format_1):
    deep = (COLOURS / 255 * (2**bits - 1)).round().astype(np.uint16)
    greys = [encoded(Image.fromarray(deep[..., 0]), kind) for kind in ("PNG", "TIFF")]
    ends = (0, 0) if is_format_1 else find_pixel_range(greys)
    for grey in greys:
        assert (pixels(grey, ends) == RAMP[..., None]).all()
    colour = png(6, 4, 16, [row.astype(">u2").tobytes() for row in deep])
    assert np.abs(pixels(colour, ends) - COLOURS).max() <= 1


@pytest.mark.parametrize("side", [13_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(UnreadableImageError, match="more than 150,000,000 pixels"):
        decode(png(side, side, 8, []), 32, ())


def test_unreadable_images_are_named_and_every_storage_gives_the_same_rest(capsys):
    save_shapes("d", 12)
    Image.fromarray(COLOURS).resize((90, 20)).save("d/disc/WIDE.JPG")
    Path("d/disc/cut.jpg").write_bytes(Path("d/disc/WIDE.JPG").read_bytes()[:-200])
    Path("d/ring/empty.png").touch()
    Path("d/ring/text.png").write_text("text")
    Path("d/Thumbs.db").write_text("stray")
    loaded = [
        load(train_dir="d", eval_dir="d", image_storage=way, image_fit="crop")
        for way in ("device", "cache", "files")
    ]
    warnings = capsys.readouterr().err
    assert all(name in warnings for name in ("cut.jpg", "empty.png", "text.png", "Thumbs.db"))
    assert "13 images, on the device; 3 unreadable ones skipped" in loaded[0].summary["data"]
    first = everything(loaded[0].train)
    assert [20, 90] in first.sizes.tolist()
    assert first.labels.bincount().tolist() == [2, 3, 2, 2, 2, 2]
    for other in loaded[1:]:
        assert other.train.fingerprint == loaded[0].train.fingerprint
        assert torch.equal(everything(other.train).pixels, first.pixels)


@pytest.mark.parametrize("bytes_hashed", [0, 10**9])
def test_the_cache_notices_any_repainted_image_of_the_same_size(bytes_hashed, monkeypatch):
    monkeypatch.setattr("byolkit.vision.files._BYTES_HASHED", bytes_hashed)
    Path("d").mkdir()
    for number in range(4):
        Image.new("RGB", (32, 32)).save(f"d/{number}.bmp")
    first = load(train_dir="d", eval_dir="d").train.fingerprint
    shutil.copytree("d", "moved")
    assert load(train_dir="moved", eval_dir="moved").train.fingerprint == first  # so it resumes
    before = Path("d/1.bmp").stat()
    Image.new("RGB", (32, 32), "white").save("d/1.bmp")
    os.utime("d/1.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    repainted = everything(load(train_dir="d", eval_dir="d").train)
    assert repainted.pixels.amin((1, 2, 3)).tolist() == [0, 255, 0, 0]


def test_shards_and_datasets_give_what_the_folder_gives(pictures):
    files = sorted(pictures.rglob("*.png"))
    Path("set").mkdir()
    columns = {"img": [{"bytes": f.read_bytes(), "path": None} for f in files]}
    pq.write_table(
        pa.table(columns | {"label": [f.parent.name for f in files]}), "set/train.parquet"
    )
    with tarfile.open("shard.tar", "w") as archive:
        for file in files:
            archive.add(file, file.relative_to(pictures.parent))
    expected = everything(load(train_dir=str(pictures)).train)
    for source in ({"train_dir": "set"}, {"dataset_name": "set"}, {"train_dir": "shard.tar"}):
        found = everything(load(**source).train)
        assert torch.equal(found.pixels, expected.pixels), source
        assert torch.equal(found.labels, expected.labels), source


def tar(name, files, mode="w"):
    with tarfile.open(name, mode) as archive:
        for member, content in files.items():
            info = tarfile.TarInfo(member)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return name


def shade(value, kind="PNG"):
    return encoded(Image.new("L", (32, 32), value), kind)


def shades_and_labels(source, **options):
    batch = everything(load(train_dir=source, eval_dir=source, **options).train)
    return batch.pixels[:, 0, 0, 0].tolist(), batch.labels.tolist()


@pytest.mark.parametrize(
    ("name", "mode"), [("a.tar", "w"), ("a.tar.gz", "w:gz"), ("a.tgz", "w:gz")]
)
def test_a_tar_gives_all_its_images_whatever_their_names(name, mode, capsys):
    files = {f"./cat/{n}.jpg": shade(n, "JPEG") for n in range(10)}
    files |= {f"./cat/{n}.png": shade(10 + n) for n in range(30)}
    files |= {"./dog/dog.1.PNG": shade(40), "./dog/dog.2.bmp": shade(41, "BMP")}
    files |= {"./dog/._dog.1.PNG": b"a Mac's", "./README.txt": b"about"}
    assert shades_and_labels(tar(name, files, mode)) == (list(range(42)), [0] * 40 + [1] * 2)
    assert "skipped 1 entries without an image, such as ./README.txt" in capsys.readouterr().err


def test_webdataset_samples_bring_their_labels_and_keep_their_masks_out():
    files = {}
    for n in range(4):
        files |= {f"{n}.cls": b"%d\n" % (n % 2), f"{n}.png": shade(n), f"{n}.seg.png": shade(9 + n)}
    assert shades_and_labels(tar("a.tar", files)) == ([0, 1, 2, 3], [0, 1, 0, 1])
    assert shades_and_labels("a.tar", image_column="seg.png")[0] == [9, 10, 11, 12]


def test_shards_are_not_left_out_for_a_preview_and_a_cut_one_is_refused():
    Path("d").mkdir()
    tar("d/a.tar", {f"{n}.png": shade(n) for n in range(9)})
    Path("d/preview.png").write_bytes(shade(0))
    with pytest.raises(UserError, match=r"Name one kind, as in 'd/\*\.tar'"):
        load(train_dir="d")
    Path("cut.tar").write_bytes(Path("d/a.tar").read_bytes()[:2600])
    with pytest.raises(UserError, match=r"cannot read cut\.tar"):
        load(train_dir="cut.tar")


def test_cifar10_by_name_goes_through_torchvision(monkeypatch):
    folder = Path("cache/torchvision/cifar-10-batches-py")
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "batches.meta", "test_batch"]:
        data = rng.integers(0, 256, (4, 3072), dtype=np.uint8)
        (folder / name).write_bytes(
            pickle.dumps({"data": data, "labels": [0, 1, 0, 1], "label_names": "ab"})
        )
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *arguments: True)
    loaded = load(dataset_name="CIFAR-10")
    assert (len(loaded.train), len(loaded.probe)) == (20, 20)
    assert (everything(loaded.evaluation).pixels.flatten(1).numpy() == data).all()


def test_a_labelled_eval_dir_is_enough_for_accuracy(pictures):
    loaded = load(train_dir=save_shapes("flat", 9, by_class=False), eval_dir=str(pictures))
    assert (loaded.has_classes, loaded.probe) == (True, None)
    assert not load(train_dir="flat").has_classes


def test_every_odd_image_and_photo_is_read_and_all_orientations_agree():
    for name in ("odd-images/odd-images.tar.gz", "photos/photos.tar"):
        with tarfile.open(real_data(name)) as archive:
            archive.extractall("d", filter="data")
    assert len(load(train_dir="d", eval_dir="d").train) == 8 + 161 + 18 + 241
    upright = everything(load(train_dir="d/exif", eval_dir="d/exif", image_fit="crop").train)
    assert (upright.sizes == upright.sizes[0]).all()
    assert (upright.pixels.float() - upright.pixels[0]).abs().mean((1, 2, 3)).max() < 3


@pytest.mark.parametrize("classes", [2, 4])
def test_the_probes_equal_a_weighted_vote_and_a_penalised_softmax(classes):
    generator = torch.manual_seed(0)
    labels = torch.randint(0, classes, (500,), generator=generator)
    features = torch.randn(500, 10, generator=generator) + torch.eye(4, 10)[labels] * 1.5
    (known, queries), labels = features.split(300), labels[:300]
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda far: np.exp((1 - far) / 0.07))
    expected = knn.fit(known, labels).predict(queries)
    assert knn_classes(known, labels, queries).tolist() == expected.tolist()

    scaled = (features - known.mean(0)) / known.std(0, correction=0)
    layer = torch.nn.Linear(10, classes)
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def objective():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(layer(scaled[:300]), labels)
        (loss := loss + 1e-3 / 2 * layer.weight.square().sum()).backward()
        return loss

    optimizer.step(objective)
    assert torch.equal(linear_classes(known, labels, queries), layer(scaled[300:]).argmax(1))
    assert linear_classes(known, labels * 0 + 1, queries).unique().tolist() == [1]


def test_cross_validation_never_lets_an_image_vote_for_itself():
    rows = torch.arange(200)
    noise = Features(torch.randn(200, 300, generator=torch.manual_seed(0)), rows % 2, rows)
    assert all(0.35 < accuracy < 0.65 for accuracy in probe_metrics(noise, None).values())


def test_a_workbook_labels_images_and_a_copy_counts_once(pictures):
    import openpyxl

    files = sorted(Path(save_shapes("d", 12, skip=60)).rglob("*.png"))
    shutil.copy(files[0], "d/copy.png")
    book = openpyxl.Workbook()
    rows = [[str(file), file.parent.name] for file in files]
    for row in [["file_name", "kind"], *rows, ["d/copy.png", "CROSS"], ["d/later.png", None]]:
        book.active.append(row)
    book.save("labels.xlsx")
    data = load(train_dir=str(pictures), labels_file="labels.xlsx")
    assert "13 rows in 6 classes" in data.summary["labels"]
    # Each class has two rows, and only the copy is nearest to a row of its own class.
    vectors = torch.eye(6).repeat(2, 1)[[*range(12), 0]]
    assert data.before_after.score(vectors)["eval_1nn_accuracy"] == 0


@pytest.mark.parametrize("evaluation", [None, "again"])
def test_no_probe_is_asked_about_a_copy_of_what_it_was_fitted_on(evaluation):
    save_shapes("d", 120)
    for path in list(Path("d").rglob("*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    save_shapes("again", 30)
    loaded = load(train_dir="d", eval_dir=evaluation, max_eval_samples=40)
    asked, known = everything(loaded.evaluation), everything(loaded.probe)
    seen = [p.numpy().tobytes() for p in [*asked.pixels[asked.labels >= 0], *known.pixels]]
    assert len(seen) == len(set(seen)) == 120


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        ("seg_train/a seg_test/a seg_test/b", ["a", "a", "b"]),
        ("train2017 val2017", [None, None]),
        ("test_1 test_2", ["test_1", "test_2"]),
        ("freight_train steam_train", ["freight_train", "steam_train"]),
    ],
)
def test_splits_are_told_from_classes(folders, classes):
    assert class_folders([f"d/{folder}/1.png" for folder in folders.split()]) == classes


@pytest.mark.parametrize("respelled", [str.upper, lambda name: f"{name[:2]}_{name[2:]}"])
def test_class_folders_in_another_spelling_are_the_same_classes(respelled):
    save_shapes("d", 40)
    for folder in list(Path(save_shapes("e", 20, skip=40)).iterdir()):
        folder.rename(folder.with_name(respelled(folder.name)))
    assert load(train_dir="d", eval_dir="e").probe is not None
    assert load(train_dir="d", eval_dir="e", exact_labels=True).probe is None


def test_folder_names_that_a_labels_file_could_not_have_stop_no_training(capsys):
    for number, name in enumerate(["Paris", "Rome", "Paris, Rome"]):
        save_shapes(Path("trips", name), 4, by_class=False, skip=4 * number)
    assert len(set(shades_and_labels("trips")[1])) == 3
    assert "holds several labels" in capsys.readouterr().err


def test_each_table_of_a_glob_names_the_images_beside_it():
    for folder in ("jan", "feb"):
        save_shapes(folder, 1, by_class=False)
        Path(folder, "labels.csv").write_text(f"path,label\n000.png,{folder}\n")
    found = {row.label: row.content for row in image_labels("*/labels.csv", None)}
    assert found == {"jan": Path("jan/000.png"), "feb": Path("feb/000.png")}


def test_a_folder_of_explore_gives_its_sheets_and_not_its_files():
    paths = sorted(Path(save_shapes("d", 3, by_class=False)).iterdir())
    Path("seen").mkdir()
    Path("seen/report.html").touch()
    Path("seen/to_label.csv").write_text(
        f"path,label,purpose\n{paths[0]},a b,fit\n{paths[1]},,fit\n"
    )
    Path("seen/to_label-2.csv").write_text(f"path,label,purpose\n{paths[2]},A_b,fit\n")
    rows = image_labels("seen", None)
    assert [row.content for row in rows] == paths
    assert [row.label for row in rows] == ["a b", "", "a b"]


@pytest.mark.parametrize("column", ["label", "text"])
def test_a_metadata_file_without_labels_leaves_the_folders_their_classes(column):
    paths = sorted(Path(save_shapes("d", 20)).rglob("*.png"))
    cells = ["" if column == "label" else f"an image of {path.stem}" for path in paths]
    rows = (f"{path.relative_to('d')},{cell}\n" for path, cell in zip(paths, cells, strict=True))
    Path("d/metadata.csv").write_text(f"file_name,{column}\n" + "".join(rows))
    assert find_metadata("d") is None
    assert [row.label for row in image_labels("d", None)] == [p.parent.name for p in paths]


def test_dead_links_are_counted_and_a_run_in_the_folder_is_no_data(capsys):
    save_shapes("d", 9, by_class=False)
    Path("d/gone.png").symlink_to("nowhere")
    save_shapes("d/run", 2, by_class=False, skip=9)
    save_shapes("d/run/best", 3, skip=11)
    for name in ("environment.json", "config.yaml"):
        Path("d/run", name).touch()
    assert len(load(train_dir="d", eval_dir="d").train) == 11
    assert "skipped 1 links that lead nowhere, such as d/gone.png" in capsys.readouterr().err
