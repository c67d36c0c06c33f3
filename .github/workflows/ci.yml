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
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0  # the tests install from this clone, and pip clones it again
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install nvcc
        run: |
          python .ci/install_nvcc.py "$RUNNER_TEMP/nvcc"
          echo "$RUNNER_TEMP/nvcc/bin" >> "$GITHUB_PATH"
      - run: .ci/run
