site_name: agentgym
site_description: A gym for multi-turn LLM agents.
site_dir: build/docs
use_directory_urls: false  # so that the pages can be opened as files

theme:
  name: readthedocs
  highlightjs: false  # it would be loaded from another host, and Pygments colours the code instead
  navigation_depth: 3
extra_css: [site/style.css]

nav:
  - Start:
      - index.md
      - tutorial.md
      - first-project.md
      - glossary.md
  - Environments:
      - environments.md
      - tools.md
      - images.md
      - conversations.md
      - multiplayer.md
      - checking.md
      - tasks.md
      - sandboxes.md
      - coding.md
      - browser.md
      - catalogue.md
      - interop.md
      - own-agent.md
      - inspect.md
      - verifiers.md
  - Training:
      - training.md
      - recipes.md
      - models.md
      - formats.md
      - methods.md
      - roles.md
      - stored-episodes.md
      - context.md
      - scaffolds.md
      - plugins.md
      - checkpoints.md
      - scaling.md
      - other-trainers.md
  - Evaluation:
      - evaluation.md
      - tau2-and-bfcl.md
      - diagnosing.md
      - many-runs.md
      - viewer.md
  - Measurements:
      - performance.md
      - evidence.md
  - Reference:
      - reference/api.md
      - reference/trees.md
      - reference/seams.md
      - reference/recipe-keys.md
      - reference/methods.md
      - reference/commands.md
  - Development:
      - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/site/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
watch: [agentgym]

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 90
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
