"""Waits for AWS's notice that this spot instance will be taken away, and then asks Ray to drain its node."""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener


def has_notice(service):
    """By the instance metadata service's version 2, which answers 404 until there is a notice."""
    direct = build_opener(ProxyHandler({}))
    try:
        asking = Request(
            f"{service}/latest/api/token", headers={"X-aws-ec2-metadata-token-ttl-seconds": "60"}, method="PUT"
        )
        token = direct.open(asking, timeout=2).read().decode()
        direct.open(
            Request(f"{service}/latest/meta-data/spot/instance-action", headers={"X-aws-ec2-metadata-token": token}),
            timeout=2,
        )
    except OSError:
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("head", help="the address of Ray's head, with its port")
    parser.add_argument("--service", default="http://169.254.169.254")
    parser.add_argument("--node-id", help="by default the node on this machine")
    options = parser.parse_args()
    while not has_notice(options.service):
        time.sleep(5)
    command = [Path(sys.executable).with_name("ray"), "drain-node", "--address", options.head]
    command += ["--node-id", options.node_id] if options.node_id else []
    command += ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "spot notice"]
    subprocess.run([*command, "--deadline-remaining-seconds", "110"], check=True)


if __name__ == "__main__":
    main()
