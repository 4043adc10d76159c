//go:build !crashpoints

package crashpoint

// Reach marks a step that the process must be able to die at.
func Reach(string) {}
