"""Build the site from the repository's root: sphinx-build -W -c docs . site"""

project = html_title = "jaxboost"
html_theme = "furo"
html_show_copyright = False
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

# The root is the source, so that a link out of docs/ works here as it does in the repository.
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "*/README.md"]
exclude_patterns = [".*", "site"]
myst_heading_anchors = 3

default_role = "code"  # docstrings put code between single backticks
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_use_ivar = True
