name: torch-cpu
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch=*=cpu_generic*
  - gxx
  - rdma-core
  - pip:
      - ray[default,train,tune]
      - s3fs
