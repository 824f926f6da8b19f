# `./dev docs` copies the pages to build/manual, and builds them with this.
site_name: Plait
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false
            docstring_style: null
            members: true
            filters: ["!^_"]
            inherited_members: true
            show_root_heading: true
            show_source: false
            show_signature_annotations: true
nav:
  - README.md
  - Guides:
      - docs/guides/backend.md
      - docs/guides/large-models.md
      - docs/guides/calls.md
      - docs/guides/cpp.md
  - Setting up:
      - docs/installing.md
      - docs/running.md
      - docs/clusters.md
      - docs/security.md
      - docs/settings.md
  - Collectives:
      - docs/collectives.md
      - docs/pytorch.md
      - docs/gloo.md
      - docs/failures.md
      - docs/growing.md
      - docs/compression.md
  - Workers:
      - docs/workers.md
      - docs/models.md
      - docs/tables.md
      - docs/ops.md
      - docs/functions.md
  - More topics:
      - docs/rpc.md
      - docs/gpus.md
      - docs/tracing.md
      - docs/performance.md
  - API:
      - docs/api/python.md
      - docs/api/cpp.md
  - Internals:
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/wire.md
