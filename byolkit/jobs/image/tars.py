"""Images in tar files: WebDataset shards, or any folder of images that was packed.

WebDataset keeps the files of one sample together, under one name with different suffixes, such as
0001.jpg and 0001.cls. Here a sample may also be a lone image of any name and format.
"""

import itertools
import shutil
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from xopen import xopen

from byolkit.core.atomic import whole_folder
from byolkit.core.console import warn
from byolkit.core.data.cache import cache_folder
from byolkit.core.errors import UserError, refusing
from byolkit.readers.columns import Column
from byolkit.vision.files import class_folders, files_key, is_image_name


class Member(NamedTuple):
    """A file inside an uncompressed archive."""

    name: str
    archive: Path
    offset: int
    size: int

    @property
    def key(self) -> str:
        """What the files of one sample share: the path up to the name's first dot."""
        return self.name.removesuffix(f".{self.field}")

    @property
    def field(self) -> str:
        return self.name.rpartition("/")[2].partition(".")[2]

    def read(self) -> bytes:
        with self.archive.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


Sample = dict[str, Member]  # by field


def read_tars(
    archives: Sequence[Path], flag: str, image: Column, label: Column, cache_dir: str | None
) -> tuple[list[Member], list[str | None]]:
    """Return the images, and the class of each: from its sample's label file, or its folder."""
    samples: list[Sample] = []
    for archive in archives:
        with refusing(f"{flag}: cannot read {archive}", "Unpack it to a folder."):
            for _, members in itertools.groupby(_members(archive, cache_dir), lambda m: m.key):
                samples.append({member.field: member for member in members})
    fields = sorted({field for sample in samples for field in sample})
    image_fields = _image_fields(samples, fields, image, str(archives[0]))
    found = [(m, sample) for sample in samples for m in sample.values() if m.field in image_fields]
    if not found:
        raise UserError(f"{flag}: {archives[0]} holds no images, such as .jpg. Check the path.")
    if others := [sample for sample in samples if not sample.keys() & image_fields]:
        example = next(iter(others[0].values())).name
        warn(f"{flag}: skipped {len(others):,} entries without an image, such as {example}.")

    images = [member for member, _ in found]
    if (index := label.find(fields)) is not None:
        return images, [_label(sample.get(fields[index])) for _, sample in found]
    if label.given:
        raise label.missing(str(archives[0]), fields)
    return images, class_folders([member.name for member in images])


def _image_fields(
    samples: Sequence[Sample], fields: Sequence[str], column: Column, archive: str
) -> set[str]:
    """Every image counts, unless each sample has the same few, such as a photo and its mask."""
    index = column.find(fields)
    if column.given:
        if index is None:
            raise column.missing(archive, fields)
        return {fields[index]}
    image_fields = {field for field in fields if is_image_name(f"name.{field}")}
    counts = {len(sample.keys() & image_fields) for sample in samples} - {0}
    if index is None or len(image_fields) == 1 or counts != {len(image_fields)}:
        return image_fields
    warn(
        f"each sample in {archive} has several images, and only its .{fields[index]} is used. "
        "--image_column chooses another."
    )
    return {fields[index]}


def _label(member: Member | None) -> str | None:
    text = member.read().decode(errors="replace").strip() if member else ""
    if text.isdecimal():
        return str(int(text))
    return None if text in ("", "-1") else text


def _members(archive: Path, cache_dir: str | None) -> Iterator[Member]:
    """Yield the files in order, but for hidden ones. A hard link has the content of its target."""
    archive = _uncompressed(archive, cache_dir)
    files: dict[str, tarfile.TarInfo] = {}
    with tarfile.open(archive, "r:") as tar:
        for entry in tar:
            if entry.isfile():
                files[entry.name] = entry
            content = files.get(entry.linkname if entry.islnk() else entry.name)
            parts = [part for part in PurePosixPath(entry.name).parts if part != ".."]
            if content and not any(part.startswith((".", "__MACOSX")) for part in parts):
                yield Member(entry.name, archive, content.offset_data, content.size)


def _uncompressed(archive: Path, cache_dir: str | None) -> Path:
    """Images are read in any order, so a compressed archive gets a plain copy in the cache."""
    try:
        tarfile.open(archive, "r:").close()
    except tarfile.ReadError:
        copy = cache_folder(cache_dir, "tar", files_key([archive])) / "images.tar"
        if not copy.is_file():
            with (
                whole_folder(copy.parent, shared=True) as staging,
                xopen(archive, "rb") as source,
                (staging / copy.name).open("wb") as destination,
            ):
                shutil.copyfileobj(source, destination)
        return copy
    return archive
