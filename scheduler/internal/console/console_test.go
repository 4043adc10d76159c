package console

import (
	"io/fs"
	"net/http"
	"net/http/httptest"
	"path"
	"regexp"
	"strings"
	"testing"
)

const (
	host      = "bulkhead.example.test:7400"
	procedure = "/bulkhead.v1.StopService/Pause"
	document  = "/.well-known/jwks.json"
	// reachedAPI is the status of a request that was passed on.
	reachedAPI = http.StatusTeapot
)

func serve(method, target string, headers ...string) *httptest.ResponseRecorder {
	api := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(reachedAPI) })
	request, response := httptest.NewRequest(method, "https://"+host+target, nil), httptest.NewRecorder()
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	Before(api, map[string]http.Handler{document: api}).ServeHTTP(response, request)
	return response
}

// eachFile visits what is embedded, by its path below prefix.
func eachFile(t *testing.T, visit func(name, content string)) {
	t.Helper()
	err := fs.WalkDir(files, "web", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := files.ReadFile(name)
		visit(strings.TrimPrefix(name, "web/"), string(content))
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestPaths(t *testing.T) {
	for _, c := range []struct {
		method, target string
		status         int
	}{
		{"GET", "/", http.StatusFound},
		{"GET", "/console", http.StatusFound},
		{"GET", "/console/", http.StatusOK},
		{"HEAD", "/console/", http.StatusOK},
		{"POST", "/console/", http.StatusMethodNotAllowed},
		{"GET", "/console/pages", http.StatusNotFound},
		{"GET", "/console/pages/", http.StatusNotFound},
		{"GET", "/console/../console.go", http.StatusNotFound},
		{"GET", "/console/%2e%2e/web/index.html", http.StatusNotFound},
		{"GET", "/consoles", reachedAPI},
		{"POST", procedure, reachedAPI},
	} {
		response := serve(c.method, c.target)
		if response.Code != c.status {
			t.Errorf("%s %s: got status %d, want %d", c.method, c.target, response.Code, c.status)
		}
		if to := response.Header().Get("Location"); c.status == http.StatusFound && to != prefix {
			t.Errorf("%s leads to %q", c.target, to)
		}
	}
}

func TestEveryFileIsServedUnderThePolicy(t *testing.T) {
	eachFile(t, func(name, content string) {
		response := serve("GET", prefix+name)
		header := response.Header()
		if response.Body.String() != content || header.Get("Content-Type") == "" || header.Get("X-Content-Type-Options") != "nosniff" {
			t.Errorf("%s: got status %d, %d bytes and headers %v", name, response.Code, response.Body.Len(), header)
		}
		for _, directive := range []string{"default-src 'none'", "frame-ancestors 'none'", "require-trusted-types-for 'script'", "trusted-types 'none'"} {
			if got := header.Get("Content-Security-Policy"); !strings.Contains(got, directive) || strings.Contains(got, "unsafe") {
				t.Errorf("%s: the policy %q is unsafe, or lacks %s", name, got, directive)
			}
		}
	})
}

func TestEveryAssetIsEmbedded(t *testing.T) {
	reference, references := regexp.MustCompile(`(?:from |import |src=|<link .*href=|url\()"([^"]+)"`), 0
	eachFile(t, func(name, content string) {
		for _, match := range reference.FindAllStringSubmatch(content, -1) {
			references++
			if _, err := files.ReadFile(path.Join("web", path.Dir(name), match[1])); err != nil {
				t.Errorf("%s needs %s, which is not in the binary", name, match[1])
			}
		}
	})
	if references == 0 {
		t.Error("no file refers to another")
	}
}

func TestOtherOriginsAreRefused(t *testing.T) {
	for name, c := range map[string]struct {
		headers []string
		status  int
	}{
		"a program":                       {nil, reachedAPI},
		"the console":                     {[]string{"Sec-Fetch-Site", "same-origin", "Origin", "https://" + host}, reachedAPI},
		"the console in an old browser":   {[]string{"Origin", "https://" + host}, reachedAPI},
		"another site":                    {[]string{"Sec-Fetch-Site", "cross-site"}, http.StatusForbidden},
		"another port":                    {[]string{"Sec-Fetch-Site", "same-site"}, http.StatusForbidden},
		"another port in an old browser":  {[]string{"Origin", "https://bulkhead.example.test"}, http.StatusForbidden},
		"a sandboxed frame or local file": {[]string{"Origin", "null"}, http.StatusForbidden},
	} {
		for _, method := range []string{"POST", "GET", "OPTIONS"} {
			response := serve(method, procedure, c.headers...)
			if response.Code != c.status || response.Header().Get("Access-Control-Allow-Origin") != "" {
				t.Errorf("%s by %s: got status %d and headers %v, want %d", method, name, response.Code, response.Header(), c.status)
			}
		}
		if got := serve("GET", document, c.headers...).Code; got != reachedAPI {
			t.Errorf("%s asks for a public document: got status %d", name, got)
		}
		if got := serve("GET", prefix, c.headers...).Code; got != http.StatusOK {
			t.Errorf("%s links to the console: got status %d", name, got)
		}
	}
}
