// Package e2e tests the built binaries as an operator would use them: `bulkhead dev`, the CLI, and real
// VMs under software emulation. What they claim is checked from the host, in /proc and the cgroups.
package e2e
