"""`ImageFolder`, on files as people really save them."""

import io
import multiprocessing
import os
import pickle
import struct
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms, ImageOps

import fastnn as nn
from fastnn.augment import Augmenter
from fastnn.data import ImageFolder

TILES = np.uint8(
    [[[200, 30, 30], [30, 200, 30], [30, 30, 200]], [[250, 250, 0], [0] * 3, [128] * 3]]
)
PICTURE = TILES.repeat(16, 0).repeat(16, 1)  # 32 x 48
GREY = PICTURE[..., 0]


def write(path, image=PICTURE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


@pytest.fixture
def seen(tmp_path):
    """What a folder shows of one file."""

    def read(name, image=PICTURE, size=(32, 48), **options):
        write(tmp_path / name / "class" / name, image, **options)
        return ImageFolder(tmp_path / name, size)[0]

    return read


@pytest.fixture
def numbered(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (7, 4, 5, 3), np.uint8)
    for number, image in enumerate(images):
        write(tmp_path / "abc"[number // 3] / f"{number}.png", image)
    return ImageFolder(tmp_path, (4, 5)), images


def assert_looks_like(image, expected, levels=6):
    """At the middles of the tiles, where lossy formats do not ring."""
    assert image.shape == (32, 48, 3)
    assert_allclose(
        image[8::16, 8::16], np.broadcast_to(expected, image.shape)[8::16, 8::16], 0, levels
    )


@pytest.mark.parametrize(
    "which",
    [
        *(3, -1, np.int64(2), slice(None), slice(5, 1, -2), slice(0, 0), [], [6, 0, 0, -2], ...),
        *(np.uint8([[0, 1], [2, 3]]), np.arange(7) % 2 == 0, None, (), (1, 2), (..., 0)),
        *((slice(1, 4), slice(None), [0, 2]), ([1, 5], [0, 3]), (2, slice(None), [0, 1])),
    ],
    ids=repr,
)
def test_it_is_indexed_like_an_array(numbered, which):
    folder, images = numbered
    assert_array_equal(folder[which], images[which], strict=True)


@pytest.mark.parametrize("which", [7, -8, [0, 7], 1.5, "a", [True, False]])
def test_a_bad_index(numbered, which):
    with pytest.raises(IndexError):
        numbered[0][which]


def test_attributes_subsets_and_copies(numbered, monkeypatch):
    folder, images = numbered
    assert (folder.shape, folder.dtype, len(folder)) == (images.shape, np.uint8, 7)
    assert (folder.classes, folder.labels.tolist()) == (["a", "b", "c"], [0, 0, 0, 1, 1, 1, 2])
    for same in (folder, list(folder), pickle.loads(pickle.dumps(folder))):
        assert_array_equal(np.asarray(same), images)
    monkeypatch.chdir(folder.root)
    relative = ImageFolder(".", (4, 5))
    monkeypatch.chdir("a")
    assert_array_equal(relative[:], images)
    os.remove(folder.paths[1])  # a subset reads nothing
    part = folder.subset([6, 1, 3]).subset(np.array([True, False, True]))
    assert (part.classes, part.labels.tolist()) == (folder.classes, [2, 1])
    assert_array_equal(part[:], images[[6, 3]])
    with pytest.raises(FileNotFoundError, match=r"1\.png"):
        folder[:]


def test_threads_and_forked_workers_read_the_same(numbered):
    folder = ImageFolder(numbered[0].root, 100)  # large enough for threads
    nn.set_num_threads(3)
    images = list(folder)
    assert_array_equal(folder[:], images)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(np.asarray, [folder]).get(300), images)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize("size", [(40, 40), (20, 50), (50, 20), (400, 400)])
def test_a_circle_stays_round_and_in_the_middle(seen, name, size):
    rows, columns = np.indices((203, 331))
    disc = (np.hypot(rows - 101, columns - 165) < 35).astype(np.uint8) * 255
    image = seen(name, disc, size)[..., 0] / 255
    radius = 35 * max(size[0] / 203, size[1] / 331)
    for places, length in zip(np.indices(size), size, strict=True):
        middle = np.average(places, weights=image)
        assert middle == pytest.approx((length - 1) / 2, abs=0.1)
        spread = np.sqrt(np.average((places - middle) ** 2, weights=image))
        assert spread == pytest.approx(radius / 2, rel=0.04)


@pytest.mark.parametrize(
    "name", ["a.JPG", "a.jpeg", "größe 猫.png", "a.bmp", "a.gif", "a.TIF", "a.webp"]
)
def test_formats(seen, name):
    assert_looks_like(seen(name), PICTURE)


def test_modes(seen):
    picture, grey = Image.fromarray(PICTURE), GREY[..., None]
    deep = GREY.astype(np.uint16) * 257
    assert_looks_like(seen("palette.png", picture.quantize(6)), PICTURE, 0)
    assert_looks_like(seen("cmyk.jpg", picture.convert("CMYK")), PICTURE)
    assert_looks_like(seen("cmyk.tif", picture.convert("CMYK")), PICTURE, 0)
    assert_looks_like(seen("misnamed.jpg", format="PNG"), PICTURE, 0)
    assert_looks_like(seen("bits.png", GREY > 100), (grey > 100) * 255, 0)
    for name, values in {"8.png": GREY, "16.png": deep, "16.tif": deep.astype(">u2")}.items():
        assert_looks_like(seen(name, values), grey, 0)
    assert_looks_like(seen("16.pgm", deep.astype(np.int32)), grey, 0)
    assert_looks_like(seen("float.tif", np.float32(GREY / 255)), grey, 0)
    with pytest.raises(ValueError, match=r"bright\.tif.*must lie in 0\.\.1"):
        seen("bright.tif", np.float32(GREY))


def test_white_shows_through_transparency(seen):
    alpha = PICTURE[..., 1:2]
    for name, image in (("rgba.png", PICTURE), ("la.png", GREY[..., None])):
        expected = 255 - (255 - image) * (alpha / 255)
        assert_looks_like(seen(name, np.dstack([image, alpha])), expected, 1)
    expected = np.where(GREY == 0, 255, GREY)[..., None]
    for name, image in (("key.png", GREY), ("key.gif", GREY), ("16.png", GREY * np.uint16(257))):
        assert_looks_like(seen(name, image, transparency=0), expected, 0)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(seen, name, orientation):
    picture, exif = Image.fromarray(PICTURE.repeat(4, 0).repeat(4, 1)), Image.Exif()
    picture.getexif()[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)  # the inverse
    exif[0x0112] = orientation
    stored = np.asarray(ImageOps.exif_transpose(picture))
    assert_looks_like(seen(name, stored, exif=exif), PICTURE)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("exif", [b"Exif\0\0not a TIFF header", b"Exif\0\0II*\0"])
def test_broken_exif_data_is_skipped(seen, name, exif):
    assert_looks_like(seen(name, exif=exif, dpi=(72, 72)), PICTURE)


def test_a_colour_profile_is_applied(seen):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert_looks_like(seen("srgb.png", icc_profile=profile), PICTURE, 0)
    assert_looks_like(seen("broken.png", icc_profile=b"nonsense"), PICTURE, 0)
    swapped = profile.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    assert_looks_like(seen("swapped.png", icc_profile=swapped), PICTURE[..., ::-1], 1)


def encoded(kind):
    Image.fromarray(PICTURE).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"<html>Not found</html>",
        encoded("JPEG")[:-100],
        encoded("PNG")[:-60],
        encoded("EPS"),
        encoded("BMP")[:18] + struct.pack("<ii", 90_000, 90_000) + encoded("BMP")[26:],
    ],
    ids=["empty", "page", "short JPEG", "short PNG", "PostScript", "huge"],
)
@pytest.mark.parametrize("name", ["0.jpg", "9.jpg"])
def test_a_broken_file_is_named(numbered, tmp_path, content, name):
    (tmp_path / "c" / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name} cannot be read as an image"):
        ImageFolder(tmp_path, 100)[:]


