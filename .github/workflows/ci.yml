name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # Together these are `make test`. Each has a torch of its own, and four would fill one runner's disk.
        include:
          - { python: "3.11", targets: lint test-suite test-notebooks }
          - { python: "3.12", targets: test-oldest }
          - { python: "3.14", targets: test-newest }
          - { python: "3.14t", targets: test-threaded }
    env:
      # The CUDA build of torch takes gigabytes; a cached second copy could fill the runner's disk.
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/setup-node@v4
        with:
          node-version: "22"
          cache: npm
          cache-dependency-path: labextension/package-lock.json
      # The runner comes with Chrome, which the browser tests accept.
      - run: .ci/run ${{ matrix.targets }}
