"""Windows of the training images, which are read without a decoded copy of the data set on disk."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

pytest.importorskip("torchvision")

from rotbench.detector.data import image_store
from rotbench.detector.data.images import ImageFile
from rotbench.output.progress import silent


def stored(path, width, height):
    noise = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(noise).filter(ImageFilter.BoxBlur(2)).save(path)
    store = image_store.ImageStore([ImageFile(path, width, height, "", "")], path.parent / "tiles")
    store.write_blocks(0, silent)
    return store


@pytest.mark.parametrize(("name", "largest_mean_error"), [("large.png", 0), ("large.jpg", 0.5)])
def test_the_blocks_of_a_large_image_hold_its_pixels_in_about_its_space(tmp_path, name, largest_mean_error):
    store = stored(tmp_path / name, 1500, 1100)
    assert (
        sum(path.stat().st_size for path in store.folder.iterdir()) < 1.1 * (tmp_path / name).stat().st_size
    )
    for window in [(500, 500, 600, 600), (-20, -30, 80, 70), (1400, 1000, 1600, 1200)]:
        expected = np.asarray(Image.open(tmp_path / name).crop(window), float)
        assert abs(np.asarray(store.read(0, window)) - expected).mean() <= largest_mean_error


def test_small_images_take_no_space(tmp_path):
    store = stored(tmp_path / "small.jpg", 640, 512)
    assert not store.folder.exists()
    assert store.read(0, (600, 0, 700, 50)) == Image.open(tmp_path / "small.jpg").crop((600, 0, 700, 50))


def test_the_oldest_blocks_leave_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(image_store, "MEMORY_BYTES", 2 * 4 * image_store.BLOCK**2)
    store = stored(tmp_path / "large.jpg", 1536, 1536)
    store.read(0, (0, 0, 1536, 1536))
    assert [path.stem for path in store._memory] == ["0_1024_512", "0_1024_1024"]
