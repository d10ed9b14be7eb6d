# Two nodes that need nothing but a shell.
type: task
name: hello
nodes: 2
commands:
  - echo "Hello from node $DSTACK_NODE_RANK of $DSTACK_NODES_NUM"
