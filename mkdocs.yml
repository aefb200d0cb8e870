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
  - Introduction: index.md
  - tutorial.md
  - Guides:
      - guides/checkpoints.md
      - guides/going-back.md
      - guides/sharded.md
      - guides/trainers.md
      - guides/serving.md
      - guides/datasets.md
      - guides/caching.md
      - guides/async-service.md
      - guides/upkeep.md
  - Reference:
      - reference/stores.md
      - reference/runs.md
      - reference/models.md
      - reference/datasets.md
      - reference/caches.md
      - reference/buckets.md
      - reference/server.md
      - gpu.md
      - reference/commands.md
      - reference/api.md
      - changelog.md
  - Design:
      - guarantees.md
      - benchmarks.md
      - format.md
      - architecture.md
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
