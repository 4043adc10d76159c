package fleet

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
)

const (
	maxEnvVariables = 256
	maxEnvBytes     = 64 << 10 // names and values together
)

var envNamePattern = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_.-]{0,254}$`)

// ValidateEnv checks the environment of a pool or session. Its errors never show a value.
func ValidateEnv(env map[string]string) error {
	if len(env) == 0 {
		return nil
	}
	at := newSite()
	checkEnv(at.field("env"), env)
	return at.err()
}

func checkEnv(at site, env map[string]string) {
	if !at.atMost(len(env), maxEnvVariables) {
		return
	}
	size := 0
	for _, name := range slices.Sorted(maps.Keys(env)) {
		size += len(name) + len(env[name])
		at.step(name).check(validateVariable(name, env[name]))
	}
	if size > maxEnvBytes {
		at.failf("holds %d bytes; keep it within %d, and pass large values as files", size, maxEnvBytes)
	}
}

func validateVariable(name, value string) error {
	switch {
	case !envNamePattern.MatchString(name):
		return fmt.Errorf(`%s is not a variable name; use up to 255 letters, digits, "_", "." and "-", starting with a letter or "_"`, spell.Quote(name))
	case strings.ContainsRune(value, 0) || !utf8.ValidString(value):
		return fmt.Errorf("the value of %s has a NUL byte or is not UTF-8; encode it, for example as base64", name)
	}
	return nil
}
