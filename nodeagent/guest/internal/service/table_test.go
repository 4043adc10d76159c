package service

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

func TestAListedProcessCanBeFedWithoutOffsets(t *testing.T) {
	g, ctx := startGuest(t), t.Context()
	g.expect(g.start(sh("true")), outcome{})
	p := withStdin(sh("echo $$; cat #" + strings.Repeat("<", 3*guestproto.MaxListedBytes)))
	p.ID = "cat"
	pid, err := g.Start(ctx, p)
	must(t, err)

	listed, err := g.ListProcesses(ctx)
	if must(t, err); len(listed) != 1 || listed[0].ID != "cat" || listed[0].PID != pid {
		t.Fatalf("listed %.200v, want only cat with pid %d", fmt.Sprint(listed), pid)
	}
	if script := listed[0].Argv[2]; !strings.HasPrefix(script, "echo $$") || len(script) > guestproto.MaxListedBytes {
		t.Errorf("the list has %d bytes of the script: %.20s", len(script), script)
	}
	must(t, g.WriteStdin(ctx, "cat", guestclient.AtEnd, []byte("again "), false))
	must(t, g.WriteStdin(ctx, "cat", guestclient.AtEnd, []byte("again "), true))
	g.expect("cat", outcome{Stdout: fmt.Sprint(pid, "\nagain again ")})
}

func TestATimeoutKillsAProcess(t *testing.T) {
	g, p := startGuest(t), sh("sleep 1000")
	p.Timeout = time.Millisecond
	g.expect(g.start(p), outcome{ExitCode: 137})
}

func TestDropUnreadWaitsOnlyForAReaderWhoIsThere(t *testing.T) {
	t.Parallel()
	g, dir := startGuest(t), t.TempDir()
	start := func(name string) string {
		p := sh("seq 300000; touch " + dir + "/" + name)
		p.DropUnread = true
		return g.start(p)
	}
	start("unread")
	g.expect(start("read"), outcome{Stdout: seq(300000)})
	g.awaitOutput(start("left"), "1\n")
	awaitFile(t, dir+"/left")
	awaitFile(t, dir+"/unread")
}
