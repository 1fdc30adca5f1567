# The compressors that write a SIF and an image's layers.
name: tools
channels:
  - conda-forge
dependencies:
  - squashfs-tools
  - pigz
