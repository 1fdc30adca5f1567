# Replaces the glibc of images/system for an environment whose floor is raised.
name: glibc
channels:
  - conda-forge
dependencies:
  - sysroot_linux-64=2.34
