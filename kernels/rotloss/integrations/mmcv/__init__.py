"""Run MMRotate with an mmcv that has no compiled operators.

Call `install()` before importing MMRotate, or start one of its scripts through this module:

    python -m rotloss.integrations.mmcv tools/train.py CONFIG
"""

import multiprocessing.spawn
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn

from rotloss.integrations.mmcv import operators

__all__ = ["install"]

_EXTENSION = "mmcv._ext"


class _Extension(ModuleType):
    """Stands for mmcv's compiled module, in which mmcv looks up every operator as it is imported."""

    def __init__(self) -> None:
        super().__init__(_EXTENSION)
        self.__spec__ = ModuleSpec(_EXTENSION, None)  # MMEngine asks for it
        vars(self).update(operators.COMPILED)

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("_"):
            raise AttributeError(name)

        def missing(*_: Any, **__: Any) -> NoReturn:
            raise NotImplementedError(
                f"mmcv's operator {name} is not compiled, and rotloss does not serve it: "
                "this model needs an mmcv that was built with its operators"
            )

        return missing


class _InstallOnArrival:
    """Unpickling this installs the operators."""

    def __reduce__(self) -> tuple[Any, ...]:
        code = f"import sys; sys.path[:] = path; from {__name__} import _replace; _replace()"
        return exec, (code, {"path": sys.path})


def _follow_into_workers() -> None:
    """Install the operators in spawned processes too, in which DOTAMetric computes IoU.

    This extends the data that such a process reads first, before it imports the main script.
    """
    prepare = multiprocessing.spawn.get_preparation_data

    def with_operators(name: str) -> dict[str, Any]:
        return prepare(name) | {__name__: _InstallOnArrival()}

    multiprocessing.spawn.get_preparation_data = with_operators


def _replace() -> None:
    sys.modules[_EXTENSION] = _Extension()
    ops = import_module("mmcv.ops")
    for home, functions in operators.WRAPPERS.items():
        for function in functions:
            setattr(import_module(f"mmcv.ops.{home}"), function.__name__, function)
            setattr(ops, function.__name__, function)
    _follow_into_workers()


def _imported_too_early() -> bool:
    """Return whether a framework has already been imported without the operators.

    Its modules catch a failed import of `mmcv.ops`, and keep functions that only raise an error.
    """
    tried = "mmcv.utils.ext_loader" in sys.modules
    return tried and any(name.startswith(("mmdet.", "mmrotate.")) for name in sys.modules)


def install() -> bool:
    """Provide mmcv's operators from rotloss and torchvision, in this process and the workers that it starts.

    Returns:
        False if mmcv has compiled operators that load, which are then kept. Otherwise True.

    Examples:
        >>> from rotloss.integrations import mmcv
        >>> installed = mmcv.install()
        >>> import mmrotate.models
    """
    if find_spec("mmcv") is None:
        raise ModuleNotFoundError(f"{__name__} needs mmcv: install rotbench's mmrotate extra")
    import_module("mmcv")
    try:
        return isinstance(import_module(_EXTENSION), _Extension)
    except ImportError as error:
        if find_spec(_EXTENSION):  # built for another PyTorch or CUDA, as a rule
            warnings.warn(f"mmcv's operators do not load, so rotloss serves them: {error}", stacklevel=2)
    if _imported_too_early():
        raise RuntimeError(
            "install() comes too late: call it before mmrotate or mmdet is imported, "
            f"or start the script with `python -m {__name__} SCRIPT`"
        )
    _replace()
    return True
