# Ray Data with RAPIDS (cuDF and cuML) on CUDA 12.
name: ray-rapids
channels:
  - conda-forge
dependencies:
  - python=3.12
  - rdma-core  # without it, NCCL falls back from InfiniBand to TCP
  - pip
  - pip:
      - ray[default,data]
      - cudf-cu12
      - cuml-cu12
