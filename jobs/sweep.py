"""ray job submit --working-dir . -- python jobs/sweep.py JOB.yaml [KEY=VALUE...]"""

import sys

from raydet.cli import main

main(["sweep", *sys.argv[1:]])
