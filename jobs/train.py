"""ray job submit --working-dir . -- python jobs/train.py JOB.yaml [KEY=VALUE...]"""

import sys

from raydet.cli import main

main(["train", *sys.argv[1:]])
