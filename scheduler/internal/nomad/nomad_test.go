package nomad

import (
	"context"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-jose/go-jose/v4"
	nomadapi "github.com/hashicorp/nomad/api"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func fileOf(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestBadSettingsAreNamed(t *testing.T) {
	const addr = "https://nomad.example.test:4646"
	token := fileOf(t, "secret\n")
	for says, config := range map[string]Config{
		"--nomad-addr must be": {TokenFile: token},
		"URL of its HTTP API":  {Addr: "nomad.example.test:4646", TokenFile: token},
		"only for a loopback":  {Addr: "http://nomad.example.test:4646", TokenFile: token},
		"would be ignored":     {Addr: "http://127.0.0.1:1", TokenFile: token, ServerName: "nomad"},
		"--nomad-poll":         {Addr: addr, TokenFile: token, Poll: -time.Second},
		"without ACLs":         {Addr: addr},
		"cannot read":          {Addr: addr, TokenFile: token + ".gone"},
		"and nothing else":     {Addr: addr, TokenFile: fileOf(t, "Secret ID = secret")},
		"--nomad-cacert":       {Addr: addr, TokenFile: token, CACert: token},
	} {
		if _, err := New(config); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("%+v: got %v, want an error with %q", config, err, says)
		}
	}
}

func TestOnlyTheSettingsSayWhomToAsk(t *testing.T) {
	asked := make(chan string, 3)
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		asked <- r.Header.Get("X-Nomad-Token") + r.URL.RawQuery
		http.Redirect(w, r, "/elsewhere", http.StatusTemporaryRedirect)
	}))
	defer server.Close()
	for name, value := range map[string]string{"ADDR": server.URL, "TOKEN": "another", "REGION": "another", "NAMESPACE": "another", "SKIP_VERIFY": "true"} {
		t.Setenv("NOMAD_"+name, value)
	}
	if client, err := New(Config{}); client != nil || err != nil {
		t.Errorf("no settings gave %v and %v", client, err)
	}
	ca := fileOf(t, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
	for trusted, says := range map[string]string{"": "unknown authority", ca: "307"} {
		client, err := New(Config{Addr: server.URL, TokenFile: fileOf(t, "secret\n"), CACert: trusted})
		if err == nil {
			defer client.Close()
			_, err = client.fetchKeys(t.Context())
		}
		if err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("got %v, want an error with %q", err, says)
		}
	}
	if calls := len(asked); calls != 1 || <-asked != "secret" {
		t.Errorf("Nomad got %d calls, want one with the file's token and no query", calls)
	}
}

func TestNomadGetsTheClientCertificateAndMustHaveTheGivenName(t *testing.T) {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusTeapot) }))
	server.TLS = &tls.Config{ClientAuth: tls.RequireAnyClientCert}
	server.StartTLS()
	defer server.Close()
	key, err := x509.MarshalPKCS8PrivateKey(server.TLS.Certificates[0].PrivateKey)
	if err != nil {
		t.Fatal(err)
	}
	certFile := fileOf(t, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))
	keyFile := fileOf(t, string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))
	for name, says := range map[string]string{server.Certificate().DNSNames[0]: "code: 418", "server.global.nomad": "not server.global.nomad"} {
		client, err := New(Config{Addr: server.URL, TokenFile: fileOf(t, "secret"), CACert: certFile, ClientCert: certFile, ClientKey: keyFile, ServerName: name})
		if err == nil {
			defer client.Close()
			_, err = client.fetchKeys(t.Context())
		}
		if err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("%s: got %v, want an error with %q", name, err, says)
		}
	}
}

