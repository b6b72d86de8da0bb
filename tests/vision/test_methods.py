"""Any backbone, a teacher, neighbours, before and after, and images that are not square."""

import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.metrics import average_precision_score
from sklearn.preprocessing import normalize
from support.encoders import features_in_its_own_library, save_vision_model
from support.images import save_shapes, toy_options
from support.scripts import (
    EMBED,
    IMAGE,
    assert_close_logs,
    assert_resumes_exactly,
    edited_copy,
    logged,
    read_log,
    refusal,
    results,
    run_here,
    run_on_two_processes,
    signal_at,
    weights,
)

from byolkit.formats.models import model_folder
from byolkit.neighbors.bank import Bank, Entries
from byolkit.vision import decoding
from byolkit.vision.pretrained import TransformersBackbone


@pytest.fixture
def toy(pictures):
    return lambda **changes: toy_options(pictures, **changes)


def embedded(model, source, **options):
    assert run_here(EMBED, model=model, input=source, output="v.npy", **options) == 0
    return np.load("v.npy")


def mean_average_precision(vectors, labels):
    cosines, same = normalize(vectors) @ normalize(vectors).T, labels[:, None] == labels
    others = ~np.eye(len(labels), dtype=bool)
    rows = zip(same, cosines, others, strict=True)
    return np.mean([average_precision_score(right[o], near[o]) for right, near, o in rows])


@pytest.fixture(scope="module")
def methods(pictures, tmp_path_factory):
    """The options of a finished run of each method."""
    root = tmp_path_factory.mktemp("acme")
    start = save_vision_model(root / "acme-start", "dinov2")
    common = {"init_from": start, "arch": None, "image_size": 32, "max_steps": 2}
    own = {"TwoViews": {}, "Teacher": {"teacher": start}, "Neighbors": {"num_neighbors": 3}}
    own["Neighbors"] |= {"backbone_rate_factor": 10, "max_steps": 4}  # so that the bank moves
    runs = {n: toy_options(pictures, **common | own[n], output_dir=root / n) for n in own}
    assert [run_here(IMAGE, **options) for options in runs.values()] == [0, 0, 0]
    return runs


def config(folder="run"):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


@pytest.mark.parametrize("kind", ["timm/test_resnet", "timm/test_vit", "dinov2", "vit", "resnet"])
def test_a_base_model_brings_its_settings_and_its_export_loads_in_its_library(
    toy, kind, pictures, monkeypatch
):
    save_vision_model("start", kind)
    image = next(pictures.rglob("*.png"))
    options = toy(init_from="start", arch=None, image_size=None, max_steps=2)
    with signal_at(1):
        assert run_here(IMAGE, **options) == 143
    assert run_here(IMAGE, **options) == 0
    learned = [
        config()[name] for name in ("image_size", "image_std", "optimizer", "backbone_rate_factor")
    ]
    assert learned == [32, [0.3] * 3, "adamw", 0.03 if "resnet" in kind else 0.003]
    [trained], [baseline] = embedded("run/model", image), embedded("start", image)
    assert not np.array_equal(trained, baseline)
    np.testing.assert_allclose(
        trained, features_in_its_own_library("run/model", kind, image), atol=1e-4
    )
    if not kind.startswith("timm/"):  # timm's own preparation crops a rim off
        np.testing.assert_allclose(
            baseline, features_in_its_own_library("start", kind, image), atol=1e-4
        )
    monkeypatch.chdir("run/model")
    shutil.copy(image, "image.jpg")
    exec(re.search(r"```python\n(.*)```", Path("README.md").read_text(), re.S)[1], names := {})
    np.testing.assert_allclose(names["features"].detach()[0], trained, atol=1e-4)


def test_timms_architectures_start_from_random_weights(toy, capsys):
    assert run_here(IMAGE, **toy(arch="timm/test_vit", image_size=32, max_steps=1)) == 0
    assert (config()["recipe"], config()["optimizer"]) == ("scratch", "lars")
    assert "Did you mean timm/resnet18?" in refusal(
        capsys, IMAGE, **toy(arch="timm/resnet18x", output_dir="x")
    )


def test_trained_weights_that_an_edit_loads_get_the_gentle_defaults(toy):
    assert run_here(IMAGE, **toy(output_dir="start")) == 0
    line = "    options = with_recipe("
    loading = '    backbones.load_backbone_weights(backbone, "start", "")\n'
    assert run_here(edited_copy(IMAGE, Path("mine"), (line, loading + line)), **toy()) == 0
    assert (config()["optimizer"], config()["freeze_batch_norm"]) == ("adamw", True)


