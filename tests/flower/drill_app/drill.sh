# Three SuperNodes. When the ServerApp asks, one is killed and started again.
supernode() { # partition, port
  setsid flower-supernode --insecure --superlink 127.0.0.1:8000 --port "$2" \
    --node-config "partition-id=$1 num-partitions=3" &
}
flower-superlink --insecure &
supernode 0 9094
supernode 1 9095; restarts=$!
supernode 2 9096
(
  until [ -e kill ]; do sleep 1; done
  kill -KILL -- "-$restarts"
  supernode 1 9097
) &
until flwr list fleet; do sleep 2; done
flwr run app fleet --stream --run-config "folder='$PWD'"
