name: torch-cpu
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch=*=cpu_generic*
  - pip:
      - ray[default,train,tune]
      - s3fs
