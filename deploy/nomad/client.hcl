# Add this to the configuration of each Nomad client that shares its host with a Bulkhead node.
# The client must run as root. docs/nomad.md says how to divide the host between the two.

# `make install` puts the driver in /usr/local/bin. Copy it here.
plugin_dir = "/opt/nomad/plugins"

# Nomad loads no plugin that lacks a block with its file's name.
plugin "nomad-driver-bulkhead" {
  config {
    # The node's --data-dir, which has its certificate and the servers' addresses.
    data_dir = "/var/lib/bulkhead/node"
  }
}

# Without this, Nomad asks no driver for a task's CPU and memory use.
telemetry {
  publish_allocation_metrics = true
}
