name: CI

on:
  push:
    branches: [main]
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
        python: ["3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # As root, since some tests make network namespaces.
      # The tests that take minutes run under one Python only.
      - run: sudo env "PATH=$PATH" ${{ matrix.python == '3.13' && 'BEER_SLOW_TESTS=1' || '' }} .ci/run
