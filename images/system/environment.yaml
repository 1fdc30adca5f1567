# What lies under the environment in an image. It comes from conda-forge, which can be locked.
name: system
channels:
  - conda-forge
dependencies:
  - sysroot_linux-64=2.28  # glibc
  - libgcc                 # raylet and gcs_server look for these two on the system's path
  - libstdcxx
  - ca-certificates
  - tzdata
  - bash                   # KubeRay's commands and probes
  - wget
  - grep
  - coreutils
  - findutils
  - sed
  - tar                    # oc cp
  - gzip
  - which                  # scripts, and libraries such as Triton, call these
  - gawk
  - procps-ng              # ps, free
  - inetutils              # hostname
  - less                   # for a shell
  - nano
