# From before tokens, on the oldest Python that it supports.
name: old-ray
dependencies:
  - python=3.9
  - pip
  - pip:
      - ray[default]==2.47.1
      - click<8.3
