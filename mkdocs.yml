site_name: gccs-plugin
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
nav:
  - index.md
  - Guides:
      - tutorial.md
      - your-model.md
      - More questions: audit-questions.md
      - recipe.md
      - calibration.md
  - Reference:
      - method.md
      - audit.md
      - table.md
      - attacks.md
      - data.md
      - devices.md
      - checkpoints.md
      - api.md
  - Evidence:
      - results.md
      - regimes.md
      - benchmarks.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., adapters, benchmarks]
          options:
            heading_level: 3
            members_order: source
            show_root_heading: true
            show_root_full_path: false
            show_source: false
