# Ray with its dashboard and Jobs API. Copy this file to start your own environment.
name: ray-cpu
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - pip:
      - ray[default]
      - numpy
