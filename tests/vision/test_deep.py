"""Deep images share one scale, and are read as tifffile reads them."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from support.encoders import save_vision_model
from support.images import toy_options
from support.scripts import EMBED, IMAGE, refusal, run_here

from byolkit.vision.decoding import decode
from byolkit.vision.deep import find_pixel_range
from byolkit.vision.reading import ImageReader
from byolkit.vision.settings import ImageSettings

BANDS = np.random.default_rng(0).integers(0, 4096, (20, 30, 6))


def tiff(values, **settings):
    tifffile.imwrite(file := io.BytesIO(), values, **settings)
    return file.getvalue()


def pixels(content, pixel_range=(0, 4095)):
    return np.asarray(decode(content, 100, pixel_range)[0])


@pytest.mark.parametrize("kind", ["u2", ">u2", "i2", "i4", "f4", "f8"])
@pytest.mark.parametrize(
    ("values", "settings", "shown"),
    [
        (BANDS[..., 0], {"compression": "lzw"}, [0, 0, 0]),
        (BANDS[..., :3], {"photometric": "rgb", "tile": (16, 16)}, [0, 1, 2]),
        (BANDS[..., :4], {"photometric": "rgb"}, [0, 1, 2]),
        (BANDS, {"photometric": "minisblack", "planarconfig": "contig"}, [0, 1, 2]),
        (BANDS, {"photometric": "minisblack"}, [0, 1, 2]),
        (
            BANDS.transpose(2, 0, 1),
            {"photometric": "minisblack", "planarconfig": "separate"},
            [0, 1, 2],
        ),
        (
            BANDS.transpose(2, 0, 1),
            {"photometric": "minisblack", "metadata": {"axes": "CYX"}},
            [0, 1, 2],
        ),
        (BANDS.transpose(2, 0, 1), {"photometric": "minisblack", "bigtiff": True}, [0, 0, 0]),
    ],
    ids=["grey", "rgb", "infrared", "bands", "array", "planes", "channels", "stack"],
)
def test_any_tiff_gives_its_first_bands(kind, values, settings, shown):
    found = pixels(tiff(values.astype(kind), **settings))
    assert abs(found - BANDS[..., shown] * 255 / 4095).max() <= 0.501


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_a_plain_one(orientation):
    plain, exif = Image.fromarray((BANDS[..., 0] // 17).astype("u1")), Image.Exif()
    exif[274] = orientation
    plain.info["exif"] = exif.tobytes()
    deep = tiff(np.asarray(plain).astype("u2"), extratags=[(274, "H", 1, orientation)])
    tifffile.imwrite("raw.tif", np.asarray(plain), extratags=[(274, "H", 1, orientation)])
    Image.fromarray(np.asarray(plain).astype("u2")).save("deep.png", exif=exif)
    for source in (deep, Path("raw.tif"), Path("deep.png")):
        assert np.array_equal(pixels(source, (0, 255))[..., 0], ImageOps.exif_transpose(plain))


@pytest.mark.parametrize(("mode", "photometric"), [("CMYK", "separated"), ("RGBA", "rgb")])
def test_deep_inks_and_opacity_give_the_colours_of_eight_bits(mode, photometric):
    values = (BANDS[..., :4] // 17).astype("u1")
    if mode == "RGBA":
        values[..., 3] = np.where(values[..., 3] > 120, 255, 0)
    Image.frombytes(mode, (30, 20), values.tobytes()).save("plain.tif")
    deep = tiff(values.astype("u2") * 257, photometric=photometric)
    assert abs(pixels(deep, ()).astype(int) - pixels(Path("plain.tif"))).max() <= 1


@pytest.mark.parametrize(
    ("kind", "white", "cure"),
    [("u2", 4095, "0 4095"), ("i4", 65535, "0 65535"), ("f4", 255, "0 26"), ("u2", 65535, None)],
)
def test_a_model_without_a_scale_refuses_what_it_would_see_blank(kind, white, cure, capsys):
    save_vision_model(Path("start"), "timm/test_resnet")
    tifffile.imwrite("a.tif", (BANDS[..., 0] * white / 4095).astype(kind))
    job = {"model": "start", "input": "a.tif", "output": "v.npy"}
    if cure:
        assert f"--pixel_range {cure}" in refusal(capsys, EMBED, **job)
    assert run_here(EMBED, **job, pixel_range=cure and [0, white]) == 0


@pytest.mark.parametrize("kind", ["u1", "u2"])
@pytest.mark.parametrize("layout", ["pages", "marked", "sub-page", "bigtiff"])
def test_a_tiff_that_begins_with_a_thumbnail_gives_its_main_image(kind, layout):
    main = (BANDS[..., :3] // 17).astype(kind)
    with tifffile.TiffWriter(file := io.BytesIO(), bigtiff=layout == "bigtiff") as writer:
        thumbnail = np.zeros((16, 24, 3) if layout == "marked" else (4, 6, 3), "u1")
        subifds = 1 if layout == "sub-page" else None
        writer.write(thumbnail, subfiletype=int(layout == "marked"), subifds=subifds)
        writer.write(main)
    assert np.array_equal(pixels(file.getvalue(), (0, 255)), main)


def test_a_scan_gives_its_first_page_also_if_a_later_one_is_a_little_larger():
    first, second = Image.new("L", (30, 40), 1), Image.new("L", (42, 60), 2)
    first.save("scan.tif", save_all=True, append_images=[second])
    assert pixels(Path("scan.tif")).shape == (40, 30, 3)


@pytest.mark.parametrize(("ordinary", "deep"), [(13, 1), (1, 1), (20, 19)])
def test_a_faint_deep_image_among_ordinary_ones_is_seen_and_refuses_nothing(ordinary, deep):
    values = 320 + BANDS[:16, :16, 0] * 160 // 4095
    for number in range(ordinary):
        Image.new("RGB", (16, 16), (number, 0, 0)).save(f"{number:02d}.png")
    for number in range(deep):
        tifffile.imwrite(f"{number:02d}.tif", values.astype("u2"))
    paths = sorted(Path().glob("*.*"))
    reader = ImageReader.for_files(paths, ImageSettings(image_size=16))
    [seen] = reader.read(["00.tif"])
    assert seen.content.std() > 0.2
    assert np.corrcoef(seen.content[0].flatten(), values.flatten())[0, 1] > 0.99


def test_a_dark_image_of_a_deep_set_stays_dark():
    tifffile.imwrite("bright.tif", (16 * BANDS[..., 0]).astype("u2"))
    tifffile.imwrite("dark.tif", (BANDS[..., 0] // 8).astype("u2"))
    reader = ImageReader.for_files(["bright.tif", "dark.tif"], ImageSettings(image_size=16))
    assert reader.read(["dark.tif"])[0].content.max() < 0.01
    assert reader.keys(["dark.tif"]) != ImageReader(reader.settings).keys(["dark.tif"])


def test_missing_values_are_black_and_hot_pixels_do_not_move_the_scale():
    heights = np.linspace(100, 200, 600, dtype="f4").reshape(20, 30)
    heights[:5], heights[5, 0], heights[6, 0] = -9999, np.nan, 1e9
    content = tiff(heights, extratags=[(42113, "s", 0, "-9999")])
    low, high = find_pixel_range([content])
    assert 110 < low < 130 < 195 < high < 210
    assert not pixels(content, (low, high))[:5].any()


def test_a_set_has_one_scale_which_its_model_keeps(capsys):
    Path("d").mkdir()
    for name, level in {"a": 900, "b": 3600, "c": 900, "d": 2000}.items():
        flat = np.full((32, 32), level, "u2")
        flat[0, 0] = 65535 if name == "c" else level
        Image.fromarray(flat).save(f"d/{name}.png")
    Image.new("L", (32, 32), round(900 * 255 / 4095)).save("plain.png")
    assert run_here(IMAGE, **toy_options("d", max_steps=1)) == 0
    assert "0 is black and 4095 white" in capsys.readouterr().out
    assert json.loads(Path("run/model/byolkit.json").read_text())["pixel_range"] == [0, 4095]

    def embedded(source, **options):
        assert run_here(EMBED, model="run", input=source, output="v.npy", **options) == 0
        return np.load("v.npy")

    dark, bright, hot, _ = embedded("d")
    np.testing.assert_allclose(dark, embedded("plain.png")[0], atol=1e-6)
    assert np.linalg.norm(hot - dark) < 0.2 * np.linalg.norm(bright - dark)
    np.testing.assert_allclose(embedded("d/b.png", pixel_range=[0, 16380])[0], dark, atol=1e-6)

    manifest = json.loads(Path("run/model/byolkit.json").read_text())
    del manifest["pixel_range"], manifest["image_fit"]
    Path("run/model/byolkit.json").write_text(json.dumps(manifest | {"format_version": 1}))
    np.testing.assert_allclose(*embedded("d")[:2], atol=1e-6)  # as such a model always saw them
