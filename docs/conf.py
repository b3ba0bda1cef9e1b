"""Sphinx's settings for the manual: `make docs`."""

from pathlib import Path

import raydet

project = "raydet"
release = raydet.__version__
extensions = ["myst_parser", "sphinx_copybutton"]
root_doc = "contents"  # the navigation has its own file, so that every page is plain Markdown
myst_heading_anchors = 3  # links to headings are then checked, and are written as on GitHub

html_theme = "furo"
html_title = f"raydet {release}"
html_show_copyright = False
html_copy_source = False
html_use_index = False
html_search_scorer = str(Path(__file__).with_name("search_scorer.js"))
html_static_path = ["static"]
html_css_files = ["tables.css"]
