name: embedding
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip:
      - ray[default,data]
      - onnxruntime
      - tokenizers>=1
