package e2e

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// workInGuest tries each thing that a user does in a session, which has the env and file of startPair.
func (f *fleet) workInGuest(id string) {
	f.run("the env and files asked for", func(t *testing.T, f *fleet) {
		equal(t, "output", f.exec(id, `echo $GREETING; cat in/note`), "a,b=c\nfrom the host")
	})

	f.run("writes stop at the size of the disk", func(t *testing.T, f *fleet) {
		f.start("", "session", "exec", id, "--", "dd", "if=/dev/zero", "of=/big", "bs=1M", "count=40", "conv=fsync").exits(1).says("No space left")
		equal(t, "output after making room", f.exec(id, "rm /big; echo fine >/small; cat /small"), "fine\n")
	})

	f.run("exit codes", func(_ *testing.T, f *fleet) {
		f.start("", "session", "exec", id, "--", "sh", "-c", "exit 42").exits(42)
		f.start("", "session", "exec", id, "--", "sh", "-c", "kill -9 $$").exits(137)
		f.start("", "session", "exec", id, "--", "no-such-program").exits(127).says("no-such-program")
		f.refused("there is no session", "session", "exec", "s-none", "--", "true")
	})

	f.run("delayed output arrives whole, with and without stdin", func(t *testing.T, f *fleet) {
		for stdin, want := range map[string]string{"": "a\nb\n", "typed\n": "a\ntyped\nb\n"} {
			c := f.start(stdin, "session", "exec", id, "--", "sh", "-c", "echo a; cat; sleep 1; echo late >&2; echo b").exits(0)
			equal(t, "stdout", c.stdout.String(), want)
			equal(t, "stderr", c.stderr.String(), "late\n")
		}
	})

	f.run("binary data goes through unchanged", func(t *testing.T, f *fleet) {
		data := randomBytes(1 << 20)
		if f.start(data, "session", "exec", id, "--", "cat").exits(0).stdout.String() != data {
			t.Error("cat changed its input")
		}
		f.start(data, "session", "exec", id, "--", "head", "-c", "1").exits(0)
	})

	f.run("terminal", func(t *testing.T, f *fleet) {
		equal(t, "size", strings.TrimSpace(f.ok("session", "exec", id, "-t", "-n", "--", "stty", "size")), "24 80")
		f.start("", "session", "exec", id, "--", "test", "-t", "1").exits(1)
	})

	f.run("copying in and out", func(t *testing.T, f *fleet) {
		data := randomBytes(1 << 20)
		tree := filepath.Dir(f.write("blob", data))
		f.ok("session", "cp", tree, id+":/work/tree")
		equal(t, "digest", f.exec(id, "sha256sum <tree/blob; echo made >tree/new"), fmt.Sprintf("%x  -\n", sha256.Sum256([]byte(data))))
		out := filepath.Join(t.TempDir(), "out")
		f.ok("session", "cp", id+":/work/tree", out)
		equal(t, "new file", f.read(filepath.Join(out, "new")), "made\n")
		equal(t, "the blob is the same", f.read(filepath.Join(out, "blob")) == data, true)
		f.refused("/no/such", "session", "cp", id+":/no/such", out)
	})

	f.run("port forwarding", func(t *testing.T, f *fleet) {
		f.exec(id, "httpd -p 127.0.0.1:8080 -h /work/in")
		forward := f.start("", "session", "forward", id, "0:8080")
		equal(t, "body", forward.fetch("/note"), "from the host")
		check(t, forward.cmd.Process.Signal(os.Interrupt))
		forward.exits(0)
	})

	f.run("the gate refuses what is not granted", func(_ *testing.T, f *fleet) {
		// Both addresses exist only inside the session's own namespace.
		for _, address := range []string{"198.18.0.1", "198.19.0.9"} {
			f.start("", "session", "exec", id, "--", "nc", address, "443").exits(1).says("refused")
		}
	})
}

// fetch gets a page through a `session forward`.
func (c *call) fetch(path string) (body string) {
	c.f.t.Helper()
	var address string
	c.f.until("it listens", func() bool {
		address = regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(c.stdout.String() + c.stderr.String())
		return address != ""
	})
	response, err := http.Get("http://" + address + path)
	check(c.f.t, err)
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	check(c.f.t, err)
	return string(content)
}

func randomBytes(size int) string {
	data := make([]byte, size)
	_, _ = rand.Read(data) // It never fails.
	return string(data)
}
