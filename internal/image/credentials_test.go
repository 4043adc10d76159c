package image

import (
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

// Every secret in these tests holds "made-up", so that a leak is easy to see.
const (
	password    = "made-up-password"
	bearerToken = "made-up-token"
)

type front = func(http.ResponseWriter, *http.Request, http.Handler)

func loggedIn(r *http.Request) bool {
	user, given, _ := r.BasicAuth()
	return user == "robot" && given == password
}

// refuse repeats what it was sent, as careless registries do.
func refuse(w http.ResponseWriter, r *http.Request, challenge string) {
	_, given, _ := r.BasicAuth()
	w.Header().Set("WWW-Authenticate", challenge)
	w.WriteHeader(http.StatusUnauthorized)
	fmt.Fprintf(w, `{"errors": [{"code": "UNAUTHORIZED", "message": %q}]}`, given+" "+r.Header.Get("Authorization"))
}

func basicAuth(w http.ResponseWriter, r *http.Request, next http.Handler) {
	if !loggedIn(r) {
		refuse(w, r, `Basic realm="test"`)
		return
	}
	next.ServeHTTP(w, r)
}

func bearerAuth(w http.ResponseWriter, r *http.Request, next http.Handler) {
	switch {
	case r.URL.Path == "/token" && loggedIn(r):
		fmt.Fprintf(w, `{"token": %q}`, bearerToken)
	case r.Header.Get("Authorization") == "Bearer "+bearerToken:
		next.ServeHTTP(w, r)
	default:
		refuse(w, r, fmt.Sprintf(`Bearer realm="http://%s/token",service="test"`, r.Host))
	}
}

func privateImage(t *testing.T, guard front) (reference, registry string) {
	t.Helper()
	repository, img := startRegistry(t, guard), imageOf(t, "a=1")
	push(t, repository, img, remote.WithAuth(&authn.Basic{Username: "robot", Password: password}))
	registry, _, _ = strings.Cut(repository, "/")
	return repository + "@" + must(img.Digest()).String(), registry
}

func encodeLogin(password string) string {
	return base64.StdEncoding.EncodeToString([]byte("robot:" + password))
}

func loginConfig(key, password string) string {
	return fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, key, encodeLogin(password))
}

