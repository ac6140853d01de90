# Copy to .github/workflows/ and edit the two lines under `env`.
# The baseline is recorded from the base commit in this same job, so both runs share one machine.
# To accept a deliberate change of a loss's values, give the pull request the label `accept-values`.
name: Loss gate

on:
  pull_request:
    types: [opened, reopened, synchronize, labeled, unlabeled]

permissions:
  contents: read

env:
  # Anything that pip can install rotbench from: a git URL, a wheel, or a folder in your repository.
  ROTBENCH: ./third_party/rotbench
  # Your losses, as `rotbench speed` takes them.
  CASES: --loss losses.py:my_loss --batch 512,16384

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          submodules: true
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: pip install "$ROTBENCH"
      - name: Record the base commit
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: |
          git worktree add --detach "$RUNNER_TEMP/base" "$BASE"
          cd "$RUNNER_TEMP/base"
          read -ra cases <<< "$CASES"
          # A loss that this pull request adds, or repairs, has no baseline yet.
          rotbench speed "${cases[@]}" --allow-missing --against none --json "$RUNNER_TEMP/baseline.json"
      - name: Gate this change
        env:
          ACCEPT: ${{ contains(github.event.pull_request.labels.*.name, 'accept-values') && '--accept-values' || '' }}
        run: rotbench gate "$RUNNER_TEMP/baseline.json" $ACCEPT --junit gate.xml --markdown gate.md
      - name: Show the summary
        if: always() && hashFiles('gate.md') != ''
        run: cat gate.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always() && hashFiles('gate.xml') != ''
        with:
          name: gate
          path: gate.xml
