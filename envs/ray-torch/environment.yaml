# Ray Train and Tune with PyTorch on CUDA 12, the last CUDA that runs on a V100.
name: ray-torch
channels:
  - conda-forge
dependencies:
  - python=3.12
  - gxx  # for torch.compile and Triton
  - rdma-core  # lets NCCL use InfiniBand
  - pip
  - pip:
      - ray[default,train,tune]
      - torch==2.10.*  # later wheels need CUDA 13
      - s3fs
