# Node 0 runs mpirun, while the others only keep their nodes open for it. It needs Open MPI on the hosts or in
# the image, and no SSH server.
type: task
name: mpi
nodes: 2
startup_order: workers-first
stop_criteria: master-done
commands:
  - |
    if [ "$DSTACK_NODE_RANK" = 0 ]; then
      mpirun --hostfile "$DSTACK_MPI_HOSTFILE" -N 1 sh -c 'echo "node $DSTACK_NODE_RANK is $(hostname)"'
    else
      sleep infinity
    fi
