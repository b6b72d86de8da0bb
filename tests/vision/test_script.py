"""The image script as a user runs it."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from support.images import save_shapes, toy_options
from support.scripts import (
    EMBED,
    IMAGE,
    assert_close_logs,
    assert_resumes_exactly,
    assert_same_run,
    edited_copy,
    import_script,
    logged,
    refusal,
    results,
    run_here,
    run_on_two_processes,
    weights,
)

from byolkit.core.options import parse_options
from byolkit.vision.backbones import build_backbone, feature_size


@pytest.fixture
def toy(pictures):
    return lambda **changes: toy_options(pictures, **changes)


def test_the_demo_learns_shows_images_and_does_not_warn(capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    quick = {"image_size": 16, "head_hidden_size": 256, "max_probe_samples": 120, "num_threads": 1}
    assert run_here(IMAGE, output_dir="run", max_steps=180, eval_steps=180, **quick) == 0
    printed = capsys.readouterr()
    assert "a demo on generated shapes" in printed.out
    assert "collapsing" not in printed.err
    accuracy = logged("run", "eval_knn_accuracy")
    assert accuracy[180] > accuracy[0] + 0.1
    assert results("run")["best_eval_knn_accuracy_step"] == 180
    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in events.Images("views")] == [0]
    assert [event.step for event in events.Images("nearest_neighbours")] == [0, 180]


def test_a_collapsed_run_fails_and_stands_for_no_collapsed_model(toy, capsys):
    settings = {"optimizer": "adamw", "learning_rate": 0.2, "weight_decay": 1, "ema_decay": 0}
    options = toy(max_eval_samples=60, max_steps=100, **settings)
    options |= {"train_dir": save_shapes("flat", 300, by_class=False), "eval_steps": 100}
    assert "have collapsed" in refusal(capsys, IMAGE, **options, predictor_rate_factor=1e-9)
    assert "collaps" in refusal(capsys, EMBED, model="run", input="flat", output="v.npy")


@pytest.mark.parametrize("optimizer", ["lars", "sgd", "adamw"])
def test_a_resume_is_exact(toy, optimizer):
    options = toy(optimizer=optimizer, max_steps=9, gradient_accumulation_steps=2)
    assert_resumes_exactly(IMAGE, options, stops=[2, 4, 5])
    target = torch.load("run/checkpoint-9/training_state.pt", weights_only=True)["target"]
    assert target["backbone.1.running_mean"].any()
    assert target["backbone.1.num_batches_tracked"].dtype == torch.int64


def test_the_rate_is_scaled_by_the_batch(toy):
    assert run_here(IMAGE, **toy(learning_rate=0.256, warmup_steps=1)) == 0
    assert logged("run", "learning_rate")[1] == pytest.approx(0.006)


def test_storage_and_workers_change_no_bit(toy):
    assert run_here(IMAGE, **toy()) == 0
    for way in ("cache", "files"):
        assert (
            run_here(IMAGE, **toy(image_storage=way, dataloader_num_workers=1, output_dir=way)) == 0
        )
        assert_same_run("run", way)


def test_two_processes_stay_equal_past_bad_files_and_log_what_one_logs(toy, pictures):
    shutil.copytree(pictures, "d")
    Path("d/disc/empty.jpg").touch()
    options = toy(train_dir="d", image_storage="files", max_steps=3, max_eval_samples=7)
    run_on_two_processes(
        IMAGE, options | {"per_device_train_batch_size": 3}, "method.online, method.target"
    )
    assert run_here(IMAGE, **options | {"output_dir": "alone"}) == 0
    assert_close_logs("run", "alone", rel=1e-2)


@pytest.mark.parametrize(
    "network",
    [
        {"arch": "small_cnn"},
        {"arch": "resnet18", "small_stem": True},
        {"arch": "squeezenet1_1", "image_size": 32},
    ],
)
def test_the_cards_lines_give_what_embed_gives(toy, network, monkeypatch, capsys):
    assert run_here(IMAGE, **toy(max_steps=2, image_mean=[0.1, 0.2, 0.3], **network)) == 0
    Path("in").mkdir()
    Image.effect_mandelbrot((60, 40), (-2, -1, 1, 1), 20).convert("RGB").save("run/model/image.jpg")
    shutil.copy("run/model/image.jpg", "in/b.JPG")
    Path("in/a.png").write_text("broken")
    assert run_here(EMBED, model="run/checkpoint-2", input="in", output="all.npy") == 0
    assert run_here(EMBED, model="run/model", input="in/b.JPG", output="one.npy") == 0
    vectors = np.load("all.npy")
    assert Path("all.names.txt").read_text() == "in/a.png\nin/b.JPG\n"
    assert np.isnan(vectors[0]).all()
    assert "in/a.png: not an image" in capsys.readouterr().err
    np.testing.assert_array_equal(vectors[1:], np.load("one.npy"))

    monkeypatch.chdir("run/model")
    code, names = re.search(r"```python\n(.*)```", Path("README.md").read_text(), re.S)[1], {}
    assert "byolkit" not in code
    exec(code, names)
    np.testing.assert_allclose(names["features"].detach()[0], vectors[1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("arch", "size", "features"),
    [
        ("squeezenet1_1", 32, 512),
        ("googlenet", 32, 1024),
        ("vit_b_32", 64, 768),
        ("swin_t", 32, 768),
        ("convnext_tiny", 32, 768),
        ("alexnet", 64, 4096),
    ],
)
def test_any_family_of_torchvision_loses_only_its_classifier(arch, size, features):
    with torch.device("meta"):  # drawing the weights would take seconds
        assert feature_size(build_backbone(arch, size), size) == features


def test_a_pretrained_backbone_keeps_its_statistics_and_moves_slowly(toy):
    assert run_here(IMAGE, **toy(output_dir="start")) == 0
    assert run_here(IMAGE, **toy(init_from="start/model", output_dir="step", max_steps=1)) == 0
    before, after = weights("start/model"), weights("step/model")
    # Adam's first step is as long as its rate.
    assert np.abs(after["0.weight"] - before["0.weight"]).max() == pytest.approx(3e-5, rel=0.01)

    assert_resumes_exactly(IMAGE, toy(init_from="start/model", eval_steps=1), stops=[2])
    target = torch.load("run/checkpoint-4/training_state.pt", weights_only=True)["target"]
    for kept in (weights("run/model")["1.running_var"], target["backbone.1.running_var"]):
        np.testing.assert_array_equal(kept, before["1.running_var"])


@pytest.mark.parametrize(
    ("flags", "optimizer", "rate"),
    [
        ("", "lars", 0.45),
        ("--optimizer sgd", "sgd", 0.1),
        ("--init_from DEFAULT", "adamw", 1e-3),
        ("--init_from DEFAULT --optimizer lars", "lars", 0.45),
        ("--init_from DEFAULT --recipe scratch", "lars", 0.45),
        ("--recipe pretrained", "adamw", 1e-3),
    ],
)
def test_the_default_rate_follows_the_recipe_and_the_optimizer(flags, optimizer, rate, pictures):
    script, words = import_script(IMAGE), ["--train_dir", str(pictures), "--arch", "small_cnn"]
    options = parse_options(script.Options, [*words, *flags.split()])
    options = script.with_recipe(options, build_backbone("small_cnn", 16))
    assert (options.optimizer, options.learning_rate) == (optimizer, rate)


def test_init_from_takes_a_run_or_a_classifiers_weights(toy, capsys):
    still = {"max_steps": 1, "learning_rate": 1e-12, "arch": "resnet18"}
    classifier = torchvision.models.resnet18().state_dict()
    torch.save(classifier, "classifier.pth")
    assert run_here(IMAGE, **toy(init_from="classifier.pth", **still)) == 0
    assert run_here(IMAGE, **toy(init_from="run", output_dir="next", seed=1, **still)) == 0
    np.testing.assert_allclose(
        weights("next/model")["conv1.weight"], classifier["conv1.weight"], atol=1e-7
    )
    assert "another network" in refusal(capsys, IMAGE, **toy(init_from="run", output_dir="third"))


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"arch": "resnet81"}, "Did you mean resnet18?"),
        ({"arch": "alexnet"}, "cannot take --image_size 16"),
        ({"small_stem": True}, "--small_stem is for ResNets"),
        ({"train_dir": "texts"}, "holds no images"),
        ({"train_dir": "broken"}, "none of the images in broken can be read"),
        ({"blur_probability": 0.5}, "takes 2 numbers"),
        ({"per_device_train_batch_size": 1}, "cannot normalise one example"),
        ({"teacher": "some/model"}, "the Hub did not give its config.json"),
        ({"int8": True}, "--int8 does nothing without --teacher"),
        ({"num_neighbors": 3, "projection_size": 8}, "Leave it out, or give it 256"),
        ({"teacher": "t", "ema_decay": 0.7}, "--ema_decay does nothing with --teacher"),
        ({"num_neighbors": 3, "predictor_rate_factor": 10}, "--predictor_rate_factor does nothing"),
        ({"num_neighbors": 3, "brightness": 0.8}, "while --jitter_probability is 0"),
        ({"blur_probability": [0, 0], "blur_sigma": [1, 3]}, "--blur_sigma does nothing"),
        ({"optimizer": "adamw", "momentum": 0.5}, "--momentum does nothing"),
        ({"optimizer": "sgd", "lars_trust": 0.5}, "--lars_trust does nothing"),
        ({"adam_beta2": 0.9}, "--adam_beta2 does nothing with --optimizer lars"),
        ({"image_column": "photo"}, "--image_column does nothing"),
        ({"label_column": "kind"}, "--label_column does nothing"),
        ({"arch": "timm/test_resnet", "small_stem": True}, "--small_stem is for ResNets"),
        ({"init_from": "trap.pth"}, "cannot load trap.pth"),
    ],
)
def test_a_fault_gives_one_message(toy, change, expected, capsys):
    for name in ("texts/a.txt", "broken/a.png"):
        Path(name).parent.mkdir()
        Path(name).write_text("text")
    torch.save(Trap(), "trap.pth")
    assert expected in refusal(capsys, IMAGE, **toy(**change))
    assert not Path("sprung").exists()


def test_an_exported_backbone_is_scored_as_it_was_trained(pictures, capsys):
    shutil.copytree(pictures, "copies")
    next(Path("copies").rglob("*.*")).unlink()
    files = {"train_dir": pictures, "eval_dir": "copies", "max_eval_samples": 47}
    assert run_here(IMAGE, **toy_options(pictures, max_steps=1) | files) == 0
    assert "47 evaluation images are copies of training ones" in capsys.readouterr().err
    assert run_here(IMAGE, do_train=False, init_from="run/model", output_dir="alone", **files) == 0
    assert results("alone")["eval_knn_accuracy"] == results("run")["eval_knn_accuracy"]
    assert results("alone")["eval_linear_accuracy"] == results("run")["eval_linear_accuracy"]


def test_folders_named_train_and_val_are_no_classes(pictures, capsys):
    for split in ("train", "val"):
        shutil.copytree(pictures, Path("tree", split))
    assert run_here(IMAGE, **toy_options("tree", max_steps=1)) == 0
    output = capsys.readouterr()
    assert "the folders train, val are splits" in output.err
    assert "classes     cross, disc, ring, square, stripes, triangle" in output.out


def test_a_constant_backbone_fails_also_with_two_held_out_images(toy, capsys):
    line = "        optimizer.zero_grad()"
    zeroing = f"        backbone[0].weight.data.zero_()\n{line}"
    constant = edited_copy(IMAGE, Path("mine"), (line, zeroing))
    assert "same vector" in refusal(capsys, constant, **toy(max_eval_samples=2, max_steps=1))
    assert results("run")["stands_for"] != "model"
