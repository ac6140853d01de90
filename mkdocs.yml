site_name: rotbench
site_description: Fast, verified losses for rotated boxes, and the tools that check and time them
# Links end in .html, so that the built site also opens from a folder, without a server.
use_directory_urls: false
strict: true

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.top
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

hooks:
  - tools/docs/commands.py
  - tools/docs/repository_files.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., kernels, reference]
          options:
            docstring_style: google
            docstring_section_style: list
            heading_level: 3
            separate_signature: true
            show_root_heading: true
            show_source: false

markdown_extensions:
  - def_list
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The same anchors as GitHub's, so that a link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/use-a-loss.md
      - tutorials/your-own-loss.md
  - How-to guides:
      - how-to/pytorch.md
      - how-to/mmrotate.md
      - how-to/ultralytics.md
      - how-to/audit.md
      - how-to/fuse.md
      - how-to/gate.md
      - how-to/boxes.md
      - how-to/report.md
      - how-to/curves.md
      - how-to/fit.md
      - how-to/train.md
      - how-to/score.md
      - how-to/paper.md
  - Library reference:
      - reference/library.md
      - reference/losses.md
      - reference/geometry.md
      - reference/assignment.md
      - reference/conventions.md
      - reference/roi-align.md
      - reference/fuse.md
      - Python API:
          - reference/api/rotloss.md
          - reference/api/integrations.md
          - reference/api/rotbench.md
  - Command reference:
      - reference/commands.md
      - reference/loss-option.md
      - reference/verify.md
      - reference/speed.md
      - reference/gate.md
      - reference/train.md
      - reference/formats.md
      - reference/score-files.md
      - reference/score-rules.md
      - reference/glossary.md
  - Explanation:
      - explanation/choosing.md
      - explanation/tolerances.md
      - explanation/timing.md
      - explanation/eel-gradient.md
      - explanation/architecture.md
