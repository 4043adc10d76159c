package nomaddriver

import (
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/nomaddriver/internal/plugpb"
)

const (
	// Nomad delivers the identity that is named "bulkhead" in either.
	identityFile     = "secrets/nomad_bulkhead.jwt"
	identityVariable = "NOMAD_TOKEN_bulkhead"
	maxIdentityBytes = 16 << 10

	// minTokenBytes keeps a placeholder, such as "none", from being looked for everywhere.
	minTokenBytes = 16
)

// jwtClaims matches the middle part of a JWT.
var jwtClaims = regexp.MustCompile(`\.(eyJ[\w-]+)\.`)

// readIdentity returns the task's workload identity. A job can put another in its place, which the
// servers then find to be of another allocation.
func readIdentity(alloc *os.Root, task *plugpb.Task) (string, error) {
	content, _, err := readFile(alloc, path.Join(task.GetName(), identityFile), maxIdentityBytes)
	switch inEnv := task.GetEnv()[identityVariable]; {
	case err == nil:
		return string(bytes.TrimSpace(content)), nil
	case !errors.Is(err, fs.ErrNotExist):
		return "", fmt.Errorf("cannot read the task's identity in %s: %w", identityFile, err)
	case inEnv != "":
		return inEnv, nil
	}
	return "", errors.New(`the task has no identity to show Bulkhead; add an identity block with name = "bulkhead", aud = ["bulkhead"], file = true and ttl = "1h"`)
}

// isTokenVariable reports whether Nomad puts a token, its own or another service's, in a variable.
func isTokenVariable(name string) bool {
	return strings.HasPrefix(name, "NOMAD_TOKEN_") || slices.Contains([]string{"NOMAD_TOKEN", "VAULT_TOKEN", "CONSUL_TOKEN", "CONSUL_HTTP_TOKEN"}, name)
}

// tokensOf returns what Nomad has put in a task's token variables and at the top of its secrets directory.
func tokensOf(alloc *os.Root, task *plugpb.Task) (tokens []string) {
	for name, value := range task.GetEnv() {
		if isTokenVariable(name) {
			tokens = append(tokens, value)
		}
	}
	dir := path.Join(task.GetName(), "secrets")
	entries, _ := fs.ReadDir(alloc.FS(), dir) // What root cannot read, no template has copied.
	for _, entry := range entries {
		if entry.Type().IsRegular() {
			content, _, _ := readFile(alloc, path.Join(dir, entry.Name()), maxIdentityBytes) // No token is larger.
			tokens = append(tokens, string(bytes.TrimSpace(content)))
		}
	}
	return slices.DeleteFunc(tokens, func(token string) bool { return len(token) < minTokenBytes })
}

// checkNoTokens finds a token that an interpolation, a template or an identity's filepath has
// copied to where the guest would get it.
func checkNoTokens(spec *pb.SessionSpec, tokens []string) error {
	places := map[string]string{
		"the command": strings.Join(spec.GetCommand(), " "), "the group": spec.GetGroup(), "the user": spec.GetUser(),
	}
	for name, value := range spec.GetEnv() {
		places["variable "+name] = value
	}
	for name, value := range spec.GetParams() {
		places["param "+name] = value
	}
	for _, file := range spec.GetFiles() {
		places[strings.TrimPrefix(file.GetPath(), "/")] = string(file.GetContent())
	}
	for _, place := range slices.Sorted(maps.Keys(places)) {
		text := places[place]
		if holdsWorkloadIdentity(text) || slices.ContainsFunc(tokens, func(token string) bool { return strings.Contains(text, token) }) {
			return fmt.Errorf("%s holds a token from Nomad, and those stay out of a session; remove it, and give the pool a destination with a credential", place)
		}
	}
	return nil
}

func holdsWorkloadIdentity(text string) bool {
	return slices.ContainsFunc(jwtClaims.FindAllStringSubmatch(text, -1), func(match []string) bool {
		claims, _ := base64.RawURLEncoding.DecodeString(match[1]) // What is not base64 is no token.
		return bytes.Contains(claims, []byte(`"nomad_allocation_id"`))
	})
}
