#!/bin/sh
# torchft's lighthouse on the first host, and on each a replica that is started again when it dies.
export TORCHFT_LIGHTHOUSE="http://$MASTER_ADDR:29510"
if [ "$NODE_RANK" = 0 ]; then
    python3 -c 'import signal; from torchft._torchft import LighthouseServer
server = LighthouseServer("0.0.0.0:29510", min_replicas=2, join_timeout_ms=10000); signal.pause()' 2>/dev/null &
fi
for _ in 1 2 3 4; do
    python3 -m torch.distributed.run --standalone paced_gpt.py --torchft "$@" && exit
done
