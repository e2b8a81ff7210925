project = "vistack_cache"
html_theme = "furo"
html_title = project
html_show_copyright = False
exclude_patterns = ["_build"]
default_role = "literal"
