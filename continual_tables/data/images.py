"""How an image file becomes 8-bit RGB pixels."""

import io
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from continual_tables.messages import InputError

MAX_PIXELS = 80_000_000
# EPS starts Ghostscript, IPTC may hold any other format, and of the rest Pillow knows only the header.
_NOT_READ = ("EPS", "IPTC", "WMF", "BUFR", "GRIB", "HDF5", "MPEG")
WHOLE, FLOAT = 1, 2  # the kinds of value with more than 8 bits
Ranges = dict[int, tuple[float, float]]  # for each kind: black, and the first value past white
USUAL_RANGES: Ranges = {WHOLE: (0.0, 65536.0), FLOAT: (0.0, 256.0)}


class Decoded(NamedTuple):
    image: Image.Image
    kind: int = 0  # of its values, if they had more than 8 bits
    least: float = 0.0
    greatest: float = 0.0


def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.OPEN if name not in _NOT_READ]


def suffixes() -> tuple[str, ...]:
    readable = {*_formats(), "MPO"}  # which is opened as a JPEG
    return tuple(suffix for suffix, name in Image.registered_extensions().items() if name in readable)


def _upright(image: Image.Image) -> Image.Image:
    """Not by `ImageOps.exif_transpose`, which writes the other EXIF fields again, and fails if one is malformed."""
    image.load()
    turns = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
    turn = dict(enumerate(turns, 2)).get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image.transpose(Image.Transpose[turn]) if turn else image


def _low_bytes(image: Any, content: bytes) -> np.ndarray | None:
    """Of 16-bit colour, Pillow keeps the high bytes. Told that they come in the other order, it gives the low ones."""
    modes = [tile[3] if isinstance(tile[3], tuple) else (tile[3],) for tile in image.tile]
    if image.format not in ("PNG", "TIFF") or not modes or str(modes[0][0])[:-1] not in ("RGB;16", "RGBA;16"):
        return None
    again: Any = Image.open(io.BytesIO(content), formats=[image.format])
    for number, (tile, (mode, *rest)) in enumerate(zip(image.tile, modes, strict=True)):
        swapped = mode[:-1] + ("L" if mode.endswith("B") else "B")
        fields = (*tile[:3], (swapped, *rest) if rest else swapped)
        again.tile[number] = getattr(tile, "_make", tuple)(fields)
    return np.asarray(_upright(again))[..., :3]


def range_for(kind: int, least: float, greatest: float) -> tuple[float, float]:
    """Black and white for all of a set's values of one kind: a usual range if they fill enough of it, or their own."""
    if least >= 0 and kind == WHOLE and greatest < 2**16:
        return 0.0, float(next(2**bits for bits in (8, 10, 12, 14, 16) if greatest < 2**bits))
    for white in (1.0, 256.0):
        if least >= 0 and kind == FLOAT and white / 16 < greatest <= white:
            return 0.0, white
    return least, greatest if greatest > least else math.nextafter(least, math.inf) + 1


def _to_8_bits(image: Image.Image, low_bytes: np.ndarray | None, ranges: Ranges) -> Decoded:
    """Pillow would clip deeper values in place of scaling them."""
    if low_bytes is None and not image.mode.startswith(("I", "F")):
        return Decoded(image)
    stored = np.asarray(image)
    values = stored if low_bytes is None else 256 * stored[..., :3].astype(np.int32) + low_bytes
    kind, finite = FLOAT if values.dtype.kind == "f" else WHOLE, values[np.isfinite(values)]
    black, white = ranges[kind]
    pixels = np.nan_to_num((values.astype(np.float64) - black) * (256 / (white - black))).clip(0, 255).astype(np.uint8)
    if low_bytes is not None:
        pixels = np.dstack([pixels, stored[..., 3:]])  # Any alpha channel stays as it is.
    extremes = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    return Decoded(Image.fromarray(pixels), kind, *extremes)


def as_rgb(image: Image.Image, low_bytes: np.ndarray | None = None, ranges: Ranges | None = None) -> Decoded:
    """Upright, and with any transparency shown over white."""
    decoded = _to_8_bits(_upright(image), low_bytes, USUAL_RANGES | (ranges or {}))
    image = decoded.image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return decoded._replace(image=image.convert("RGB"))


def decode(path: str, at_least: int | None = None, ranges: Ranges | None = None) -> Decoded:
    """A file as RGB. A JPEG may come reduced, to no less than `at_least`."""
    try:
        content = Path(path).read_bytes()
        image: Image.Image = Image.open(io.BytesIO(content), formats=_formats())
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if at_least:
            image.draft(None, (at_least, at_least))
        return as_rgb(image, _low_bytes(image, content), ranges)
    except Image.DecompressionBombError:
        raise InputError(f"{path} has more than {MAX_PIXELS:,} pixels. Shrink it or remove it.") from None
    except MemoryError:
        raise
    except Exception as error:  # Each of Pillow's readers has errors of its own.
        cause = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"Cannot decode {path} ({cause}). Replace it or remove it.") from error


def square(image: Image.Image, size: int, interpolation: str = "bilinear") -> np.ndarray:
    """The central square, as (3, size, size)."""
    return np.array(ImageOps.fit(image, (size, size), Image.Resampling[interpolation.upper()])).transpose(2, 0, 1)
