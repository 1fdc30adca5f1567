# What a login node needs to build for a client that cannot. The pins are pyproject.toml's.
name: builder
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip:
      - conda-pack==0.9.2
      - py-rattler==0.30.0
      - uv==0.13.15
      - filelock
      - lazy-loader
      - msgspec[toml]
      - packaging
      - pyelftools
      - pyyaml
      - spython
      - zstandard
