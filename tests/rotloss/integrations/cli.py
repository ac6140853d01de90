"""The command line with MMRotate and Ultralytics importable, for `speed --against peers` and the audits.

.venv-integrations/bin/python -m tests.rotloss.integrations.cli speed --against peers
"""

from rotbench.cli import main
from tests.rotloss.integrations.frameworks import prepare_mmrotate, prepare_ultralytics

if __name__ == "__main__":
    with prepare_ultralytics():
        prepare_mmrotate()
        main(prog_name="rotbench")
