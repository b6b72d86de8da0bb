"""Any backbone, a teacher, neighbours, the proof, and pictures that are no squares."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from sklearn.metrics import average_precision_score
from sklearn.preprocessing import normalize
from support.encoders import features_in_its_own_library, save_vision_model
from support.images import save_shapes, toy_options
from support.scripts import (
    EMBED,
    IMAGE,
    assert_resumes_exactly,
    edited_copy,
    logged,
    refusal,
    results,
    run_here,
    run_on_two_processes,
    signal_at,
    weights,
)


@pytest.fixture
def toy(pictures):
    return lambda **changes: toy_options(pictures) | changes


def embedded(model, source, **options):
    assert run_here(EMBED, model=model, input=source, output="v.npy", **options) == 0
    return np.load("v.npy")


def config(folder="run"):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


@pytest.mark.parametrize("kind", ["timm/test_resnet", "timm/test_vit", "dinov2", "vit", "resnet"])
def test_a_start_brings_its_settings_and_its_export_loads_in_its_library(
    toy, kind, pictures, monkeypatch
):
    save_vision_model("start", kind)
    picture = next(pictures.rglob("*.png"))
    options = toy(init_from="start", arch=None, image_size=None, max_steps=2)
    with signal_at(1):
        assert run_here(IMAGE, **options) == 143
    assert run_here(IMAGE, **options) == 0
    learned = [
        config()[name] for name in ("image_size", "image_std", "optimizer", "backbone_rate_factor")
    ]
    assert learned == [32, [0.3] * 3, "adamw", 0.03 if "resnet" in kind else 0.003]
    [trained], [untouched] = embedded("run", picture), embedded("start", picture)
    assert not np.array_equal(trained, untouched)
    np.testing.assert_allclose(
        trained, features_in_its_own_library("run/model", kind, picture), atol=1e-4
    )
    if not kind.startswith("timm/"):  # timm's own preparation crops a rim off
        np.testing.assert_allclose(
            untouched, features_in_its_own_library("start", kind, picture), atol=1e-4
        )
    monkeypatch.chdir("run/model")
    shutil.copy(picture, "picture.jpg")
    exec(re.search(r"```python\n(.*)```", Path("README.md").read_text(), re.S)[1], names := {})
    np.testing.assert_allclose(names["features"].detach()[0], trained, atol=1e-4)


def test_timms_architectures_start_from_random_weights(toy, capsys):
    assert run_here(IMAGE, **toy(arch="timm/test_vit", image_size=32, max_steps=1)) == 0
    assert (config()["pretrained"], config()["optimizer"]) == (False, "lars")
    assert "Did you mean timm/resnet18?" in refusal(
        capsys, IMAGE, **toy(arch="timm/resnet18x", output_dir="x")
    )


def test_trained_weights_that_an_edit_loads_get_the_gentle_defaults(toy):
    assert run_here(IMAGE, **toy(output_dir="start")) == 0
    line = "    suit_the_start(options, backbone, run"
    loading = '    vision.load_backbone_weights(backbone, "start", "")\n'
    assert run_here(edited_copy(IMAGE, Path("mine"), (line, loading + line)), **toy()) == 0
    assert (config()["optimizer"], config()["freeze_batch_norm"]) == ("adamw", True)


def test_the_teacher_runs_once_and_the_loss_is_its_centred_cosine(toy, pictures, capsys):
    save_vision_model("teacher", "dinov2")
    options = toy(teacher="teacher", eval_dir=pictures, image_size=32, max_steps=5)
    assert_resumes_exactly(IMAGE, options, stops=[2])
    assert capsys.readouterr().out.count("The teacher is embedding 48 pictures") == 1

    line = "    return byol_loss(predictions, bank.vectors[rows]"
    spy = edited_copy(
        IMAGE, Path("mine"), (line, f"    torch.save([predictions, rows], 'seen')\n{line}")
    )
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


def test_neighbours_resume_exactly_and_two_processes_stay_equal_on_a_vit(toy):
    assert_resumes_exactly(IMAGE, toy(num_neighbors=3, max_steps=6), stops=[2])
    save_vision_model("start", "dinov2")  # whose mask token gets no gradient
    options = toy(init_from="start", arch=None, num_neighbors=3, output_dir="two")
    run_on_two_processes(IMAGE, options | {"per_device_train_batch_size": 3}, "model, target, bank")
    assert run_here(IMAGE, **options | {"max_steps": 5}) == 0


def test_labels_give_the_proof_and_a_metadata_file_is_found(toy, capsys):
    save_shapes("labelled", 30, skip=40)
    files = sorted(Path("labelled").rglob("*.png"))
    Path("labels.csv").write_text("path,label\n" + "".join(f"{f},{f.parent.name}\n" for f in files))
    options = toy(labels_file="labels.csv", image_size=32, max_eval_samples=1)
    assert_resumes_exactly(IMAGE, options, stops=[2])
    assert re.search(r"[78] of the 30 rows are also training pictures", capsys.readouterr().out)
    assert {"verdict", "eval_5shot_accuracy"} & results("run").keys() == {"verdict"}
    vectors, labels = (
        normalize(embedded("run", "labelled")),
        np.array([f.parent.name for f in files]),
    )
    precisions = [
        average_precision_score(
            np.delete(labels == labels[n], n), np.delete(vectors @ vectors[n], n)
        )
        for n in range(30)
    ]
    assert results("run")["eval_map"] == pytest.approx(np.mean(precisions), abs=0.01)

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
    assert (
        "Step 0 (the starting model) had a better eval_knn_accuracy, 1, and is in run/best"
        in printed
    )


@pytest.mark.parametrize("fit", ["crop", "squash", "pad"])
def test_a_defect_off_centre_is_seen_unless_cropping_was_warned_of(toy, fit, capsys):
    Path("strips").mkdir()
    for number in range(6):
        strip = Image.new("RGB", (1600, 256), "grey")
        strip.paste("white", (100, 50, 100 + 60 * number, 200))
        strip.save(f"strips/{number}.png")
    assert run_here(IMAGE, **toy(train_dir="strips", image_fit=fit, max_steps=1)) == 0
    clean, *_, damaged = embedded("run", "strips")
    assert np.array_equal(clean, damaged) == (fit == "crop")
    assert capsys.readouterr().err.count("--image_fit squash or pad") == 2 * (fit == "crop")


def test_a_resume_notices_a_picture_in_another_class(toy, capsys):
    save_shapes("d")
    with signal_at(2):
        assert run_here(IMAGE, **toy(train_dir="d")) == 143
    before = weights("run/checkpoint-2")
    max(Path("d/cross").iterdir()).rename("d/disc/0.png")  # the pictures' order stays the same
    assert "training data is not what it was" in refusal(capsys, IMAGE, **toy(train_dir="d"))
    assert weights("run/checkpoint-2").keys() == before.keys()
