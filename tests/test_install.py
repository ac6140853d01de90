"""An installed copy works, away from the checkout. Building it needs the package index."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(sys.platform != "linux", reason="written for Linux")]

ROOT = Path(__file__).parents[1]
VERIFY = ("verify", "--loss", "l1", "--pairs", "50")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed, so that what is tested need not be."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("rotbench", "kernels", "reference"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for arguments in (("init", "--template="), ("add", "."), (*identity, "commit", "-m", "Copy")):
        run("git", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, repository)
    return next(folder.glob("*.whl"))


def needed(requirements, without, extras=()):
    """The installed distributions that some requirements lead to."""
    for requirement in map(Requirement, requirements):
        marker = requirement.marker
        applies = not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if applies and requirement.name != without:
            yield (found := distribution(requirement.name))
            yield from needed(found.requires or (), without, requirement.extras)


class Environment:
    """Holds the declared dependencies and nothing else. They are links, to spare gigabytes of downloads."""

    def __init__(self, folder, source, without=None):
        self.prefix, self.home = folder / "environment", folder / "home"
        self.home.mkdir()
        venv.create(self.prefix, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": self.prefix}))
        declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        for found in {found.name: found for found in needed(declared, without)}.values():
            for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (packages / name).exists():
                    (packages / name).symlink_to(found.locate_file(name))
        pip = (sys.executable, "-m", "pip", "--python", self.prefix / "bin/python")
        run(*pip, "install", *(["--no-deps"] if without else []), source)

    def run(self, program, *arguments, through=()):
        variables = {"HOME": str(self.home), "PATH": os.defpath, "OMP_NUM_THREADS": "1"}
        return run(*through, self.prefix / "bin" / program, *arguments, cwd=self.home, env=variables)


def test_the_wheel_holds_the_three_typed_packages(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    packages = {name.split("/")[0] for name in names if ".dist-info/" not in name}
    assert packages == {"rotbench", "rotloss", "rotref"}
    assert {f"{package}/py.typed" for package in packages} <= set(names)


def test_the_wheel_leaves_the_choice_of_triton_to_torch(wheel):
    archive = zipfile.ZipFile(wheel)
    (metadata,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
    lines = archive.read(metadata).decode().splitlines()
    requirements = [
        Requirement(line.partition(": ")[2]) for line in lines if line.startswith("Requires-Dist")
    ]
    always = {x.name for x in requirements if not x.marker or x.marker.evaluate({"extra": ""})}
    assert "torch" in always
    assert not always & {"triton", "torchvision"}


def test_verify_passes_when_installed_from_git(repository, tmp_path):
    environment = Environment(tmp_path, f"git+{repository.as_uri()}")
    environment.run("rotbench", *VERIFY, "--backend", "cpu")
    code = (
        "import sys, rotloss; assert not {'rotbench', 'rotref'} & set(sys.modules); print(rotloss.__file__)"
    )
    assert Path(environment.run("python", "-c", code).strip()).is_relative_to(environment.prefix)


def test_without_triton_or_the_frameworks(wheel, tmp_path):
    environment = Environment(tmp_path, wheel, without="triton")
    with pytest.raises(AssertionError, match="No module named 'triton'"):
        environment.run("python", "-c", "import triton")
    environment.run("rotbench", *VERIFY)
    for extra in ("mmrotate", "ultralytics"):
        with pytest.raises(AssertionError, match=f"install rotbench's {extra} extra"):
            environment.run("python", "-c", f"import rotloss.integrations.{extra}")


def test_verify_passes_on_every_backend_from_a_read_only_installation(wheel, tmp_path):
    environment = Environment(tmp_path, wheel)
    # Root obeys permissions only once it has given up its capabilities.
    through = ("setpriv", "--bounding-set", "-all", "--inh-caps", "-all") if os.getuid() == 0 else ()
    folders = environment.prefix, environment.home
    run("chmod", "-R", "a-w", *folders)  # which does not follow the links
    try:
        for path in ("rotloss.__path__[0]", "os.environ['HOME']"):
            with pytest.raises(AssertionError, match="PermissionError"):
                environment.run(
                    "python", "-c", f"import os, rotloss; os.mkdir({path} + '/x')", through=through
                )
        environment.run("rotbench", *VERIFY, through=through)
    finally:
        run("chmod", "-R", "u+w", *folders)
