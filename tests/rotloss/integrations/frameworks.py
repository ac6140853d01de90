"""Importing the frameworks for tests: offline, and without mmcv's compiled operators."""

import os
import shutil
import sys
import tempfile
import types
from importlib.util import find_spec
from pathlib import Path

import pytest

import rotloss


def require(package):
    if find_spec(package) is None and not os.environ.get("ROTBENCH_INTEGRATIONS"):
        pytest.skip(
            f"{package} is not installed: use tests/rotloss/integrations/run", allow_module_level=True
        )


class _Operators(types.ModuleType):
    """A double for `mmcv._ext`. The assigners need one of its operators."""

    @staticmethod
    def box_iou_rotated(a, b, out, mode_flag, aligned):
        assert mode_flag == 0
        out.copy_((rotloss.skew_iou if aligned else rotloss.pairwise_skew_iou)(a, b).flatten())

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *arguments, **keywords: pytest.fail(f"mmcv's {name} is not compiled")


def prepare_mmrotate():
    require("mmrotate")
    sys.modules["mmcv._ext"] = _Operators("mmcv._ext")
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