func save(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "config.json")
	check(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func wantNoSecret(t *testing.T, err error) {
	t.Helper()
	if text := fmt.Sprint(err); strings.Contains(text, "made-up") || strings.Contains(text, encodeLogin("made-up")[:16]) {
		t.Errorf("the error shows a secret: %v", err)
	}
}

func TestOnlyTheFirstCredentialFileIsUsed(t *testing.T) {
	for scheme, guard := range map[string]front{"basic": basicAuth, "bearer": bearerAuth} {
		t.Run(scheme, func(t *testing.T) {
			reference, registry := privateImage(t, guard)
			right, wrong := save(t, loginConfig(registry, password)), save(t, loginConfig(registry, "made-up-typo"))
			absent := filepath.Join(t.TempDir(), "absent.json")
			// The process's own credentials would work.
			t.Setenv("DOCKER_CONFIG", filepath.Dir(right))

			for _, credentials := range []Credentials{{}, CredentialFiles(right, wrong), CredentialFiles(absent, right)} {
				img, err := OpenWith(t.Context(), reference, credentials)
				check(t, err)
				if got := words(unpack(t, flatten(t, img))); got != "a=1" {
					t.Errorf("with %v, got %q", credentials, got)
				}
			}
			for _, credentials := range []Credentials{
				CredentialFiles(absent),
				CredentialFiles(absent, wrong),
				CredentialFiles(wrong, right),
				CredentialFiles(save(t, "{}"), right),
				CredentialFiles(save(t, loginConfig("other.example.test", password)), right),
			} {
				_, err := OpenWith(t.Context(), reference, credentials)
				wantError(t, err, "401", "put credentials for "+registry+" in "+credentials.files[0])
				wantNoSecret(t, err)
			}
		})
	}
}

func TestCredentialHelperIsNeverRun(t *testing.T) {
	reference, registry := privateImage(t, basicAuth)
	dir := t.TempDir()
	helper := filepath.Join(dir, "docker-credential-test")
	script := fmt.Appendf(nil, "#!/bin/sh\n: > \"$0.ran\"\necho '{\"Username\": \"robot\", \"Secret\": %q}'\n", password)
	check(t, os.WriteFile(helper, script, 0o700))
	t.Setenv("PATH", dir)
	file := save(t, fmt.Sprintf(`{"credsStore": "test", "credHelpers": {%q: "test"}, "auths": {%[1]q: {}}}`, registry))

	_, err := OpenWith(t.Context(), reference, CredentialFiles(file))
	wantError(t, err, "401", "is never run")
	if _, err := os.Stat(helper + ".ran"); err == nil {
		t.Error("the helper ran")
	}
	// As the process's own configuration, the same file does run it.
	t.Setenv("DOCKER_CONFIG", filepath.Dir(file))
	must(Open(t.Context(), reference))
}

func TestBrokenCredentialFileDoesNotGiveWay(t *testing.T) {
	reference, registry := privateImage(t, basicAuth)
	dangling, fifo := filepath.Join(t.TempDir(), "link"), filepath.Join(t.TempDir(), "fifo")
	check(t, os.Symlink("nowhere", dangling))
	check(t, syscall.Mkfifo(fifo, 0o600))
	right := save(t, loginConfig(registry, password))
	for file, want := range map[string]string{
		dangling:          "no such file",
		fifo:              "not a regular file",
		save(t, ""):       "not a Docker config file",
		save(t, password): "not a Docker config file",
		save(t, `{"auths": {"a": {"auth": "made-up"}}}`):       "not a Docker config file",
		save(t, strings.Repeat(" ", maxCredentialFileBytes+1)): "larger than",
	} {
		_, err := OpenWith(t.Context(), reference, CredentialFiles(file, right))
		wantError(t, err, file, want)
		wantNoSecret(t, err)
	}

	local := must(Pin(t.Context(), saveLayout(t, imageOf(t, "a=1"))))
	if _, err := OpenWith(t.Context(), local, CredentialFiles(dangling)); err != nil {
		t.Errorf("an image that needs no registry: %v", err)
	}
}

func TestRegistryCannotPutSecretsInErrors(t *testing.T) {
	for name, test := range map[string]struct {
		path, want string
		answer     http.HandlerFunc
	}{
		"a token service without a token": {"/token", "no token", func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprint(w, `{"refresh_token": "made-up-refresh"}`)
		}},
		"a layer's error page": {"/blobs/", "400 Bad Request", func(w http.ResponseWriter, r *http.Request) {
			http.Error(w, r.Header.Get("Authorization"), http.StatusBadRequest)
		}},
		"a signed redirect that fails": {"/blobs/", "redirect", func(w http.ResponseWriter, r *http.Request) {
			http.Redirect(w, r, r.URL.Path+"?signature=made-up", http.StatusFound)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			reference, registry := privateImage(t, func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				if strings.HasPrefix(r.UserAgent(), "bulkhead") && strings.Contains(r.URL.Path, test.path) {
					test.answer(w, r)
				} else {
					bearerAuth(w, r, next)
				}
			})
			img, err := OpenWith(t.Context(), reference, CredentialFiles(save(t, loginConfig(registry, password))))
			if err == nil {
				err = img.Flatten(t.Context(), io.Discard)
			}
			wantError(t, err, test.want)
			wantNoSecret(t, err)
		})
	}
}

func TestNarrowestKeyWins(t *testing.T) {
	config := dockerConfig{Auths: map[string]authn.AuthConfig{
		"https://index.docker.io/v1/": {Username: "hub"},
		"docker.io/acme":              {Username: "hub-acme"},
		"example.test":                {Username: "all"},
		"example.test/acme":           {Username: "acme"},
		"http://example.test:5000/":   {Username: "port"},
	}}
	for repository, want := range map[string]string{
		"busybox":                     "hub",
		"acme/agent":                  "hub-acme",
		"example.test/acme":           "acme",
		"example.test/acme/agent":     "acme",
		"example.test/acme2/agent":    "all",
		"example.test:5000/acme":      "port",
		"example.test:5001/acme":      "",
		"example.test.other.test/abc": "",
		"sub.example.test/acme":       "",
	} {
		if got := config.authFor(must(name.NewRepository(repository))).Username; got != want {
			t.Errorf("%s logs in as %q, want %q", repository, got, want)
		}
	}
}
