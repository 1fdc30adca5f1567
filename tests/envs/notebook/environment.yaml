name: notebook
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - pip:
      - ray[default,serve]
      - numpy
      - jupyterlab
