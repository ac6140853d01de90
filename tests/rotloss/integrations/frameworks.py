"""Importing the frameworks for tests: offline, and without mmcv's compiled operators."""

import os
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from rotloss.integrations.mmcv import install


def require(package):
    if find_spec(package) is None and not os.environ.get("ROTBENCH_INTEGRATIONS"):
        pytest.skip(
            f"{package} is not installed: use tests/rotloss/integrations/run", allow_module_level=True
        )


def prepare_mmrotate():
    require("mmrotate")
    install()
    from mmrotate.utils import register_all_modules

    register_all_modules()


def prepare_ultralytics():
    """Returns the folder of its settings, which lasts as long as the returned object."""
    require("ultralytics")
    import matplotlib

    home = tempfile.TemporaryDirectory()
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=home.name)
    from ultralytics.utils import SETTINGS, USER_CONFIG_DIR

    SETTINGS.update(sync=False)
    # It would download this font.
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), USER_CONFIG_DIR / "Arial.ttf")
    return home
