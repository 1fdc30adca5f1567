# The hooks call the Makefile, so they use the same linters and versions as CI.
repos:
  - repo: local
    hooks:
      - id: lint-python
        name: ruff, mypy and import-linter
        entry: make --silent lint-python
        language: system
        files: \.(py|ipynb)$|^(pyproject\.toml|Makefile)$
        pass_filenames: false
      - id: lint-shell
        name: shellcheck
        entry: make --silent lint-shell
        language: system
        types_or: [shell, makefile]
        pass_filenames: false
