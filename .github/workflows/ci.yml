name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # As root, since some tests make network namespaces.
      # The tests that take minutes run under one Python only.
      - run: sudo env "PATH=$PATH" ${{ matrix.python == '3.13' && 'BEER_SLOW_TESTS=1' || '' }} .ci/run

  wheel:
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install auditwheel build patchelf twine && scripts/build-wheel
      - name: Train with the installed wheel, outside the checkout
        working-directory: ${{ runner.temp }}
        run: |
          python -m venv fresh
          fresh/bin/pip install "$GITHUB_WORKSPACE"/dist/*.whl
          fresh/bin/beer --version | grep "kernels: compiled"
          fresh/bin/beer simulate --set training.rounds=50
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ runner.arch }}
          path: dist/
