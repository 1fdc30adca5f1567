name: data-tune
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip:
      - ray[default,data,tune]
