package image

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
)

const maxCredentialFileBytes = 1 << 20

// Credentials say how to log in to registries. The zero value is this process's own Docker
// credentials, with their helpers.
type Credentials struct{ files []string }

// CredentialFiles takes logins from the first of these files that exists, and from nowhere else.
// With none, pulls are anonymous. The format is that of Docker's config.json, of which only "auths"
// counts: no credential helper is run. The file is read anew by each OpenWith that needs a registry.
func CredentialFiles(own string, fallbacks ...string) Credentials {
	return Credentials{files: append([]string{own}, fallbacks...)}
}

// A login is the credentials for one repository.
type login struct {
	keychain authn.Keychain
	// advice is what to do when the registry refuses.
	advice  string
	secrets []string
}

func (c Credentials) loginFor(repository name.Repository) (login, error) {
	registry := repository.RegistryStr()
	if len(c.files) == 0 {
		return login{keychain: authn.DefaultKeychain, advice: fmt.Sprintf("log in with `docker login %s`", registry)}, nil
	}
	advice := fmt.Sprintf("put credentials for %s in %s on the node", registry, c.files[0])
	anonymous := login{keychain: fixedKeychain{authn.Anonymous}, advice: advice}
	// A file that is there but broken, even a dangling link, does not give way to the next.
	at := slices.IndexFunc(c.files, func(file string) bool {
		_, err := os.Lstat(file)
		return !errors.Is(err, fs.ErrNotExist)
	})
	if at < 0 {
		return anonymous, nil
	}
	config, err := readDockerConfig(c.files[at])
	if err != nil {
		return login{}, fmt.Errorf("cannot read registry credentials: %w", err)
	}
	auth := config.authFor(repository)
	if auth == (authn.AuthConfig{}) {
		if config.CredsStore != "" || len(config.CredHelpers) > 0 {
			anonymous.advice += fmt.Sprintf(" (the credential helper that %s names is never run)", c.files[at])
		}
		return anonymous, nil
	}
	basic := base64.StdEncoding.EncodeToString([]byte(auth.Username + ":" + auth.Password))
	return login{
		keychain: fixedKeychain{authn.FromConfig(auth)},
		advice:   fmt.Sprintf("%s (those in %s were refused)", advice, c.files[at]),
		secrets:  []string{basic, auth.Auth, auth.Password, auth.IdentityToken, auth.RegistryToken},
	}, nil
}

// redact hides secrets that a registry has repeated.
func (l login) redact(text string) string {
	for _, secret := range l.secrets {
		if secret != "" {
			text = strings.ReplaceAll(text, secret, "REDACTED")
		}
	}
	return text
}

type fixedKeychain struct{ authn.Authenticator }

func (k fixedKeychain) Resolve(authn.Resource) (authn.Authenticator, error) {
	return k.Authenticator, nil
}

type dockerConfig struct {
	Auths       map[string]authn.AuthConfig `json:"auths"`
	CredsStore  string                      `json:"credsStore"`
	CredHelpers map[string]string           `json:"credHelpers"`
}

func readDockerConfig(path string) (config dockerConfig, err error) {
	file, err := openRegular(path)
	if err != nil {
		return config, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxCredentialFileBytes+1))
	switch {
	case err != nil:
		return config, err
	case len(data) > maxCredentialFileBytes:
		return config, fmt.Errorf("%s is larger than %d bytes", path, maxCredentialFileBytes)
	case json.Unmarshal(data, &config) != nil:
		// The parser's own message may quote the file.
		return config, fmt.Errorf(`%s is not a Docker config file; write {"auths": {"REGISTRY": {"username": "...", "password": "..."}}}`, path)
	}
	return config, nil
}

// authFor returns the entry whose key covers the repository most narrowly.
func (c dockerConfig) authFor(repository name.Repository) (auth authn.AuthConfig) {
	longest := 0
	for _, key := range slices.Sorted(maps.Keys(c.Auths)) {
		if scope := scopeOf(key); len(scope) > longest && strings.HasPrefix(repository.Name()+"/", scope) {
			auth, longest = c.Auths[key], len(scope)
		}
	}
	return auth
}

// scopeOf turns a key such as "https://index.docker.io/v1/" or "ghcr.io/acme" into a prefix of
// repository names that ends in a slash.
func scopeOf(key string) string {
	key = strings.TrimPrefix(strings.TrimPrefix(key, "https://"), "http://")
	registry, path, _ := strings.Cut(strings.TrimSuffix(key, "/"), "/")
	if registry == "docker.io" || registry == "registry-1.docker.io" {
		registry = name.DefaultRegistry
	}
	if path == "" || path == "v1" || path == "v2" {
		return registry + "/"
	}
	return registry + "/" + path + "/"
}
