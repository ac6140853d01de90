"""Reading the git repository around the working folder. Nothing here writes to it."""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from rotbench.errors import InputError


class GitError(InputError):
    """git is not installed, or it has refused a command."""


def _git(folder: Path, *words: str, **variables: str) -> str:
    environment = os.environ | {"GIT_OPTIONAL_LOCKS": "0"} | variables  # or `status` would rewrite the index
    try:
        run = subprocess.run(["git", *words], cwd=folder, env=environment, capture_output=True, check=False)
    except FileNotFoundError as error:
        raise GitError("git is not installed") from error
    if run.returncode:
        raise GitError(run.stderr.decode(errors="replace").strip().partition("\n")[0].removeprefix("fatal: "))
    return os.fsdecode(run.stdout).removesuffix("\n")


class Revision(NamedTuple):
    root: Path  # of the working tree
    name: str  # as the user typed it
    commit: str

    def __str__(self) -> str:
        return self.commit[:10] if self.commit.startswith(self.name) else f"{self.name} ({self.commit[:10]})"

    def export(self, folder: Path) -> None:
        """Write the revision's files into a folder, with those of the submodules that are checked out."""
        with tempfile.TemporaryDirectory() as scratch:
            index = str(Path(scratch, "index"))
            _git(self.root, "-c", "core.splitIndex=false", "read-tree", self.commit, GIT_INDEX_FILE=index)
            _git(self.root, "checkout-index", "--all", f"--prefix={folder.as_posix()}/", GIT_INDEX_FILE=index)
        for entry in _git(self.root, "ls-tree", "-rdz", self.commit).split("\0"):
            description, _, path = entry.partition("\t")
            if " commit " in description and (self.root / path / ".git").exists():
                Revision(self.root / path, self.name, description.split()[2]).export(folder / path)


def find_revision(name: str) -> Revision:
    """Look up a commit of the repository that contains the working folder."""
    try:
        root = Path(_git(Path.cwd(), "rev-parse", "--show-toplevel")).resolve()
    except GitError as error:
        raise InputError(f"--base needs a git repository around the working folder: {error}") from error
    try:
        commit = _git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
    except GitError:
        message = f"--base {name!r} names no commit in {root}"
        if _git(root, "rev-parse", "--is-shallow-repository") == "true":
            message += (
                ", which is a shallow clone. Run `git fetch --unshallow`, "
                "or give actions/checkout the setting `fetch-depth: 0`"
            )
        raise InputError(message) from None
    return Revision(root, name, commit)


def commit_info() -> dict[str, Any]:
    """Describe the current commit with the keys that pytest-benchmark uses."""
    here = Path.cwd()
    try:
        commit, time, author_time = _git(
            here, "show", "-s", "--no-show-signature", "--format=%H %cI %aI"
        ).split()
        branch = _git(here, "branch", "--show-current") or "(detached head)"
        dirty = bool(_git(here, "status", "--porcelain", "--untracked-files=no"))
        project = Path(_git(here, "rev-parse", "--show-toplevel")).name
    except GitError:
        commit, time, author_time, branch, dirty, project = (
            "unversioned",
            "",
            "",
            "(unknown)",
            False,
            here.name,
        )
    times = {"time": time or None, "author_time": author_time or None}
    return {"id": commit, **times, "dirty": dirty, "project": project, "branch": branch}
