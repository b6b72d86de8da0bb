"""The image script at toy size."""

from pathlib import Path

from PIL import Image

from byolkit.vision.shapes import draw_shapes


def save_shapes(folder, count=48, by_class=True, skip=0):
    pixels, labels = draw_shapes(skip + count)
    for number in range(skip, skip + count):
        path = Path(folder, labels[number] if by_class else "", f"{number:03d}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[number]).save(path)
    return folder


def filled_options(**given):
    """The script's options, as a run from random weights has them."""
    from byolkit.core.options import fill
    from byolkit.jobs.image import recipes
    from byolkit.vision.settings import ImageSettings
    from support.scripts import IMAGE, import_script

    options = import_script(IMAGE).Options(**given)
    return fill(options, **ImageSettings().as_dict(), **recipes.SCRATCH, learning_rate=0.45)


def toy_options(images, **changes):
    has_heads = not (changes.get("teacher") or changes.get("num_neighbors"))
    return {
        "train_dir": images,
        "output_dir": "run",
        "arch": "small_cnn",
        "image_size": 16,
        "max_steps": 4,
        "max_eval_samples": 8,
        "per_device_train_batch_size": 6,
        "head_hidden_size": 16 if has_heads else None,
        "projection_size": 8 if has_heads else None,
        "logging_steps": 1,
        "num_threads": 1,
        "report_to": "none",
    } | changes
