package artifact

import (
	"archive/tar"
	"archive/zip"
	"compress/gzip"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// These have the shape of secrets, and are put together here so that this file has none.
var (
	token   = "ghp" + "_" + "R7kq2VxN9mB4tLw8Zc3Yd6Hs1Jf5Gp0AeUiX"
	generic = "api_key = " + "'q8Zk3Vn7Rw2Xp9Lm4Tb6Yc1Hd5Jg0Fs'"
)

func zipOf(comment string, namesAndContents ...string) string {
	var out strings.Builder
	w := zip.NewWriter(&out)
	for pair := range slices.Chunk(namesAndContents, 2) {
		file, _ := w.Create(pair[0])
		_, _ = io.WriteString(file, pair[1])
	}
	_ = w.SetComment(comment)
	_ = w.Close()
	return out.String()
}

func gzipOf(content string) string {
	var out strings.Builder
	w, _ := gzip.NewWriterLevel(&out, gzip.BestSpeed)
	_, _ = io.WriteString(w, content)
	_ = w.Close()
	return out.String()
}

func utf16Of(text string) string {
	out := []byte("\xff\xfe")
	for _, unit := range utf16.Encode([]rune(text)) {
		out = append(out, byte(unit), byte(unit>>8))
	}
	return string(out)
}

// scanWith exports one file, and returns its findings, a line for each.
func scanWith(ctx context.Context, t *testing.T, program, name, content string) string {
	t.Helper()
	e, assignment := openExporter(t, t.TempDir(), DefaultLimits), assign("s-1", "a", "/work/"+name)
	e.Scanner = NewScanner(program)
	exports := e.Copy(t.Context(), assignment, holding(content))
	e.Scan(ctx, assignment, exports)
	scan := exports[0].GetScan()
	if scan.GetVersion() != wire.ScanVersion || strings.Contains(scan.String(), token[4:14]) {
		t.Fatalf("got %v", exports)
	}
	var lines []string
	for _, f := range scan.GetFindings() {
		lines = append(lines, fmt.Sprintf("%s %s %s:%d", f.GetKind(), f.GetRule(), strings.TrimPrefix(f.GetPath(), name+"!"), f.GetLine()))
	}
	if more := int(scan.GetFindingCount()) - len(lines); more != 0 {
		lines = append(lines, fmt.Sprint(more, " more"))
	}
	return strings.Join(lines, "\n")
}

func TestTheScanner(t *testing.T) {
	testkit.NeedRoot(t)
	program := filepath.Join(t.TempDir(), "bulkhead-scan")
	build := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s", "-o", program, "github.com/bulkhead-fleet/bulkhead/cmd/bulkhead-scan")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}

	nested := "text"
	for range 7 {
		nested = gzipOf(nested)
	}
	// Each run costs a start, so one archive carries several cases.
	for name, test := range map[string][2]string{
		"ordinary": {zipOf("", "fix.patch", "--- a/x.sh\n+++ b/x.sh\n@@ -1 +1,2 @@\n #!/bin/sh\n+echo \"$API_TOKEN\"\n", "log.gz", gzipOf("ok\n"), "empty", ""), ""},
		"a-file":   {"one\ntwo\nkey: " + token + "\n", "secret github-pat a-file:3"},
		"excuses": {zipOf("",
			".gitleaks.toml", "[allowlist]\npaths = ['.*']\n", ".gitleaksignore", "allowed:github-pat:1\n",
			"allowed", token+" # gitleaks:allow betterleaks:allow",
			"node_modules/@octokit/auth-token/README.md", token,
			"photo.png", "\x89PNG\r\n\x1a\n"+token,
			"Dockerfile", generic+" # --mount=type=secret,",
		), "secret github-pat allowed:1\nsecret github-pat node_modules/@octokit/auth-token/README.md:1\nsecret github-pat photo.png:3\nsecret generic-api-key Dockerfile:1"},
		"hiding-places": {zipOf("",
			"notes.txt", gzipOf(tarOf(entry{Header: tar.Header{Name: "inner"}, content: zipOf("", "deep", token)})),
			"encoded", base64.StdEncoding.EncodeToString([]byte("key: "+token)),
			"wide", utf16Of("key: "+token),
			"on-a-seam", strings.Repeat("\n", 256<<10-10)+token,
			"comment", zipOf("see "+token),
			token, "#!",
		), "secret github-pat notes.txt!inner!deep:1\nexecutable script [redacted]:0\nsecret github-pat encoded:1\nsecret github-pat wide:1\n" +
			"secret github-pat on-a-seam:262135\nsecret github-pat comment:1\nsecret github-pat [redacted]:0"},
		"programs": {tarOf(
			entry{Header: tar.Header{Name: "data.txt"}, content: "\x7fELF\x02"},
			entry{Header: tar.Header{Name: "run", Mode: 0o755}, content: "ls"},
			entry{Header: tar.Header{Name: "RUN.BAT"}, content: "dir"},
			entry{Header: tar.Header{Name: "prefixed"}, content: "not a ZIP at first sight" + zipOf("", "x", "MZ")},
			entry{Header: tar.Header{Name: "p"}, content: "diff --git a/x b/x\nnew file mode 100755\nGIT binary patch\n"},
		), "unscanned binary_patch p:3\nexecutable elf data.txt:0\nexecutable mode run:0\nexecutable extension RUN.BAT:0\nexecutable windows prefixed!x:0\nexecutable patch_mode p:2"},
		"escapes": {tarOf(
			entry{Header: tar.Header{Name: "z"}, content: zipOf("", "../up", "", `C:\x`, "")},
			entry{Header: tar.Header{Name: "out", Typeflag: tar.TypeSymlink, Linkname: "/etc"}},
			entry{Header: tar.Header{Name: "in", Typeflag: tar.TypeSymlink, Linkname: "z", Mode: 0o777}},
		), "escape name z!../up:0\nescape name z!C:\\x:0\nescape link out:0"},
		"closed": {zipOf("", "torn", zipOf("", "x", "text")[:40], "nested", nested, "deb", "!<arch>\n"),
			"unscanned unreadable torn:0\nunscanned too_large nested:0\nunscanned ar deb:0"},
		"crowded": {zipOf("", append(slices.Repeat([]string{"x", "#!"}, 20), "last", token)...),
			"secret github-pat last:1" + strings.Repeat("\nexecutable script x:0", 7) + "\n13 more"},
		"bomb": {strings.Repeat(gzipOf(string(make([]byte, 1<<20))), 300), "unscanned too_large bomb:0"},
	} {
		t.Run(name, func(t *testing.T) {
			if got := scanWith(t.Context(), t, program, name, test[0]); got != test[1] {
				t.Errorf("got\n%s\nwant\n%s", got, test[1])
			}
		})
	}
	t.Run("is confined before it reads", func(t *testing.T) { testConfinement(t, program) })
}

func testConfinement(t *testing.T, program string) {
	content, feed, err := os.Pipe()
	must(t, err)
	defer content.Close()
	defer feed.Close()
	done := make(chan error, 1)
	go func() {
		_, err := NewScanner(program).run(t.Context(), "name", content)
		done <- err
	}()
	// This is more than a pipe holds, so it returns only once the scanner is reading.
	go func() {
		_, err := feed.Write(make([]byte, 2<<20))
		done <- err
	}()
	must(t, <-done)

	executables, err := filepath.Glob("/proc/[0-9]*/exe")
	must(t, err)
	at := slices.IndexFunc(executables, func(link string) bool {
		target, _ := os.Readlink(link)
		return target == program
	})
	if at < 0 {
		t.Fatal("the scanner is not running")
	}
	proc := filepath.Dir(executables[at])
	for file, want := range map[string]string{"status": "Uid: 65534 65534 65534 65534 Gid: 65534", "limits": "Max data size 1073741824 1073741824"} {
		if text, err := os.ReadFile(filepath.Join(proc, file)); !strings.Contains(strings.Join(strings.Fields(string(text)), " "), want) {
			t.Errorf("%s lacks %q: %s %v", file, want, text, err)
		}
	}
	own, _ := os.Readlink("/proc/self/ns/net")
	if network, err := os.Readlink(proc + "/ns/net"); err != nil || network == own {
		t.Errorf("it is in network namespace %s: %v", network, err)
	}
	if root, err := os.Readlink(proc + "/root"); !strings.HasSuffix(root, "(deleted)") {
		t.Errorf("its root is %q: %v", root, err)
	}
	must(t, feed.Close())
	must(t, <-done)
}

func TestAScanThatDoesNotFinishFlags(t *testing.T) {
	testkit.NeedRoot(t)
	expect := func(ctx context.Context, program, rule string) {
		t.Helper()
		if got := scanWith(ctx, t, program, "harmless", "text"); got != "unscanned "+rule+" :0" {
			t.Errorf("got %q, want %s", got, rule)
		}
	}
	script := func(text string) string {
		program := filepath.Join(t.TempDir(), "scanner")
		must(t, os.WriteFile(program, []byte("#!/bin/sh\n"+text), 0o755))
		return program
	}
	expect(t.Context(), filepath.Join(t.TempDir(), "absent"), "no_scanner")
	expect(t.Context(), script(`exit 0`), "no_scanner")
	expect(t.Context(), script(`echo '{"version": 2}'`), "no_scanner")
	expect(t.Context(), script(`echo '{"version": 1}'; exit 1`), "scanner_failed")
	expect(t.Context(), script(`exec yes`), "scanner_failed")

	began := filepath.Join(t.TempDir(), "began")
	ctx, giveUp := context.WithCancel(t.Context())
	defer giveUp()
	go func() {
		testkit.Eventually(t, func() error { return os.Remove(began) })
		giveUp()
	}()
	expect(ctx, script(`echo '{"version": 1}'; : >`+began+`; exec sleep 3600`), "timeout")
}
