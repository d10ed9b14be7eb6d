# shellcheck shell=sh disable=SC2154
# KubeRay has started Ray. A worker stays here, and the head goes on once every node has run its commands.
: >"$FABRUN_MPI_HOSTFILE.ready"
[ "$FABRUN_NODE_RANK" = 0 ] || exec fabrun-helper probe hold
for ray_node in $(echo "$FABRUN_NODES_IPS" | tail -n +2); do
    # shellcheck disable=SC2016
    ssh -n "$ray_node" 'until [ -e "$FABRUN_MPI_HOSTFILE.ready" ]; do sleep 1; done' || exit
done
ray_python=$(dirname "$(command -v ray)")/python3
[ -x "$ray_python" ] || ray_python=python3
# Actors are children of KubeRay's processes, so the transport monitor's variables go through Ray.
RAY_JOB_CONFIG_JSON_ENV_VAR=$("$ray_python" -c 'import json, os
shared = {name: value for name, value in os.environ.items() if name.startswith(("NCCL_", "FI_", "GLOO_", "LD_LIBRARY_PATH"))}
shared.pop("NCCL_IB_HCA", None)
print(json.dumps({"runtime_env": {"env_vars": shared}}))') || exit
# A driver that passes on its whole environment, as NeMo RL does, would otherwise conflict with these.
export RAY_JOB_CONFIG_JSON_ENV_VAR RAY_OVERRIDE_JOB_RUNTIME_ENV=1
"$ray_python" -c 'import ray, sys, time
ray.init(logging_level="ERROR", log_to_driver=False)
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]):
    time.sleep(0.2)' "$FABRUN_NODES_NUM"
