//go:build !crashpoints

package crashpoint

// Removed reports whether a test has taken a guard away, to see that the drill notices. In a release
// none can be, and the compiler drops the code that asks.
func Removed(string) bool { return false }
