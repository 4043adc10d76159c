// Package chaos holds only tests. They run real servers as processes, each in a network namespace of
// its own, and kill, stop, starve and cut them apart. docs/testing.md says how to run and replay them.
package chaos
