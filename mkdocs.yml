site_name: torchrl_suf
site_description: Offline-to-online and residual reinforcement learning on TorchRL
site_dir: build/site
use_directory_urls: false  # the built pages also work from the file system
exclude_docs: |
  hooks.py
  __pycache__/

theme:
  name: material
  font: false  # no requests to third-party hosts
  features: [navigation.sections, navigation.footer, content.code.copy]

nav:
  - Home: index.md
  - quickstart.md
  - Guides:
      - guides/fine-tuning.md
      - guides/residual-rl.md
      - guides/imitation.md
      - guides/datasets.md
      - guides/environments.md
      - guides/physical-systems.md
      - guides/checkpoints.md
      - guides/sweeps.md
      - guides/deployment.md
      - guides/wrappers.md
      - guides/torchrl.md
      - guides/custom-methods.md
  - Reference:
      - reference/api.md
      - reference/cli.md
      - reference/algorithms.md
      - reference/hyperparameters.md
      - reference/run-format.md
      - reference/glossary.md
  - benchmarks.md
  - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences

hooks:
  - docs/hooks.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            members_order: [__all__, source]
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
