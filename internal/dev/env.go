package dev

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/internal/durable"
)

// DefaultDir is where a dev fleet keeps its state, and where the CLI looks for one.
const DefaultDir = "/var/lib/bulkhead-dev"

const envFile = "env"

// Env is what a client needs to reach a dev fleet.
type Env struct {
	Addr, Token string
	// CACert is the path of the fleet's CA certificate.
	CACert string
	// E2BURL and E2BKey are for the E2B SDKs. There is no key once the demo pool has been deleted.
	E2BURL, E2BKey string
}

type variable struct {
	name     string
	value    *string
	optional bool
}

func (e *Env) variables() []variable {
	return []variable{
		{"BULKHEAD_ADDR", &e.Addr, false}, {"BULKHEAD_TOKEN", &e.Token, false}, {"BULKHEAD_CACERT", &e.CACert, false},
		{"E2B_API_URL", &e.E2BURL, true}, {"E2B_SANDBOX_URL", &e.E2BURL, true}, {"E2B_API_KEY", &e.E2BKey, true},
	}
}

// ReadEnv reads the file that a dev fleet keeps in dir for as long as it is ready.
func ReadEnv(dir string) (Env, error) {
	path := filepath.Join(dir, envFile)
	content, err := os.ReadFile(path)
	if err != nil {
		return Env{}, err
	}
	var env Env
	for _, v := range env.variables() {
		for line := range strings.Lines(string(content)) {
			if quoted, ok := strings.CutPrefix(strings.TrimSpace(line), "export "+v.name+"="); ok {
				*v.value = shellUnquote(quoted)
			}
		}
		if *v.value == "" && !v.optional {
			return Env{}, fmt.Errorf("%s does not set %s; restart `bulkhead dev` to write it again", path, v.name)
		}
	}
	return env, nil
}

func (e Env) write(dir string) error {
	var content strings.Builder
	for _, v := range e.variables() {
		fmt.Fprintf(&content, "export %s=%s\n", v.name, shellQuote(*v.value))
	}
	return durable.WriteFile(filepath.Join(dir, envFile), []byte(content.String()), 0o600)
}

const shellSafe = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./:,"

func shellQuote(value string) string {
	if strings.Trim(value, shellSafe) == "" {
		return value
	}
	return "'" + strings.ReplaceAll(value, "'", `'\''`) + "'"
}

func shellUnquote(quoted string) string {
	if len(quoted) < 2 || quoted[0] != '\'' {
		return quoted
	}
	return strings.ReplaceAll(quoted[1:len(quoted)-1], `'\''`, "'")
}