def test_clutter_is_ignored_and_links_are_followed(tmp_path):
    root = tmp_path / "root"
    for name in ("a/1.png", "a/deeper/2.png", "a/.3.png", "a/.cache/4.png", ".git/5.png", "6.png"):
        write(root / name)
    write(root / "__MACOSX" / "a" / "7.png")
    write(tmp_path / "elsewhere" / "8.png")
    for name in ("Thumbs.db", "notes.txt", "._1.png"):
        (root / "a" / name).write_text("x")
    (root / "b").symlink_to(tmp_path / "elsewhere")
    (root / "a" / "up").symlink_to(root)
    (root / "a" / "deeper" / "loop").symlink_to(root / "a")
    folder = ImageFolder(root, 8)
    assert [os.path.basename(path) for path in folder.paths] == ["1.png", "2.png", "8.png"]
    assert folder.classes == ["a", "b"]


def test_class_numbers_stay_those_of_the_training_folder(tmp_path):
    for name in ("train/ant", "train/b\xe9e", "train/cat", "val/be\u0301e", "val/cat"):
        write(tmp_path / name / "1.png")
    train = ImageFolder(tmp_path / "train", 8)
    assert ImageFolder(tmp_path / "val", 8, train.classes).labels.tolist() == [1, 2]
    with pytest.raises(ValueError, match="classes has no 'ant'"):
        ImageFolder(tmp_path / "train", 8, train.classes[1:])


@pytest.mark.parametrize(
    ("root", "size", "classes", "message"),
    [
        ("missing", 8, None, "missing"),
        ("a", 8, None, "a subfolder of images for each class"),
        (".", 0, None, "size"),
        (".", (8, 8, 3), None, "size"),
        (".", 8, "abc", "classes must be a list"),
        (".", 8, {"a", "b", "c"}, "classes must be a list"),
        (".", 8, list("abca"), "each class once"),
    ],
)
def test_bad_arguments(numbered, tmp_path, root, size, classes, message):
    with pytest.raises((FileNotFoundError, TypeError, ValueError), match=message):
        ImageFolder(tmp_path / root, size, classes)


def test_a_folder_trains_in_flat_memory(tmp_path):
    for name, level in (("dark", 60), ("light", 190)):
        write(tmp_path / name / "1.bmp", np.full((128, 128, 3), level, np.uint8))
    folder = ImageFolder(tmp_path, 128).subset(np.arange(400) % 2)  # 20 MB
    net = nn.MultiLayerNet([nn.Flatten(), nn.Dense(2), nn.Softmax()], insize=(4, 4, 3))
    cost, crops = nn.CategoricalCrossEntropyCost(), Augmenter(4, preprocess="inception")
    folder[0]  # Pillow imports its plug-ins
    tracemalloc.start()
    nn.train(net, cost, folder, folder.labels, 1, 8, None, nn.Adam(0.05), crops, progress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6
    assert nn.predict(net, folder.subset([0, 1])).argmax(axis=1).tolist() == [0, 1]
