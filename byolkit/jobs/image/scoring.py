"""A backbone's scores, which are the same for every method, and what they mean at the end."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torchvision.utils import make_grid

from byolkit.core import pt
from byolkit.core.data.examples import at_most
from byolkit.core.errors import UserError
from byolkit.core.runs import Run
from byolkit.core.runs.checkpoints import Writer
from byolkit.core.runs.summary import Conclusion
from byolkit.formats.manifests import read_manifest
from byolkit.jobs.image.augment import centre_crop
from byolkit.jobs.image.datasets import ImageData
from byolkit.jobs.image.export import ImageModel
from byolkit.jobs.image.features import FeatureExtractor, features_of
from byolkit.jobs.image.probes import probe_metrics
from byolkit.jobs.image.store import Images
from byolkit.metrics.embeddings import collapse_metrics, describe_collapse, warn_of_collapse
from byolkit.vision.backbones import ModelSource, find_model
from byolkit.vision.settings import ImageSettings

# The sheets of views and of nearest neighbours in TensorBoard.
_SHEET_QUERIES = 8
_SHEET_NEIGHBORS = 8
_SHEET_IMAGE_SIZE = 96
_SHEET_COLUMNS = 12

_COLLAPSED_FRACTION = 0.25  # of a metric's value before training
# Fewer may all be of one class, which a good model also draws together. They only give a warning.
_IMAGES_TO_SHOW_COLLAPSE = 20

_CHECKED_IMAGES = 4
_EXPORT_TOLERANCE = 0.02  # of a vector's length; TF32 and another memory layout cost far less


class Scorer:
    """Scores the model that a run trains, and its base model. All processes call it together."""

    def __init__(
        self, model: ImageModel, data: ImageData, extractor: FeatureExtractor, run: Run
    ) -> None:
        self._model = model
        self._data = data
        self._extractor = extractor
        self._run = run
        self._collapse = ""  # what the latest scores said, if it had collapsed

    @property
    def may_be_best(self) -> bool:
        """False if the latest model has collapsed, or is clearly worse than the base model."""
        before_after = self._data.before_after
        return not (self._collapse or (before_after and before_after.is_worse))

    def score(
        self, model: ImageModel, step: int, view_metrics: Mapping[str, float]
    ) -> dict[str, float]:
        """Add the probes, the collapse metrics and the scores on --labels_file to the script's."""
        data = self._data_for(model.settings)
        held_out = self._extractor.features(model.backbone, model.settings, data.evaluation)
        fitting = None
        if data.probe:
            fitting = self._extractor.features(model.backbone, model.settings, data.probe)
        sheet = _neighbor_sheet(data.evaluation, held_out.vectors, model.settings.image_size)
        self._run.log_image(step, "nearest_neighbours", sheet)

        def measure() -> dict[str, float]:
            accuracies = probe_metrics(held_out, fitting) if data.has_classes else {}
            return accuracies | _collapse_metrics(held_out.vectors)

        # On one process, since a difference in the last digit could split them over best/.
        metrics = self._run.processes.on_main(measure)
        if data.before_after:
            vectors = self._labelled_vectors(model)
            if step == 0 and self._run.options.do_train:
                metrics |= data.before_after.score_baseline(vectors)
            else:
                metrics |= data.before_after.score(vectors)
        metrics |= view_metrics
        self._check_collapse(metrics, step)
        return metrics

    def score_base_model_of(self, source: ModelSource) -> None:
        """For labels that arrive after training: score the model that `source`'s run began with."""

        def load(name: str) -> tuple[Tensor, Writer]:
            base = find_model(name, "its base model")
            model = self._model.loaded_from(base, base.baseline_settings(self._model.settings))
            return self._labelled_vectors(model), model.export

        if self._data.before_after and read_manifest(Path(source.path)):
            self._data.before_after.score_baseline_of(Path(source.path), load)

    def conclusion(self) -> Conclusion:
        """What the latest scores mean. A run whose model has collapsed has failed."""
        before_after = self._data.before_after
        conclusion = before_after.conclusion() if before_after else Conclusion("")
        return replace(conclusion, failure=self._collapse if self._run.options.do_train else "")

    @torch.no_grad()
    def check_export(self, folder: Path) -> None:
        """Refuse an export that, loaded afresh, gives other features than the scored model.

        That happens if an edit adds something to the backbone's forward, such as a hook.
        """
        source = find_model(folder, "the export")
        if "arch" not in source.stated:  # only the edited script can build this backbone
            return
        settings = self._model.settings
        device = self._extractor.accelerator.device
        images = self._data.evaluation
        batch = pt.to_device(images.take(range(min(len(images), _CHECKED_IMAGES))), device)
        scored = features_of(self._model.backbone, settings, batch)
        with suppress(UserError):  # weights that do not fit their own architecture
            exported = features_of(source.load(settings).to(device), settings, batch)
            if exported.shape == scored.shape and not _differ(exported, scored):
                return
        raise UserError(
            "model/ would not give the features of the backbone that was trained, because the "
            "script changes it in a way that is not exported. Merge that change into the "
            "backbone's own weights before the export, or wrap the backbone in a module of your "
            "own. The checkpoints are kept."
        )

    def _data_for(self, settings: ImageSettings) -> ImageData:
        return self._data if settings == self._model.settings else self._data.resized_for(settings)

    def _labelled_vectors(self, model: ImageModel) -> Tensor:
        images = self._data_for(model.settings).labelled
        assert images is not None
        return self._extractor.features(model.backbone, model.settings, images).vectors

    def _check_collapse(self, metrics: Mapping[str, float], step: int) -> None:
        before = self._run.first_evaluation
        self._collapse = _describe_collapse(metrics, before)
        if self._collapse and len(self._data.evaluation) < _IMAGES_TO_SHOW_COLLAPSE:
            self._collapse = self._collapse_on_training_images(metrics)
        is_last = self._run.options.do_train and step == self._run.total_steps
        if not (is_last and self._collapse):  # or else the run ends with that message
            warn_of_collapse(metrics, before)

    def _collapse_on_training_images(self, metrics: Mapping[str, float]) -> str:
        if len(self._data.train) < _IMAGES_TO_SHOW_COLLAPSE:
            return ""
        sample = at_most(self._data.train, _IMAGES_TO_SHOW_COLLAPSE)
        features = self._extractor.features(self._model.backbone, self._model.settings, sample)
        again = self._run.processes.on_main(lambda: _collapse_metrics(features.vectors))
        return _describe_collapse({**metrics, **again}, self._run.first_evaluation)


