// Package crashpoint lets a test kill a daemon at a named step, or take away a named guard. Without the
// build tag "crashpoints", which no release has, it does nothing.
package crashpoint
