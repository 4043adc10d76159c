// Package scan is the program bulkhead-scan. It reads one hostile file, and prints a wire.ScanResult.
//
// It is a program of its own so that no daemon links its parsers, or runs them as root. Race builds
// leave out all but its filter of system calls: the rest takes long to compile, and the detector
// cannot run under its memory limit. nodeagent/internal/artifact tests it as a node runs it.
package scan