func TestKeysAreFetchedSeldomAndNotTrustedForLong(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fetches, published, failure := 0, "old", error(nil)
		keys := newKeySet(func(context.Context) (jose.JSONWebKeySet, error) {
			fetches++
			return jose.JSONWebKeySet{Keys: []jose.JSONWebKey{{KeyID: published, Key: &rsa.PublicKey{}}}}, failure
		})
		expect := func(id string, found bool, wantFetches int) {
			t.Helper()
			if key, err := keys.find(t.Context(), id); (key != nil) != found || !errors.Is(err, failure) || fetches != wantFetches {
				t.Errorf("key %s: got %v and %v after %d fetches, want %v after %d", id, key, err, fetches, found, wantFetches)
			}
		}
		expect("old", true, 1)
		expect("old", true, 1)
		var flood sync.WaitGroup
		for range 100 {
			flood.Go(func() { expect("made-up", false, 2) })
		}
		flood.Wait()

		published = "new"
		time.Sleep(maxKeyAge)
		expect("old", false, 3)
		failure = errors.New("down")
		time.Sleep(maxKeyAge)
		expect("new", false, 4)
	})
}

func TestAStanzaThatFetchesASecretIsNamed(t *testing.T) {
	files := []*pb.File{{Path: "/local/plain.tpl", Content: []byte(`{{ env "A" }}`)}, {Path: "/local/key.tpl", Content: []byte(`{{ secret "a" }}`)}}
	data := func(text string) nomadapi.Template { return nomadapi.Template{EmbeddedTmpl: &text} }
	for _, test := range []struct {
		template nomadapi.Template
		want     string
	}{
		{data(`no secret {{ env "secret" }} secret {{ .secret }}{{ $secret := 1 }}{{/* a secret */}}{{ nomadVarList }}`), ""},
		{data(`a " {{ with nomadVar "nomad/jobs" }}"{{ .key }}"{{ end }}`), "calls nomadVar"},
		{data(`{{ print "}}" (secret "kv/a") }}`), "calls secret"},
		{data(`{{-` + "\n" + `"pki/a"|pkiCert}}`), "calls pkiCert"},
		{nomadapi.Template{EmbeddedTmpl: new(`[[caLeaf "a"]]`), LeftDelim: new("[["), RightDelim: new("]]")}, "calls caLeaf"},
		{nomadapi.Template{DestPath: new("secrets/app.env")}, "secrets directory"},
		{nomadapi.Template{DestPath: new("${NOMAD_SECRETS_DIR}/app.env")}, "secrets directory"},
		{nomadapi.Template{DestPath: new("local/secrets/notes"), SourcePath: new("${NOMAD_TASK_DIR}/plain.tpl")}, ""},
		{nomadapi.Template{SourcePath: new("local/key.tpl")}, "calls secret"},
		{nomadapi.Template{SourcePath: new("../alloc/key.tpl")}, "cannot be checked"},
	} {
		got := strings.Join(secretStanzas(&nomadapi.Task{Templates: []*nomadapi.Template{&test.template}}, files), "")
		if !strings.Contains(got, test.want) || test.want == "" && got != "" {
			t.Errorf("got %q, want %q", got, test.want)
		}
	}
}

func TestASpecMustBeWhatItsConfigCanGive(t *testing.T) {
	spec := &pb.SessionSpec{Pool: "a/x", Params: map[string]string{"ticket": "7"}}
	for text, want := range map[string]string{
		`{"pool": "a/x", "params": {"ticket": "7"}}`:          "",
		`{"pool": "a/x", "params": [{"ticket": 7}]}`:          "",
		`{"pool": "${meta.pool}", "params": [{"${k}": "8"}]}`: "",
		`{"pool": "a/x", "params": {"ticket": "${t}"}}`:       "",
		`{"pool": "a/y", "params": {"ticket": "7"}}`:          "pool",
		`{"pool": "a/x", "user": "ana"}`:                      "user",
		`{"pool": "a/x", "params": [{"ticket": "8"}]}`:        "params",
		`{"pool": "a/x"}`: "params",
	} {
		var config map[string]any
		if err := json.Unmarshal([]byte(text), &config); err != nil {
			t.Fatal(err)
		}
		if got := departure(spec, config); got != want {
			t.Errorf("%s: got %q, want %q", text, got, want)
		}
	}
}
