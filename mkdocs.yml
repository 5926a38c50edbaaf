# `make docs` builds the manual and the reference into build/site. A broken docstring, link or anchor fails it.
site_name: lit_chunkce
site_dir: build/site
use_directory_urls: false  # so that it opens from the disk
hooks: [docs/mkdocs_hook.py]
theme:
  name: readthedocs
  navigation_depth: 3
  highlightjs: false
validation:
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # read the source, and import nothing
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            extensions: [docs/mkdocs_hook.py]
            inherited_members: [hidden_states]
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_toc_entry: false
            show_source: false