def _collapse_metrics(vectors: Tensor) -> dict[str, float]:
    return {f"eval_{name}": value for name, value in collapse_metrics(vectors).items()}


def _describe_collapse(metrics: Mapping[str, float], before: Mapping[str, float]) -> str:
    return describe_collapse(metrics, before) or _describe_dimensional_collapse(metrics, before)


def _describe_dimensional_collapse(
    metrics: Mapping[str, float], before: Mapping[str, float]
) -> str:
    """Few directions may be a few classes, but not if an image no longer finds its other view."""
    names = "eval_effective_rank", "eval_view_accuracy"
    if not all(metrics.get(n, 1) < _COLLAPSED_FRACTION * before.get(n, 0) for n in names):
        return ""
    falls = " and ".join(f"{n} from {before[n]:.3g} to {metrics[n]:.3g}" for n in names)
    return (
        f"the features have collapsed to a few directions that say little of an image: {falls}. "
        "Train again into a new --output_dir, with a lower --learning_rate."
    )


def _differ(vectors: Tensor, expected: Tensor) -> bool:
    return bool(((vectors - expected).norm(dim=1) > _EXPORT_TOLERANCE * expected.norm(dim=1)).any())


def contact_sheet(rows: list[Tensor]) -> NDArray[np.uint8]:
    """Lay out batches of images from 0 to 1, one batch a row, as (height, width, 3)."""
    rows = [row[:_SHEET_COLUMNS] for row in rows]
    grid = make_grid(torch.cat(rows).float().cpu(), nrow=len(rows[0]), pad_value=1)
    return grid.mul(255).round().clamp(0, 255).byte().permute(1, 2, 0).numpy()


def _neighbor_sheet(images: Images, vectors: Tensor, size: int) -> NDArray[np.uint8]:
    """Each row is one image, and then those whose features are nearest to its own."""
    vectors = nn.functional.normalize(vectors.float())
    queries = torch.linspace(0, len(vectors) - 1, min(_SHEET_QUERIES, len(vectors))).long()
    similarity = (vectors[queries] @ vectors.T).nan_to_num()
    similarity[torch.arange(len(queries)), queries] = torch.inf
    nearest = similarity.topk(min(1 + _SHEET_NEIGHBORS, len(vectors))).indices
    rows = (images.take(indices) for indices in nearest.tolist())
    size = min(size, _SHEET_IMAGE_SIZE)
    return contact_sheet([centre_crop(row.pixels, row.sizes, size) for row in rows])
