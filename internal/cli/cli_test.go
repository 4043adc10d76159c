package cli

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"syscall"
	"testing"

	"connectrpc.com/connect"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func TestMistakesAreNamedAndSendNothing(t *testing.T) {
	f := newFakeFleet(t)
	for _, test := range []struct {
		line string
		code int
		want string
	}{
		{"tennant list", 2, `unknown command "tennant" (did you mean tenant?); see ` + "`bulkhead --help`"},
		{"pool puase acme/web --reason x", 2, `unknown command "puase" (did you mean pause?)`},
		{"session list --bogus", 2, "unknown flag: --bogus; see `bulkhead session list --help`"},
		{"session list --watch --limit 1", 2, "exclude each other"},
		{"session show", 2, "missing ID"},
		{"session wait s1 --for ever", 2, "it takes running or ended"},
		{"session cp a b", 2, "exactly one of SOURCE and TARGET"},
		{"session forward s1 80:0", 2, "as ports"},
		{"fleet pause acme", 2, `unexpected argument "acme"`},
		{"session wait s1 --timeout 5", 2, "such as 90s, 12h or 7d"},
		{"completion csh", 2, "choose bash, zsh or fish"},
		{"apply", 2, "missing --file"},
		{"node token --partition internal", 2, "SENSITIVITY:TENANCY"},
		{"node token --partition internal:shared --max-memory 512", 2, "512MiB"},
		{"identity verify --tenant acme", 2, "either --dest"},
		{"run -- true", 125, "missing --pool"},
		{"run --pool a/b --bogus", 125, "unknown flag"},
		{"run --pool a/b -e HOME", 125, "KEY=VALUE"},
		{"run --pool a/b --param a=1 --param a=2", 125, "already given another value"},
		{"run --pool a/b --count 2", 125, "--count needs -d"},
		{"run --pool a/b --file ca.pem:relative", 125, "LOCAL:/PATH"},
		{"run --pool a/b --file absent:/a", 125, "no such file"},
		{"session exec s1", 125, "missing COMMAND"},
		{"session exec s1 --bogus -- true", 125, "unknown flag"},
	} {
		f.command(test.line).exits(test.code, "bulkhead: ", test.want).prints("")
	}
	f.command("session list --pool", "").exits(2, "--pool is empty")
	f.command("tenant pause", "").exits(2, "TENANT is empty")
	f.update(func() { equal(t, len(f.requests), 0) })
}

func TestFindingTheFleet(t *testing.T) {
	f := newFakeFleet(t)
	f.env = slices.DeleteFunc(f.env, func(variable string) bool {
		return strings.HasPrefix(variable, "BULKHEAD_") && !strings.HasPrefix(variable, devDirVariable)
	})
	f.command("hold list").exits(1, "`bulkhead dev`", "BULKHEAD_ADDR")

	f.write("env", "export BULKHEAD_ADDR="+f.server.URL+"\nexport BULKHEAD_TOKEN="+fakeToken+"\nexport BULKHEAD_CACERT=ca.pem\n")
	f.command("hold list").exits(0)

	named := "hold list --addr " + f.server.URL + "," + f.server.URL
	f.command(named).exits(1, "certificate", "; set BULKHEAD_CACERT")
	refused := f.command(named + " --cacert ca.pem").exits(1)
	equal(t, refused.stderr.String(), "bulkhead: unknown token; set BULKHEAD_TOKEN or --token-file to a token of this fleet\n")

	f.write("token", fakeToken+"\r\n")
	f.command(named + " --cacert ca.pem --token-file token").exits(0)
	f.command(named+" --cacert ca.pem --token-file env").exits(1, "one token and nothing else")
	f.command(named+" --cacert token").exits(1, "no PEM certificate")
	equal(t, len(requestsOf[*pb.ListHoldsRequest](f)), 2)
}

func TestAnUnreachableServerIsReportedWithItsFix(t *testing.T) {
	var stderr strings.Builder
	refused := connect.NewError(connect.CodeUnavailable, &net.OpError{Op: "dial", Err: syscall.ECONNREFUSED})
	(&app{stderr: &stderr}).report(fmt.Errorf("cannot read the log: %w", refused))
	contains(t, stderr.String(), "bulkhead: cannot read the log: dial: connection refused; check BULKHEAD_ADDR")
}

func TestJSONKeepsEveryCharacterAndDrivesNoTerminal(t *testing.T) {
	const hostile = "\x1b[2J \u009b2J \x7f \u202e é"
	var stdout strings.Builder
	if err := (&app{json: true, stdout: &stdout}).print(hostile, nil); err != nil {
		t.Fatal(err)
	}
	if want := `"\u001b[2J \u009b2J \u007f \u202e é"` + "\n"; stdout.String() != want {
		t.Errorf("got %q, want %q", stdout.String(), want)
	}
}

func TestPrintable(t *testing.T) {
	equal(t, printable("a\x1b[2Jb\tc\r\nd\u009be\u202ef\xff é"), "a[2Jb c  def\ufffd é")
}
