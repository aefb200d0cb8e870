site_name: casstore
site_description: An async, content-addressed, crash-safe store for tensors and blobs
theme:
  name: material
  font: false # the site makes no request to another host
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [site.css]
nav:
  - Quick start: index.md
  - Guides:
      - values.md
      - training.md
      - transformers.md
      - lightning.md
      - flax.md
      - distributed.md
      - serving.md
      - named-files.md
      - blobs.md
      - async.md
      - datasets.md
      - preprocessing.md
      - caches.md
      - fingerprints.md
      - gpu.md
      - server.md
      - buckets.md
      - transfers.md
      - files.md
      - upkeep.md
      - extending.md
  - Reference:
      - api.md
      - commands.md
      - routes.md
      - guarantees.md
      - versions.md
      - format.md
      - benchmarks.md
      - architecture.md
      - changelog.md
markdown_extensions:
  - tables
  - pymdownx.snippets:
      check_paths: true
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            filters: ["!^_"]
            show_root_heading: true
            show_root_full_path: true
            show_signature_annotations: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            line_length: 80
