"""TensorFlow's ops against Pillow, and against what a viewer shows."""

import io
import struct

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageCms, ImageOps

import keras_boostres as kb
from keras_boostres.data.image_decoding import decoded, prepared

COLOURS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), "uint8")
SMOOTH = Image.fromarray(COLOURS).resize((24, 16))


def encoded(image, format, **options):
    image.save(file := io.BytesIO(), format, lossless=True, **options)
    return file.getvalue()


def opened(content):
    return Image.open(io.BytesIO(content))


@pytest.mark.parametrize("format", ["jpeg", "png", "webp"])
@pytest.mark.parametrize("byte_order", "<>")
def test_every_exif_orientation(format, byte_order):
    for orientation in range(10):
        exif = Image.Exif()
        exif.endian, exif[271], exif[274] = byte_order, "a camera", orientation
        content = encoded(SMOOTH, format, exif=exif)
        expected = np.asarray(ImageOps.exif_transpose(opened(content)), float)
        np.testing.assert_allclose(decoded(content, 99), expected, atol=2)


def test_damaged_metadata_is_ignored():
    junk = np.random.default_rng(0).bytes(300)
    content = encoded(SMOOTH, "jpeg", exif=b"Exif\0\0MM\0*" + junk, icc_profile=junk)
    np.testing.assert_array_equal(decoded(content, 99), decoded(encoded(SMOOTH, "jpeg"), 99))


def wide_gamut_profile(curve):
    """Display P3's primaries, with this tone curve."""
    primaries = [(0.5151, 0.2412, -0.001), (0.292, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)]
    tags = {
        f"{c}XYZ": b"XYZ \0\0\0\0" + fixed(*xyz) for c, xyz in zip("rgb", primaries, strict=True)
    }
    tags |= {f"{c}TRC": curve for c in "rgb"}
    table, body = struct.pack(">I", len(tags)), b""
    for name, value in tags.items():
        table += name.encode() + struct.pack(">II", 132 + 12 * len(tags) + len(body), len(value))
        body += value
    header = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()[4:128]
    return struct.pack(">I", 128 + len(table + body)) + header + table + body


def fixed(*numbers):
    return np.round(np.array(numbers) * 2**16).astype(">i4").tobytes()


TABLE = (np.linspace(0, 1, 300) ** 1.8 * 65535).astype(">u2").tobytes()


@pytest.mark.parametrize(
    ("format", "curve"),
    [
        ("jpeg", b"para\0\0\0\0\0\3\0\0" + fixed(2.4, 0.9479, 0.0521, 0.0774, 0.04045)),
        ("jpeg", b"para\0\0\0\0\0\0\0\0" + fixed(1.8)),
        ("png", b"curv\0\0\0\0" + struct.pack(">IHH", 1, 563, 0)),
        ("webp", b"curv\0\0\0\0" + struct.pack(">I", 300) + TABLE),
    ],
    ids=["piecewise", "power", "gamma", "table"],
)
def test_colour_profiles_convert_as_in_little_cms(format, curve):
    profile, srgb = wide_gamut_profile(curve), ImageCms.createProfile("sRGB")
    content = encoded(SMOOTH, format, icc_profile=profile)
    expected = np.asarray(
        ImageCms.profileToProfile(opened(content), io.BytesIO(profile), srgb), float
    )
    assert np.abs(expected - opened(content)).max() > 20
    np.testing.assert_allclose(decoded(content, 99), expected, atol=3)


@pytest.mark.parametrize(
    ("size", "crop"), [((20, 30), None), ((20, 30), 1.0), ((128, 128), 0.8), ((130, None), None)]
)
@pytest.mark.parametrize("format", ["jpeg", "png"])
def test_resizing_and_cropping_agree_with_pillow(size, crop, format):
    content = encoded(SMOOTH.resize((600, 480)), format)
    image, (height, width) = opened(content), (size[0], size[1] or 600)
    if crop is None:
        expected = image.resize((width, height))
    else:
        expected = ImageOps.fit(image, (width, height), bleed=(1 - crop) / 2)
    assert np.abs(prepared(content, size, 3, crop).numpy() - np.asarray(expected, float)).mean() < 1


@pytest.mark.parametrize(
    ("file_sizes", "crop"),
    [([(128, 128)], 1.0), ([(200, 140), (300, 256), (99, 99)], None), ([(2200, 2200)], 0.99)],
    ids=["no resizing", "several decoders", "antialiased"],
)
def test_the_shortcuts_for_plain_jpegs_change_no_pixel(file_sizes, crop, tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (99, 99, 3), "uint8"))
    files = [encoded(noise.resize(size), "jpeg") for size in file_sizes]
    (tmp_path / "only").mkdir()
    for number, content in enumerate(files):
        (tmp_path / f"only/{number}.jpg").write_bytes(content)
    images = kb.data.read_images(tmp_path, size=(128, 128), crop=crop)["train"]
    np.testing.assert_array_equal(images.pixels, [prepared(x, (128, 128), 3, crop) for x in files])


def test_fine_stripes_do_not_alias():
    stripes = np.tile(np.array([0, 0, 255], "uint8"), (640, 214))[:, :640]
    for format in ("jpeg", "png"):
        pixels = prepared(encoded(Image.fromarray(stripes), format), (128, 128), 1).numpy()
        assert pixels[:, 2:-2].std() < 30  # bilinear sampling alone gives 120


def test_formats_that_tensorflow_reads_wrongly_are_refused():
    animation = encoded(SMOOTH, "webp", save_all=True, append_images=[SMOOTH.rotate(90)])
    for content in (animation, encoded(SMOOTH, "gif"), encoded(SMOOTH, "bmp"), b""):
        with pytest.raises(tf.errors.InvalidArgumentError, match="JPEG, PNG or still WebP"):
            decoded(content, 99)


def test_images_come_out_as_a_viewer_shows_them(tmp_path):
    palette = Image.new("RGB", (2, 2), (10, 200, 30)).quantize(16)
    clear = Image.new("P", (2, 2), 0)
    clear.info["transparency"] = 0
    cases = [
        (Image.fromarray(np.full((2, 2), 100 * 257, "uint16")), "png tif", [100] * 3),
        (Image.fromarray(np.full((2, 2), 0.2, "float32")), "tif", [51] * 3),
        (Image.new("1", (2, 2), 0), "png bmp", [0] * 3),
        (palette, "png gif bmp", [10, 200, 30]),
        (clear, "png gif", [255] * 3),
        (Image.new("RGBA", (2, 2), (255, 0, 0, 51)), "png tif webp", [255, 204, 204]),
        (Image.new("LA", (2, 2), (0, 0)), "png", [255] * 3),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "tif jpg", [0, 255, 255]),
        (Image.new("RGB", (2, 2), (90, 90, 90)).convert("LAB"), "tif", [90] * 3),
    ]
    (tmp_path / "only").mkdir()
    for number, (image, suffixes, _) in enumerate(cases):
        for suffix in suffixes.split():
            image.save(tmp_path / "only" / f"{number}.{suffix}")
    expected = [shown for _, suffixes, shown in cases for _ in suffixes.split()]
    pixels = kb.data.read_images(tmp_path)["train"].pixels
    np.testing.assert_allclose(pixels[:, 0, 0], expected, atol=1)
