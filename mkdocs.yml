site_name: mrflow
theme:
  name: readthedocs
  highlightjs: false  # It loads from a CDN. Pygments highlights at build time instead.

# The site has the layout of the repository, so one relative link works in both, and every link is validated.
docs_dir: .
site_dir: site
exclude_docs: |
  /*
  !/README.md
  !/CHANGELOG.md
  !/CONTRIBUTING.md
  !/docs/
  !/workflows/
  !/assets/
  !/css/
  !/img/
  !/js/
  !/search/
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - README.md
  - Manual:
      - Overview: docs/index.md
      - docs/tutorial.md
      - docs/jobs.md
      - docs/tables.md
      - docs/sql.md
      - docs/services.md
      - docs/formats.md
      - docs/lakehouse.md
      - docs/resume.md
      - docs/incremental.md
      - docs/production.md
      - docs/clusters.md
      - docs/shuffle.md
      - docs/migrating.md
      - docs/performance.md
  - Reference:
      - docs/api.md
      - docs/reference.md
      - docs/cli.md
      - docs/artifacts.md
      - docs/glossary.md
      - CHANGELOG.md
  - Development:
      - CONTRIBUTING.md
      - docs/architecture.md

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - same-dir
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 3
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            # Links `Unpack[CsvOptions]` to its class. The unpack_typeddict extension would omit inherited keys.
            signature_crossrefs: true
