# shellcheck shell=sh disable=SC2086,SC2154
# Starts Ray on this node. A worker stays here, and the head goes on once every node has joined.
ray=$(command -v ray) || { echo "ray is not on PATH; install it in the image, or in an earlier command" >&2; exit 127; }
ray_python=${ray%/*}/python3
[ -x "$ray_python" ] || ray_python=python3
ray_log=$(mktemp -p "${RAY_TMPDIR:-/tmp}")
# Ports that the system chooses let two runs, or two local nodes, share a machine.
ray_flags="--node-ip-address=$FABRUN_NODE_IP --num-gpus=$FABRUN_GPUS_PER_NODE --min-worker-port=0 --max-worker-port=0"
ray_flags="$ray_flags --dashboard-agent-listen-port=0 ${SLURM_CPUS_ON_NODE:+--num-cpus=$SLURM_CPUS_ON_NODE} ${FABRUN_RAY_FLAGS-}"
if [ "$FABRUN_NODE_RANK" != 0 ]; then
    # The head opens its port before it starts its dashboard, and only then registers. Ray would wait 20 turns of 2 s for that.
    export RAY_NUM_REDIS_GET_RETRIES="${RAY_NUM_REDIS_GET_RETRIES:-150}"
    # The head's own commands may take any time, so only a head that does not even refuse is given up on.
    "$ray_python" -c 'import socket, sys, time
deadline = time.time() + 300
while True:
    try:
        socket.create_connection((sys.argv[1], sys.argv[2]), 5).close()
        break
    except OSError as error:
        if time.time() > deadline and not isinstance(error, ConnectionRefusedError):
            sys.exit(f"cannot connect to the head of Ray at {sys.argv[1]}: {error}")
        time.sleep(0.2)' "$FABRUN_MASTER_NODE_IP" "${FABRUN_RAY_ADDRESS##*:}" &&
        "$ray" start --block --address="$FABRUN_RAY_ADDRESS" $ray_flags >"$ray_log" 2>&1
    cat "$ray_log"
    exit 1
fi
"$ray" start --head --port="${FABRUN_RAY_ADDRESS##*:}" $ray_flags >"$ray_log" 2>&1 || { cat "$ray_log"; exit 1; }
"$ray_python" -c 'import ray, sys, time
ray.init(sys.argv[1], logging_level="ERROR", log_to_driver=False)
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(0.2)' "$FABRUN_RAY_ADDRESS" "$FABRUN_NODES_NUM"
