"""MkDocs hooks that lay the site out like the repository, and check its API reference.

MkDocs normally sees nothing outside docs/. Here the README is the home page, and every file that a
page links to is published at its own path, so one relative link works on the site and in a clone.
"""

import re
from pathlib import Path

import griffe
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
RELATIVE_LINK = re.compile(r"(?<=\]\()[^):#\s]+(?=[)#])")


class DoctestExamples(griffe.Extension):
    """Renders doctests as code, which mkdocstrings does only under the plural "Examples"."""

    def on_instance(self, *, obj, **_):
        if obj.docstring and ">>>" in obj.docstring.value:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)


def file_for(link, page):
    """Return the link, or the link to its README if it leads to a folder."""
    return f"{link.rstrip('/')}/README.md" if (page.parent / link).is_dir() else link


def on_files(files, config):
    """Return the theme's files, the pages, and the files that the pages link to."""
    pending, published = [ROOT / "README.md", *ROOT.glob("docs/*.md")], set()
    while pending:
        path = pending.pop().resolve()
        if path in published or not path.is_file():  # MkDocs reports a broken link itself
            continue
        published.add(path)
        if path.suffix == ".md":
            links = RELATIVE_LINK.findall(path.read_text("utf-8"))
            pending += [path.parent / file_for(link, path) for link in links]

    names = sorted(path.relative_to(ROOT).as_posix() for path in published)
    theme_files = [file for file in files if file.src_dir != config.docs_dir]
    own_files = [File(name, str(ROOT), config.site_dir, False) for name in names]
    return Files(theme_files + own_files)


def on_page_markdown(markdown, page, **_):
    """Point each link to a folder at the folder's README."""
    return RELATIVE_LINK.sub(lambda link: file_for(link[0], ROOT / page.file.src_uri), markdown)


def on_page_content(html, page, **_):
    """Fail the build if the API reference lacks a name that a public `__all__` lists."""
    if page.file.src_uri != "docs/api.md":
        return
    package = griffe.load("keras_boostres", search_paths=[ROOT])
    public = []
    for name in package.exports:
        if name in package.modules:
            public += [
                member.path
                for member in package[name].members.values()
                if member.is_public
                and member.name not in package.exports
                and (member.is_alias or not member.is_module)
            ]
        else:
            public.append(package[name].path)
    if missing := [path for path in public if f'id="{path}"' not in html]:
        raise PluginError(f"docs/api.md does not show {', '.join(missing)}.")
