//go:build !amd64

package microvm

func readTSC() uint64 { panic("unreachable: New refuses this architecture") }
