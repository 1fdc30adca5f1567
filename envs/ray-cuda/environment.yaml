# Ray with CuPy on CUDA 12, the last CUDA that runs on a V100.
name: ray-cuda
channels:
  - conda-forge
dependencies:
  - python=3.12
  - cuda-version=12.9
  - cuda-cudart
  - cuda-nvrtc
  - libcublas
  - nccl
  - cupy
  - rdma-core  # lets NCCL use InfiniBand
  - pip
  - pip:
      - ray[default]