def test_the_teacher_runs_once_and_the_loss_is_its_centred_cosine(toy, pictures, capsys):
    save_vision_model("teacher", "dinov2")
    options = toy(teacher="teacher", eval_dir=pictures, image_size=32, max_steps=5)
    assert_resumes_exactly(IMAGE, options, stops=[2])
    assert capsys.readouterr().out.count("The teacher is embedding 48 images") == 1

    line = "            accelerator.backward(loss)"
    saving = "            torch.save([predictions[0], batch.images.rows], 'seen')\n"
    spy = edited_copy(IMAGE, Path("mine"), (line, saving + line))
    assert run_here(spy, **options | {"output_dir": "spied", "max_steps": 1}) == 0
    predictions, rows = torch.load("seen", weights_only=True)
    vectors = normalize(
        [
            features_in_its_own_library("teacher", "dinov2", p)
            for p in sorted(pictures.rglob("*.png"))
        ]
    )
    cosines = (normalize(vectors - vectors.mean(0))[rows] * normalize(predictions.detach())).sum(1)
    assert logged("spied", "loss")[1] == pytest.approx((2 - 2 * cosines).mean(), abs=1e-3)

    smoothed = {"output_dir": "smoothed", "max_steps": 1, "teacher_smoothing": 3}
    assert run_here(spy, **options | smoothed) == 0
    bank, no_words = Bank(torch.device("cpu"), smoothing=3), torch.zeros(48, 1, dtype=torch.int64)
    bank.fill(Entries(torch.arange(48), torch.tensor(vectors), no_words))
    cosines = torch.cosine_similarity(bank.vectors[rows], predictions.detach()).numpy()
    assert logged("smoothed", "loss")[1] == pytest.approx((2 - 2 * cosines).mean(), abs=1e-3)
    assert logged("smoothed", "loss")[1] != pytest.approx(logged("spied", "loss")[1], abs=2e-3)


def test_neighbours_resume_exactly_and_two_processes_stay_equal_on_a_vit(toy):
    assert_resumes_exactly(IMAGE, toy(num_neighbors=3, max_steps=6), stops=[2])
    save_vision_model("start", "dinov2")  # whose mask token gets no gradient
    options = toy(init_from="start", arch=None, num_neighbors=3, output_dir="two")
    run_on_two_processes(
        IMAGE,
        options | {"per_device_train_batch_size": 3},
        "method.online, *method.state.values()",
    )
    assert run_here(IMAGE, **options | {"max_steps": 5}) == 0


def test_labels_give_a_verdict_and_a_metadata_file_is_found(toy, capsys):
    save_shapes("labelled", 30, skip=40)
    files = sorted(Path("labelled").rglob("*.png"))
    Path("labels.csv").write_text("path,label\n" + "".join(f"{f},{f.parent.name}\n" for f in files))
    options = toy(labels_file="labels.csv", image_size=32, max_eval_samples=1)
    assert_resumes_exactly(IMAGE, options, stops=[2])
    assert re.search(r"[78] of the 30 rows are also training images", capsys.readouterr().out)
    assert {"verdict", "eval_5shot_accuracy"} & results("run").keys() == {"verdict"}
    labels = np.array([f.parent.name for f in files])
    expected = mean_average_precision(embedded("run/model", "labelled"), labels)
    assert results("run")["eval_map"] == pytest.approx(expected, abs=0.01)

    save_shapes("flat", 12, by_class=False)
    Path("flat/metadata.csv").write_text(
        "file_name,label\n" + "".join(f"{n:03d}.png,{n % 2}\n" for n in range(12))
    )
    assert run_here(IMAGE, **toy(train_dir="flat", output_dir="found")) == 0
    assert "best_eval_map" in results("found")
    assert (
        run_here(
            IMAGE, do_train=False, init_from="run/model", labels_file="labelled", output_dir="alone"
        )
        == 0
    )
    assert results("alone")["eval_map"] == pytest.approx(results("run")["eval_map"])


def test_a_run_whose_score_falls_says_so_and_points_to_best(toy, capsys):
    line = "        if run.log_evaluation("
    falling = edited_copy(
        IMAGE, Path("mine"), (line, f"        metrics['eval_knn_accuracy'] = 1 - step / 8\n{line}")
    )
    assert run_here(falling, **toy()) == 0
    printed = capsys.readouterr().out
    assert "eval_knn_accuracy got worse, from 1 to 0.5." in printed
    assert re.search(r"Step 0 .*had a better eval_knn_accuracy, 1, and is in run/best", printed)


