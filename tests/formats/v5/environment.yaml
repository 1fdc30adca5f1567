dependencies:
  - python=3.12
  - pip:
      - -e .
