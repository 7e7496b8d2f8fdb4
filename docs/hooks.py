"""Makes the site from pages that are written for a git host, where a link can lead out of docs/.

The pages at the top of the repository join the site, and a linked source file is published as text.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

CHECKOUT = Path(__file__).parent.parent
TOP_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md", "SECURITY.md": "security.md"}
# The path in `[text](path)`, or in `[key]: path`.
LINK = re.compile(r"(?:(?<=\]\()|(?<=\]: ))(?!https?:)[\w./-]+")


def site_path(link, page):
    """Where a link leads in the repository, and in the site."""
    path = posixpath.normpath(link if page in TOP_PAGES.values() else f"docs/{link}")
    if path.startswith("docs/"):
        return path, path.removeprefix("docs/")
    return path, TOP_PAGES.get(path, f"source/{path}.txt")


def on_files(files, config):
    for path, name in TOP_PAGES.items():
        files.append(File.generated(config, name, abs_src_path=str(CHECKOUT / path)))
    for page in files.documentation_pages():
        for link in LINK.findall(page.content_string):
            path, name = site_path(link, page.src_uri)
            if (CHECKOUT / path).is_file() and not files.get_file_from_path(name):
                files.append(File.generated(config, name, abs_src_path=str(CHECKOUT / path)))


def on_page_markdown(markdown, page, **_):
    markdown = markdown.replace("```python notest\n", "```python\n")
    return LINK.sub(lambda link: site_path(link[0], page.file.src_uri)[1], markdown)