@pytest.mark.parametrize("fit", [None, "crop", "pad"])
def test_a_defect_off_centre_is_seen_unless_cropping_was_asked_for(toy, fit, capsys):
    Path("strips").mkdir()
    for number in range(6):
        strip = Image.new("RGB", (1600, 256), "grey")
        strip.paste("white", (100, 50, 100 + 60 * number, 200))
        strip.save(f"strips/{number}.png")
    decoding._warn_once.cache_clear()
    assert run_here(IMAGE, **toy(train_dir="strips", image_fit=fit, max_steps=1)) == 0
    decoding._warn_once.cache_clear()
    clean, *_, damaged = embedded("run/model", "strips")
    assert np.array_equal(clean, damaged) == (fit == "crop")
    assert capsys.readouterr().err.count("sees under half") == 2 * (fit == "crop")


@pytest.mark.parametrize("deleted", ["TwoViews", "Teacher", "Neighbors"])
def test_without_one_methods_block_the_others_give_the_same_numbers(deleted, methods):
    block = re.search(rf"\nclass {deleted}:.*?\n\n\n", IMAGE.read_text(), re.S)[0]
    shortened = edited_copy(IMAGE, Path("mine"), (block, "\n"))
    for name in methods.keys() - {deleted}:
        assert run_here(shortened, **methods[name] | {"output_dir": name}) == 0
        assert read_log(name) == read_log(methods[name]["output_dir"])


def test_accumulating_changes_nothing_for_neighbours(methods):
    halves = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    assert run_here(IMAGE, **methods["Neighbors"] | halves | {"output_dir": "run"}) == 0
    assert_close_logs("run", methods["Neighbors"]["output_dir"], rel=1e-4)


def test_no_file_of_a_model_names_a_path(methods):
    for path in Path(methods["Teacher"]["output_dir"], "model").iterdir():
        assert b"acme" not in path.read_bytes(), path.name


