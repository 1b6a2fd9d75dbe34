site_name: keras_boostres
site_description: Boosting for Keras 3
strict: true
use_directory_urls: false # so that site/index.html opens without a server
hooks: [docs/site_hooks.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

# Paths are relative to the repository's root; see docs/site_hooks.py.
nav:
  - Home: README.md
  - Keras models:
      - docs/early-exit.md
      - docs/zoo.md
      - docs/layers.md
      - docs/grownet.md
      - docs/online-learning.md
      - Recipes: zoo/README.md
  - Tables:
      - docs/tables.md
      - docs/constraints-and-quantiles.md
      - docs/columns.md
      - docs/importing-trees.md
      - docs/leaving-tfdf.md
      - docs/inspection.md
  - Training and serving:
      - docs/tuning.md
      - docs/distribution.md
      - docs/serving.md
  - Reference:
      - docs/api.md
      - docs/benchmarks.md
      - CHANGELOG.md
  - For maintainers:
      - docs/architecture.md
      - CONTRIBUTING.md

validation:
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - offline
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/site_hooks.py]
            heading_level: 3
            show_root_toc_entry: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            filters: public
            members_order: [__all__, source]
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              warn_missing_types: false
              warn_unknown_params: false # `Args` also lists what `**options` takes
