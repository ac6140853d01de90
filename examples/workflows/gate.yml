# Copy this file to .github/workflows/ and edit the two lines under `env`.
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
  # Your losses, each after --loss. If they are in a package, install that with `pip install -e`.
  LOSSES: --loss losses.py:my_loss

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          # The checkout is the pull request merged into its base, which is therefore HEAD^1.
          fetch-depth: 0
          submodules: true
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        id: install
        run: pip install "$ROTBENCH"
      - name: Verify the losses
        run: |
          read -ra losses <<< "$LOSSES"
          rotbench verify "${losses[@]}" --markdown verify.md
      - name: Compare them with the base branch
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        env:
          ACCEPT: ${{ contains(github.event.pull_request.labels.*.name, 'accept-values') && '--accept-values' || '' }}
        # With --allow-missing, a pull request can repair a loss that its base cannot import.
        run: |
          read -ra options <<< "$LOSSES $ACCEPT"
          rotbench gate --base 'HEAD^1' "${options[@]}" --allow-missing --junit gate.xml --markdown gate.md
      - name: Show the summary
        if: ${{ !cancelled() }}
        run: |
          for report in verify.md gate.md; do
            if [[ -f $report ]]; then cat "$report" >> "$GITHUB_STEP_SUMMARY"; fi
          done
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() && hashFiles('gate.xml') != '' }}
        with:
          name: gate
          path: gate.xml