def test_the_baseline_is_the_base_model_at_its_own_size_which_stays_best_as_it_is(toy):
    for number in range(12):  # stripes across or down, too fine for the run's 16 pixels
        signs = np.indices((32, 32))[number % 2] % 2 * 2 - 1
        stripes = 100 + 100 * signs * np.outer(np.hanning(32), np.hanning(32))
        noise = np.random.default_rng(number).integers(0, 50, (32, 32))
        Path(f"fine/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray((stripes + noise).astype("u1")).save(f"fine/{number % 2}/{number}.png")
    save_vision_model("start", "timm/test_vit")
    options = toy(init_from="start", arch=None, labels_file="fine", max_steps=1)
    assert run_here(IMAGE, **options) == 0
    baseline, labels = embedded("start", "fine"), np.arange(12) // 6
    scores = logged("run", "eval_map")
    assert scores[0] == pytest.approx(mean_average_precision(baseline, labels), abs=1e-3)
    assert scores[0] > scores[1]
    np.testing.assert_allclose(embedded("run", "fine"), baseline, atol=1e-5)

    assert run_here(IMAGE, **toy(init_from="run", arch=None, image_size=None, output_dir="b")) == 0
    assert config("b")["image_size"] == 32
    assert run_here(IMAGE, **options | {"baseline": "same", "output_dir": "same"}) == 0
    assert logged("same", "eval_map")[0] < scores[0]


def test_a_teacher_that_overflows_runs_in_fp32_and_a_broken_one_is_refused(toy, capsys):
    def forward(self, images):
        is_lost = is_broken or torch.is_autocast_enabled("cpu")
        return sound(self, images) * (torch.inf if is_lost else 1)

    save_vision_model("teacher", "dinov2")
    sound, options = TransformersBackbone.forward, toy(teacher="teacher", max_steps=1)
    with mock.patch.object(TransformersBackbone, "forward", forward):
        is_broken = True
        assert "vectors are not finite" in refusal(capsys, IMAGE, **options, cache_dir="half")
        assert not list(Path("half").glob("teacher*"))
        is_broken, half = False, {"ACCELERATE_MIXED_PRECISION": "bf16"}
        assert run_here(IMAGE, **options, cache_dir="half", env=half) == 0
    assert run_here(IMAGE, **options | {"output_dir": "other"}, cache_dir="full") == 0
    found, expected = (np.load(next(Path(f).glob("teacher*/*.npy"))) for f in ("half", "full"))
    np.testing.assert_array_equal(found, expected)


def test_a_teachers_cached_vectors_belong_to_one_fit(toy, capsys):
    save_vision_model("teacher", "dinov2")
    Image.effect_noise((90, 30), 99).save(Path(save_shapes("d", 9), "disc/wide.png"))
    for fit in ("crop", "squash"):
        options = toy(train_dir="d", teacher="teacher", max_steps=1, image_fit=fit, output_dir=fit)
        assert run_here(IMAGE, **options) == 0
        assert "The teacher is embedding" in capsys.readouterr().out


def test_a_resume_notices_an_image_in_another_class(toy, capsys):
    save_shapes("d")
    with signal_at(2):
        assert run_here(IMAGE, **toy(train_dir="d")) == 143
    before = weights("run/checkpoint-2")
    max(Path("d/cross").iterdir()).rename("d/disc/0.png")  # the images' order stays the same
    assert "training data is not what it was" in refusal(capsys, IMAGE, **toy(train_dir="d"))
    assert weights("run/checkpoint-2").keys() == before.keys()


def test_labels_that_arrive_late_compare_a_backbone_with_its_base_model(toy):
    save_vision_model(Path("start"), "timm/test_resnet")
    options = toy(init_from="start", arch=None, labels_file=save_shapes("labelled", 40, skip=48))
    assert run_here(IMAGE, **options) == 0
    late = {"do_train": False, "labels_file": "labelled"}
    assert run_here(IMAGE, init_from="run/model", output_dir="late", **late) == 0
    for name in ("eval_map", "change_eval_map_low", "change_eval_map_high"):
        assert results("late")[name] == pytest.approx(results("run")[name], abs=2e-3)
    assert results("late")["change_eval_map_low"] != 0
    assert run_here(IMAGE, init_from="start", output_dir="alone", **late) == 0
    assert "verdict" not in results("alone")


def test_folders_that_are_no_classes_never_make_a_run_mean_its_base_model(toy):
    for number, path in enumerate(sorted(Path(save_shapes("dcim", 100, False)).iterdir())):
        (folder := Path(f"dcim/10{number // 34}CANON")).mkdir(exist_ok=True)
        path.rename(folder / path.name)
    assert run_here(IMAGE, **toy(train_dir="dcim", max_eval_samples=20, learning_rate=1e-9)) == 0
    Path("run/results.json").write_text('{"step": 9, "eval_knn_accuracy": 0.0}')
    assert model_folder("run", "--model", "embed") == "run/model"


def test_a_backbone_that_late_labels_find_worse_gives_way_to_its_base_model(toy):
    assert run_here(IMAGE, **toy(output_dir="first", max_steps=1)) == 0
    for shade in range(40):
        Path(f"labelled/{shade % 2}").mkdir(parents=True, exist_ok=True)
        colour = Image.new("RGB", (16, 16), (shade, 200 * (shade % 2), 0))
        colour.save(f"labelled/{shade % 2}/{shade}.png")
    line = "    run.finish("
    wrecking = line, f"    [weight.data.zero_() for weight in backbone.parameters()]\n{line}"
    flat = save_shapes("flat", by_class=False)
    options = toy(init_from="first/model/model.safetensors", train_dir=flat)
    assert run_here(edited_copy(IMAGE, Path("mine"), wrecking), **options) == 0
    late = {"do_train": False, "labels_file": "labelled", "output_dir": "run"}
    assert run_here(IMAGE, init_from="run", **late) == 0
    for model in ("run", "first/model"):
        assert run_here(EMBED, model=model, input="labelled", output=f"{model[:3]}.npy") == 0
    assert (np.load("run.npy") == np.load("fir.npy")).all()


def test_a_run_does_not_resume_under_another_teacher(toy, capsys):
    save_vision_model(Path("teacher"), "timm/test_resnet")
    with signal_at(2):
        assert run_here(IMAGE, **toy(teacher="teacher")) == 143
    halved = {name: w / 2 for name, w in load_file("teacher/model.safetensors").items()}
    save_file(halved, "teacher/model.safetensors")
    assert "the teacher's data is not" in refusal(capsys, IMAGE, **toy(teacher="teacher"))


def test_an_edit_that_the_export_would_lose_is_refused(toy, capsys):
    line = "    options = with_recipe("
    hook = "    backbone.register_forward_hook(lambda module, images, x: x.flip(1))\n"
    hooked = edited_copy(IMAGE, Path("mine"), (line, hook + line))
    assert "not exported" in refusal(capsys, hooked, **toy(max_steps=1))
    assert not Path("run/model").exists()


def test_a_wrapped_backbone_resumes_exactly(toy, capsys):
    line = "source.load(ImageSettings.from_options(options))"
    network = f"nn.Sequential({line}, nn.Linear(512, 8))"
    assert_resumes_exactly(edited_copy(IMAGE, Path("mine"), (line, network)), toy(), stops=[2])
    assert "warning" not in capsys.readouterr().err
