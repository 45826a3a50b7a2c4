# From the repository's root: node dist/cli/bin.js route examples/router/narrows.yaml
name: shop
mcpServers:
  # Two HTTP services. With `command`, the router starts each one; for a service that already runs, keep only `url`.
  billing:
    command: node
    args: [../../dist/cli/bin.js, serve, billing.ts, --port, "${BILLING_PORT:-8091}"]
    url: http://127.0.0.1:${BILLING_PORT:-8091}/mcp
  inventory:
    command: node
    args: [../../dist/cli/bin.js, serve, inventory.ts, --port, "${INVENTORY_PORT:-8092}"]
    url: http://127.0.0.1:${INVENTORY_PORT:-8092}/mcp
  # A child on stdio.
  notes:
    command: node
    args: [../../dist/cli/bin.js, serve, notes.ts, --stdio]
