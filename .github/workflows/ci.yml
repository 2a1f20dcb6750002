name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      # Root makes the network namespaces. The extra index has torch without CUDA.
      - run: >-
          sudo env "PATH=$PATH" CI=true PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu
          bash .ci/run
