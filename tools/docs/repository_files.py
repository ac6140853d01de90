"""MkDocs hook that adds to the site the files outside docs/ that the manual links to.

A page links to results and examples by their relative paths, so that it reads well in the repository. In the
site those files lie under repository/, and a source file becomes a page that shows its code.
"""

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+(?=[)#])")
_LANGUAGES = {".py": "python", ".yml": "yaml", "": "text"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    unread = sorted(DOCS.rglob("*.md"))
    while unread:
        page = unread.pop()
        for link in _LINK.findall(page.read_text(encoding="utf-8")):
            target = (page.parent / link).resolve()
            if target.is_file() and files.get_file_from_path(_place_in_site(target)) is None:
                files.append(_site_file(target, config))
                if target.suffix == ".md":
                    unread.append(target)
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    if page.file.abs_src_path is None:
        return markdown
    folder = Path(page.file.abs_src_path).parent

    def link_in_site(link: re.Match[str]) -> str:
        target = (folder / link[0]).resolve()
        if not target.is_file():
            return link[0]  # MkDocs reports the broken link.
        return Path(os.path.relpath(_place_in_site(target), Path(page.file.src_uri).parent)).as_posix()

    return _LINK.sub(link_in_site, markdown)


def _place_in_site(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return f"repository/{path.relative_to(ROOT).as_posix()}{'.md' if path.suffix in _LANGUAGES else ''}"


def _site_file(path: Path, config: MkDocsConfig) -> File:
    place, inclusion = _place_in_site(path), InclusionLevel.NOT_IN_NAV
    if path.suffix not in _LANGUAGES:
        return File.generated(config, place, abs_src_path=str(path), inclusion=inclusion)
    code = f"````{_LANGUAGES[path.suffix]}\n{path.read_text(encoding='utf-8')}````"
    page = f"# `{path.relative_to(ROOT).as_posix()}`\n\n{code}\n"
    return File.generated(config, place, content=page, inclusion=inclusion)
