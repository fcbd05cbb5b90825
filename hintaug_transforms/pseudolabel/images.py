"""The one decoder for labelled and unlabelled images, and the listing of image files."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image
from torchvision.datasets.folder import IMG_EXTENSIONS

# Formats that need a Pillow plugin, such as HEIC, are listed so that their files are reported as unreadable.
_EXTENSIONS = {
    *IMG_EXTENSIONS,
    *(".apng", ".avif", ".dib", ".gif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpf", ".jpx", ".mpo", ".pbm", ".pcx"),
    *(".pnm", ".qoi", ".tga", ".heic", ".heif", ".hif", ".jxl"),
}
_EXIF_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FLOAT_WHITE_LEVELS = (1, 255)
_INTEGER_WHITE_LEVELS = tuple(2**bit_depth - 1 for bit_depth in (8, 10, 12, 14, 16))
# Resizing the shorter side of a narrower image to 256 pixels would allocate more than 130 MB.
_MAX_ASPECT_RATIO = 500
_MIN_LEVEL_INVISIBLE_ON_WHITE = 224


class DataError(ValueError):
    """The data cannot be used as it is. The message names the file, the class or the row."""


def open_image(
    source: Path | IO[bytes] | Image.Image, mode: str = "RGB", *, min_side: int | None = None, name: str | None = None
) -> Image.Image:
    """Decode an image: upright, with 8 bits per channel, and in `mode`. A PIL image as `source` is not modified.

    Args:
        source: A path, an open file or a PIL image.
        mode: The PIL mode of the result.
        min_side: If set, a JPEG file may be decoded at a reduced scale that keeps this many pixels per side.
        name: Identifies the image in error messages. The default is `source`.
    """
    try:
        if isinstance(source, Image.Image):
            return _convert_image(source, mode)
        with Image.open(source) as image:  # checks Pillow's pixel limit, from the header alone
            if min_side is not None:
                image.draft(None, (min_side, min_side))
            return _convert_image(image, mode)
    except DataError as error:
        raise DataError(f"The image {name or source} {error}") from None
    except Exception as error:  # Pillow's plugins raise many exception types on malformed files.
        raise DataError(f"Cannot read the image {name or source}: {error}") from error


def _convert_image(image: Image.Image, mode: str) -> Image.Image:
    if max(image.size) > _MAX_ASPECT_RATIO * min(image.size) or not min(image.size):
        raise DataError(f"has the size {image.size}, and the aspect ratio must be at most {_MAX_ASPECT_RATIO}.")
    image.load()
    # ImageOps.exif_transpose serialises all other tags again, and fails if one of them is malformed.
    transposition = _EXIF_TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if transposition is not None:
        image = image.transpose(transposition)
        image.info = {key: value for key, value in image.info.items() if key in ("transparency", "icc_profile")}
    if image.mode[0] in "IF":
        image = _reduce_bit_depth(image)
    if image.has_transparency_data and mode != "RGBA":
        image = _remove_transparency(image)
    return image if image.mode == mode else image.convert(mode)


def _reduce_bit_depth(image: Image.Image) -> Image.Image:
    """Scale to 8 bits from the smallest usual range that holds the values. `Image.convert` would clip them."""
    values = np.asarray(image)
    low, high = values.min(), values.max()
    white_levels = _FLOAT_WHITE_LEVELS if image.mode == "F" else _INTEGER_WHITE_LEVELS
    if not 0 <= low <= high <= white_levels[-1]:
        raise DataError(
            f"has values from {low:g} to {high:g}, so its white level is unknown. "
            "Save it with 8 or 16 bits, or as floats from 0 to 1."
        )
    white_level = next(level for level in white_levels if high <= level)
    return Image.fromarray((values * np.float32(255 / white_level)).round().astype(np.uint8))


def _remove_transparency(image: Image.Image) -> Image.Image:
    """Composite on white, or on black if the content would be invisible on white."""
    image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    for colour in ("white", "black"):
        result = Image.new("RGB", image.size, colour)
        result.paste(image, mask=image)
        if np.min(result.getextrema()) < _MIN_LEVEL_INVISIBLE_ON_WHITE:
            break
    return result


def normalize_name(name: str) -> str:
    """The form in which class and file names are compared. macOS stores accents decomposed."""
    return unicodedata.normalize("NFC", name).strip()


def is_image_file(path: Path) -> bool:
    return path.suffix.strip().lower() in _EXTENSIONS and not path.is_dir()


def list_visible_entries(directory: Path) -> list[Path]:
    """The sorted entries of `directory`, without hidden files and macOS archive metadata."""
    entries = (path for path in directory.iterdir() if not path.name.startswith(".") and path.name != "__MACOSX")
    return sorted(entries, key=lambda path: path.name)


def find_image_files(directory: Path, visited: set[Path] | None = None) -> Iterator[Path]:
    """The image files under `directory`, in a fixed order. Follows symbolic links, and enters each directory once."""
    visited = set() if visited is None else visited
    visited.add(directory.resolve())
    for path in list_visible_entries(directory):
        if is_image_file(path):
            yield path
        elif path.is_dir() and path.resolve() not in visited:
            yield from find_image_files(path, visited)
