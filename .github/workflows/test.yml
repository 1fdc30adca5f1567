name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    # The suite is split, since a runner has 14 GB of disk. Each process of pytest has its own beds.
    strategy:
      matrix:
        part:
          - tests/unit tests/formats tests/simulation tests/integration/build tests/integration/pbs
          - tests/integration/images
          - tests/integration/kube
          - -n 2 tests/integration/clusters/test_[a-o]*.py
          - -n 1 tests/integration/clusters/test_[p-s]*.py
          - -n 1 tests/integration/clusters/test_[t-z]*.py
    # The extended tests need a larger one, as vLLM and RAPIDS take 20 GB each.
    runs-on: ${{ vars.LARGE_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # a test builds the last release
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install the real parts that the tests use
        run: sudo make test-packages
      - name: Allow the user namespaces that keep Ray off the network
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make lint
      - name: Test, as root for the Slurm bed
        run: sudo env "PATH=$PATH" make test ARGS="$PART $EXTENDED"
        env:
          PART: ${{ matrix.part }}
          EXTENDED: ${{ vars.LARGE_RUNNER && '--extended' || '' }}
