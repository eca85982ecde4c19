"""Sphinx's settings. From the repository's root, `sphinx-build -W -c docs . build/site` builds the site.

The root is the source folder, so that the pages' relative links work both here and where the repository is browsed.
"""

import shutil
from importlib.metadata import version as installed_version
from pathlib import Path

from sphinx.application import Sphinx

project = "avalanche-ext"
release = installed_version(project)
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs", "docs/*.md", "docs/*.rst"]
exclude_patterns = [".*"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.viewcode"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
default_role = "code"
autodoc_default_options = {"exclude-members": "plugin_type, parts, reset, values"}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
html_static_path = html_css_files = ["site.css"]

NAVIGATION = {
    "Start": "tutorial choosing",
    "Use": "models data adding_tasks updating pretrained without_labels hub_table plugins saving experiments machines",
    "Methods": "methods stil osn plus rivals",
    "Evidence": "results reproduction speed",
    "Look up": "reference api own_method contributing ../CHANGELOG",
}


def _add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    for caption, pages in NAVIGATION.items() if page == root_doc else ():
        entries = "\n".join(f"docs/{name}" for name in pages.split())
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```\n"


def _add_index(app: Sphinx, error: Exception | None) -> None:
    if error is None and app.builder.name == "html":
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app: Sphinx) -> None:
    app.connect("source-read", _add_navigation)
    app.connect("build-finished", _add_index)
