// Package crashpoint lets a test kill a daemon at a named step. Without the build tag "crashpoints",
// which no release has, it does nothing.
package crashpoint
