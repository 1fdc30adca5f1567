# vLLM with Ray as its executor. Its wheels are built for CUDA 13, which does not run on a V100.
name: ray-vllm
channels:
  - conda-forge
dependencies:
  - python=3.12
  - __glibc>=2.31  # llguidance, which vLLM needs, has no wheel for an older one
  - gxx=14  # for Triton and torch.compile; CUDA 13.0's nvcc refuses a GCC newer than 15
  - rdma-core  # without it, NCCL falls back from InfiniBand to TCP
  - pip
  - pip:
      - ray[default]
      - vllm
variables:
  VLLM_NO_USAGE_STATS: "1"  # vLLM would otherwise report to its makers
