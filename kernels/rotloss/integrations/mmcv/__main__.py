"""Run a script, such as MMRotate's tools/train.py, with mmcv's operators served by rotloss."""

import argparse
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

from rotloss.integrations.mmcv import install


def _find(script: Path) -> Path | None:
    """Find a script. An MMRotate that pip has installed keeps its tools folder inside the package."""
    package = find_spec("mmrotate")
    shipped = [Path(package.origin).parent / ".mim" / script] if package and package.origin else []
    return next((path for path in [script, *shipped] if path.is_file()), None)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m rotloss.integrations.mmcv", description=__doc__)
    parser.add_argument("script", type=Path, help="a file here, or else one that MMRotate ships")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, default=[], help="passed to the script")
    given = parser.parse_args(sys.argv[1:2])
    script = _find(given.script)
    if script is None:
        parser.error(f"there is no file {given.script}, here or in MMRotate: try tools/train.py")
    try:
        install()
    except ModuleNotFoundError as error:
        parser.error(str(error))
    sys.argv = [str(script), *sys.argv[2:]]
    sys.path.insert(0, str(script.resolve().parent))  # as `python SCRIPT` does
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
