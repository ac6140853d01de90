name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    name: ${{ matrix.versions }} PyTorch
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - versions: newest
            python: "3.12"
            command: .ci/run
          - versions: oldest
            python: "3.11"
            command: PIP_CONSTRAINT=.ci/oldest.txt make test
    env:
      ROTLOSS_CACHE_DIR: /tmp/kernels/cpu
      TRITON_CACHE_DIR: /tmp/kernels/triton
      TORCHINDUCTOR_CACHE_DIR: /tmp/kernels/inductor
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        id: python
        with:
          python-version: ${{ matrix.python }}
      # The environments are rebuilt every month, so that new releases are tested.
      - id: date
        run: echo "month=$(date +%Y-%m)" >> "$GITHUB_OUTPUT"
      - uses: actions/cache@v4
        with:
          path: |
            .venv
            .venv-integrations
          key: environments-${{ matrix.versions }}-${{ steps.python.outputs.python-version }}-${{ steps.date.outputs.month }}-${{ hashFiles('pyproject.toml', '.ci/oldest.txt', 'tests/rotloss/integrations/install') }}
      # Each kernel is cached under a digest of its code, so an older cache is never wrong.
      - uses: actions/cache@v4
        with:
          path: /tmp/kernels
          key: kernels-${{ matrix.versions }}-${{ steps.date.outputs.month }}-${{ hashFiles('kernels/**/*.py') }}
          restore-keys: kernels-${{ matrix.versions }}-${{ steps.date.outputs.month }}-
      - run: ${{ matrix.command }}
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
