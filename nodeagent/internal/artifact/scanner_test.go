package artifact

import (
	"archive/tar"
	"archive/zip"
	"compress/gzip"
	"context"
	"crypto/sha512"
	"encoding/base64"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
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
	var out []byte
	for _, unit := range utf16.Encode([]rune(text)) {
		out = append(out, byte(unit), byte(unit>>8))
	}
	return string(out)
}

// wrapped is what base64(1) prints, with a prefix on each line.
func wrapped(prefix, content string) (text string) {
	for line := range slices.Chunk(base64.StdEncoding.AppendEncode(nil, []byte(content)), 76) {
		text += prefix + string(line) + "\n"
	}
	return text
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
	program, err := testkit.BuildStatic(t.TempDir(), "bulkhead-scan")
	if err != nil {
		t.Fatal(err)
	}

	nested, encoded := "text", strings.Repeat("text ", 12)
	for range 7 {
		nested, encoded = gzipOf(nested), wrapped("", encoded)
	}
	unluckyHash := sha512.Sum512(nil)
	copy(unluckyHash[:], "MZ")
	lockFile := `"integrity": "sha512-` + base64.StdEncoding.EncodeToString(unluckyHash[:]) + `"`
	acrossLines := strings.Repeat(".", 40) + " " + token + "\n"
	// Each run costs a start, so one archive carries several cases.
	for name, test := range map[string][2]string{
		"ordinary": {zipOf("", "fix.patch", "--- a/x.sh\n+++ b/x.sh\n@@ -1 +1,2 @@\n #!/bin/sh\n+echo \"$API_TOKEN\"\n", "log.gz", gzipOf("ok\n"), "empty", "",
			"lock.json", lockFile, "notes.b64", wrapped("", strings.Repeat("harmless ", 50)), "wide", utf16Of("nothing-of-note")), ""},
		"a-file": {"one\ntwo\nkey: " + token + "\n", "secret github-pat a-file:3"},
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
		"encodings": {zipOf("",
			"wrapped", wrapped("", acrossLines),
			"patch", "@@ -0,0 +1,2 @@\n"+wrapped("+", acrossLines),
			"yaml", "blob: |\r\n"+strings.ReplaceAll(wrapped("  ", zipOf("", "x", "\x7fELF")), "\n", "\r\n"),
			"shell", "BLOB="+base64.StdEncoding.EncodeToString([]byte(gzipOf(token))),
			"utf32", utf16Of(utf16Of(token)),
			"two-archives", tarOf(entry{Header: tar.Header{Name: "first"}})+zipOf("", "second", "#!"),
		), "secret github-pat wrapped!base64 at line 1:1\nexecutable elf yaml!base64 at line 2!x:0\nsecret github-pat patch!base64 at line 2:1\n" +
			"executable script two-archives!second:0\nsecret github-pat shell!base64 at line 1:1\nsecret github-pat utf32:1"},
		"programs": {tarOf(
			entry{Header: tar.Header{Name: "data.txt"}, content: "\x7fELF\x02"},
			entry{Header: tar.Header{Name: "run", Mode: 0o755}, content: "ls"},
			entry{Header: tar.Header{Name: "RUN.BAT"}, content: "dir"},
			entry{Header: tar.Header{Name: "prefixed"}, content: "not a ZIP at first sight" + zipOf("", "x", "MZ")},
			entry{Header: tar.Header{Name: "p"}, content: "diff --git a/x b/x\nnew file mode 100744\nGIT binary patch\n"},
		), "unscanned binary_patch p:3\nexecutable elf data.txt:0\nexecutable mode run:0\nexecutable extension RUN.BAT:0\nexecutable windows prefixed!x:0\nexecutable patch_mode p:2"},
		"escapes": {tarOf(
			entry{Header: tar.Header{Name: "z"}, content: zipOf("", "../up", "", `C:\x`, "")},
			entry{Header: tar.Header{Name: "out", Typeflag: tar.TypeSymlink, Linkname: "/etc"}},
			entry{Header: tar.Header{Name: "in", Typeflag: tar.TypeSymlink, Linkname: "z", Mode: 0o777}},
		), "escape name z!../up:0\nescape name z!C:\\x:0\nescape link out:0"},
		"closed": {zipOf("", "torn", zipOf("", "x", "text")[:40], "nested", nested, "deb", "!<arch>\n", "encoded", encoded),
			"unscanned unreadable torn:0\nunscanned too_large nested:0\nunscanned ar deb:0\nunscanned too_large encoded" + strings.Repeat("!base64 at line 1", 5) + ":0"},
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
	t.Run("a directory", func(t *testing.T) {
		e, assignment := openExporter(t, t.TempDir(), DefaultLimits), assign("s-1", "a", "/out")
		e.Scanner = NewScanner(program)
		exports := e.Copy(t.Context(), assignment, sends(
			entry{Header: tar.Header{Name: "out/"}}, entry{Header: tar.Header{Name: "out/.env"}, content: token},
			entry{Header: tar.Header{Name: "out/link", Typeflag: tar.TypeSymlink, Linkname: token}},
		))
		e.Scan(t.Context(), assignment, exports)
		if found := exports[0].GetScan().GetFindings(); len(found) != 2 || found[0].GetPath() != "out/.env" || found[1].GetRule() != "github-pat" {
			t.Errorf("got %v", exports)
		}
	})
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
	for want, file := range map[string]string{
		"Uid: 65534 65534 65534 65534 Gid: 65534": "status", "NoNewPrivs: 1 Seccomp: 2": "status", "Max data size 1073741824 1073741824": "limits",
	} {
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
	endIdleThreads()
	must(t, feed.Close())
	must(t, <-done)
}

// endIdleThreads relies on Go to end a thread that is still locked when its goroutine returns.
func endIdleThreads() {
	var locked, ended sync.WaitGroup
	locked.Add(64)
	for range 64 {
		ended.Go(func() {
			runtime.LockOSThread()
			locked.Done()
			locked.Wait()
		})
	}
	ended.Wait()
}

func TestOnlyTheScannersOwnComplaintIsLogged(t *testing.T) {
	testkit.NeedRoot(t)
	for code, want := range map[string]bool{"1": true, "2": false} {
		_, err := NewScanner(script(t, "echo its words >&2; exit "+code)).run(t.Context(), "name", os.Stdin)
		if err == nil || strings.Contains(err.Error(), "its words") != want {
			t.Errorf("exit code %s gave %v", code, err)
		}
	}
}

// script returns a simulated scanner.
func script(t *testing.T, text string) string {
	t.Helper()
	program := filepath.Join(t.TempDir(), "scanner")
	must(t, os.WriteFile(program, []byte("#!/bin/sh\n"+text), 0o755))
	return program
}

func TestAScanThatDoesNotFinishFlags(t *testing.T) {
	testkit.NeedRoot(t)
	expect := func(ctx context.Context, program, rule string) {
		t.Helper()
		if got := scanWith(ctx, t, program, "harmless", "text"); got != "unscanned "+rule+" :0" {
			t.Errorf("got %q, want %s", got, rule)
		}
	}
	expect(t.Context(), filepath.Join(t.TempDir(), "absent"), "no_scanner")
	expect(t.Context(), script(t, `exit 0`), "no_scanner")
	expect(t.Context(), script(t, `echo '{"version": 2}'`), "no_scanner")
	expect(t.Context(), script(t, `echo '{"version": 1}'; exit 1`), "scanner_failed")
	expect(t.Context(), script(t, `exec yes`), "scanner_failed")

	began := filepath.Join(t.TempDir(), "began")
	ctx, giveUp := context.WithCancel(t.Context())
	defer giveUp()
	go func() {
		testkit.Eventually(t, func() error { return os.Remove(began) })
		giveUp()
	}()
	expect(ctx, script(t, `echo '{"version": 1}'; : >`+began+`; exec sleep 3600`), "timeout")
}
