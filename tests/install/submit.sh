#!/usr/bin/env bash
# The part of check.sh that starts a head from the environment that has only Ray, and submits to it.
set -euo pipefail
work=$1
shift
export PATH=$work/only-ray/bin:/usr/bin:/bin RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(python -c "import secrets; print(secrets.token_hex(32))")
export RAY_AUTH_TOKEN
if python -c "import torch" 2>/dev/null; then exit 1; fi

ray start --head --block --disable-usage-stats --node-ip-address 127.0.0.1 --temp-dir "$work/ray" \
  --object-store-memory 500000000 >"$work/head.txt" 2>&1 &
head=$!
trap 'kill $head; wait $head || true' EXIT
export RAY_API_SERVER_ADDRESS=http://127.0.0.1:8265
for _ in $(seq 60); do ray job list >/dev/null 2>&1 && break || sleep 2; done

# The demo's data is drawn into the working directory, which is the same on this one node.
submit() { ray job submit --runtime-env runtime-env.yaml -- raydet "$@" "storage=$work/submitted"; }
submit train job.yaml training.steps=4 data.limit=8 scaling.workers=1
test -s "$work/submitted/demo/report.html"
submit sweep job.yaml "$@"
test -s "$work/submitted/demo-sweep/best.yaml"
