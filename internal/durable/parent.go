package durable

// SyncParent makes the name of a new file or directory survive a power loss.
func SyncParent(path string) error { return syncParent(path) }
