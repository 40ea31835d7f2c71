site_name: gccs-plugin
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
nav:
  - index.md
  - tutorial.md
  - drop-in.md
  - The four jobs:
      - train.md
      - audit.md
      - harden.md
      - table.md
  - Reference:
      - method.md
      - attacks.md
      - data.md
      - formats.md
      - devices.md
      - api.md
  - evidence.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
