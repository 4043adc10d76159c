package service

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

func TestBindingGivesDefaultsOnce(t *testing.T) {
	g, dir := startGuest(t), t.TempDir()
	must(t, g.bind(guestclient.Binding{
		Env:     []string{"A=image", "B=image", "A=session", "PATH=bin:" + defaultPath},
		Workdir: dir + "/new/work",
		Files: []guestclient.File{
			{Path: dir + "/new/work/bin/tool", Content: []byte("#!/bin/sh\necho $A $B $PWD"), Mode: 0o755},
		},
	}))
	must(t, g.bind(guestclient.Binding{Env: []string{"A=again"}, User: "ghost"}))

	tool := guestclient.Process{Argv: []string{"tool"}, Env: []string{"B=process"}}
	g.expect(g.start(tool), outcome{Stdout: "session process " + dir + "/new/work\n"})
	g.expect(g.start(guestclient.Process{Argv: []string{"pwd"}, Workdir: "bin"}), outcome{Stdout: dir + "/new/work/bin\n"})
}

func TestRunBindsAndStartsOnceAndCarriesOnFromAnOffset(t *testing.T) {
	g, dir := startGuest(t), t.TempDir()
	process := sh("echo $A >>runs; cat runs; exit 3")
	process.ID = guestproto.MainProcess
	run := func(binding guestclient.Binding, offset uint64) (events string, _ error) {
		code, err := g.Run(t.Context(), binding, process, offset, func() { events += "started, " }, func(o guestclient.Output) error {
			events += string(o.Data)
			return nil
		})
		return fmt.Sprint(events, code), err
	}

	events, err := run(guestclient.Binding{User: "ghost"}, 0)
	wantRefusal(t, err, guestclient.CodeInvalid, "ghost")
	if strings.Contains(events, "started") {
		t.Errorf("a refused binding led to %q", events)
	}
	for offset, value := range []string{"first", "again"} {
		events, err := run(guestclient.Binding{Env: []string{"A=" + value}, Workdir: dir}, uint64(offset))
		if want := "started, " + "first\n3"[offset:]; events != want || err != nil {
			t.Errorf("from offset %d came %q (%v), want %q", offset, events, err, want)
		}
	}
	g.expect(g.start(sh("cat runs")), outcome{Stdout: "first\n"})
	wantRefusal(t, g.Rehearse(t.Context()), guestclient.CodeInvalid, "bound")
}

func TestFaultyBindingIsRefusedAndBindsNothing(t *testing.T) {
	g, dir := startGuest(t), t.TempDir()
	must(t, os.WriteFile(dir+"/file", nil, 0o644))
	for text, binding := range map[string]guestclient.Binding{
		`no user "ghost"`:    {User: "ghost"},
		"working directory":  {Workdir: dir + "/file"},
		"not a directory":    {Files: []guestclient.File{{Path: dir + "/file/below"}}},
		"not a regular file": {Files: []guestclient.File{{Path: dir}}},
		"absolute":           {Files: []guestclient.File{{Path: "relative"}}},
		"permission bits":    {Files: []guestclient.File{{Path: dir + "/setuid", Mode: 0o4755}}},
		"NAME=VALUE":         {Env: []string{"A"}},
	} {
		wantRefusal(t, g.bind(binding), guestclient.CodeInvalid, text)
	}
	huge := guestclient.File{Path: dir + "/huge", Content: make([]byte, guestproto.MaxRequestBytes)}
	wantRefusal(t, g.bind(guestclient.Binding{Files: []guestclient.File{huge}}), guestclient.CodeLimit, "limit")

	must(t, g.bind(guestclient.Binding{Env: []string{"A=bound"}}))
	g.expect(g.start(sh("echo $A")), outcome{Stdout: "bound\n"})
}

func TestUsers(t *testing.T) {
	testkit.NeedRoot(t)
	g, dir := startGuest(t), openDir(t)
	must(t, g.bind(guestclient.Binding{
		User: "agent", Workdir: dir + "/work", Files: []guestclient.File{{Path: dir + "/conf/file"}},
	}))
	g.expect(g.start(sh("stat -c '%u:%g %a' . ../conf/file; stat -c %u .. ../conf")),
		outcome{Stdout: "1500:1600 755\n1500:1600 644\n0\n1500\n"})

	for user, want := range map[string]string{
		"":             "1500 1600 1700 /home/agent\n",
		"1500":         "1500 1600 1700 /home/agent\n",
		"agent:wheel":  "1500 1800 /home/agent\n",
		"root":         "0 0 /root\n",
		"4242":         "4242 0 /\n",
		"4242:4343":    "4242 4343 /\n",
		"agent:123456": "1500 123456 /home/agent\n",
	} {
		p := sh("echo $(id -u) $(id -G) $HOME >/dev/stdout")
		p.User = user
		g.expect(g.start(p), outcome{Stdout: want})
	}
	g.expect(g.start(onTerminal(sh("printf mine >$(tty)"))), outcome{Stdout: "mine"})
}
