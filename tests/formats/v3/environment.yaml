name: sample
dependencies:
  - python=3.11
  - __glibc>=2.31
  - pip:
      - ray
      - git+https://example.invalid/greet.git@main
