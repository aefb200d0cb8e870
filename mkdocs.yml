site_name: casstore
site_description: An async, content-addressed, crash-safe store for tensors and blobs
theme:
  name: readthedocs
  highlightjs: false
nav:
  - Quick start: index.md
  - Guides:
      - values.md
      - blobs.md
      - async.md
      - gpu.md
      - datasets.md
      - preprocessing.md
      - caches.md
      - server.md
      - buckets.md
      - transfers.md
      - distributed.md
      - files.md
      - upkeep.md
  - Reference:
      - api.md
      - commands.md
      - routes.md
      - guarantees.md
      - format.md
      - benchmarks.md
      - architecture.md
markdown_extensions:
  - tables
  - toc:
      permalink: false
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
            show_root_full_path: false
            show_source: false
            show_bases: false
