site_name: halfwise
site_description: float16 and bfloat16 in PyTorch, fast and right on any machine

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

# `make docs` is strict, so each of these is an error.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            inherited_members: true
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
            show_bases: false

not_in_nav: results/*

nav:
  - Start: index.md
  - How fast?: benchmarks.md
  - Guides:
      - guides/speed-up.md
      - guides/generate.md
      - guides/8-bit.md
      - guides/fine-tune.md
      - guides/find-a-nan.md
      - guides/custom-operator.md
      - guides/test.md
      - guides/migrate.md
  - Reference:
      - api/enable.md
      - api/operators.md
      - api/special.md
      - api/optim.md
      - api/amp.md
      - api/check.md
      - api/json.md
      - api/keep_fp32.md
      - api/testing.md
      - api/compat.md
      - command.md
      - coverage.md
  - Explanation:
      - numerics.md
      - acceleration.md
      - compile.md
      - checker.md
      - reliability.md
      - gpu.md
      - architecture.md
