"""What an image model stores beside its weights."""

from dataclasses import asdict, dataclass, fields
from typing import Self, TypedDict


@dataclass(frozen=True)
class ImageSettings:
    """A backbone's architecture, and how an image is prepared for it.

    The fields are also options of the image script, and keys of a model's manifest.
    """

    arch: str = "resnet18"
    small_stem: bool = False
    image_size: int = 224
    image_mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # ImageNet's
    image_std: tuple[float, ...] = (0.229, 0.224, 0.225)
    image_fit: str = "squash"
    pixel_range: tuple[float, ...] = ()

    @classmethod
    def from_options(cls, options: object) -> Self:
        return cls(**{field.name: getattr(options, field.name) for field in fields(cls)})

    def describe(self) -> str:
        return f"{self.image_size} px, {self.image_fit}"

    def as_dict(self) -> dict[str, object]:
        """Stored fingerprints hash this, so a new field would orphan every stored classifier."""
        return asdict(self)


class StatedSettings(TypedDict, total=False):
    """Those of the `ImageSettings` that a model's own files state."""

    arch: str
    small_stem: bool
    image_size: int
    image_mean: tuple[float, ...]
    image_std: tuple[float, ...]
    image_fit: str
    pixel_range: tuple[float, ...]
