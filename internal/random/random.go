// Package random makes the part of a name that nobody can guess.
package random

import (
	"crypto/rand"
	"strings"
)

// Text returns up to 26 characters of five random bits each. They are lower-case base32, which suits
// a host name, a file name and a SPIFFE ID.
func Text(length int) string { return strings.ToLower(rand.Text()[:length]) }
