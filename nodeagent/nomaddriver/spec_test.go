package nomaddriver

import (
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/hashicorp/go-msgpack/v2/codec"
	"google.golang.org/protobuf/testing/protocmp"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/nomaddriver/internal/plugpb"
)

var workloadIdentity = "eyJhbGciOiJSUzI1NiJ9." + base64.RawURLEncoding.EncodeToString([]byte(`{"nomad_allocation_id":"a1"}`)) + ".c2lnbmVk"

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got error %v, want one with %q", err, part)
	}
}

func encode(t *testing.T, config any) (encoded []byte) {
	t.Helper()
	check(t, codec.NewEncoderBytes(&encoded, &codec.MsgpackHandle{WriteExt: true}).Encode(config))
	return encoded
}

// fixture is a task and its allocation's directory, as Nomad makes them.
type fixture struct {
	*plugpb.Task
	t *testing.T
}

func newFixture(t *testing.T) fixture {
	dir := t.TempDir()
	f := fixture{t: t, Task: &plugpb.Task{
		Id: "a1/agent/1", Name: "agent", AllocId: "a1", NodeId: "n1", AllocDir: dir, Env: map[string]string{},
		StdoutPath: filepath.Join(dir, "stdout"), StderrPath: filepath.Join(dir, "stderr"),
		Config: encode(t, map[string]any{"pool": "acme/support", "command": nil, "args": nil, "group": nil, "user": nil, "params": nil}),
	}}
	check(t, os.MkdirAll(f.path("local"), 0o755))
	f.write(identityFile, workloadIdentity+"\n", 0o600)
	return f
}

func (f fixture) path(name string) string { return filepath.Join(f.GetAllocDir(), f.GetName(), name) }

func (f fixture) write(name, content string, mode os.FileMode) {
	check(f.t, os.MkdirAll(filepath.Dir(f.path(name)), 0o755))
	check(f.t, os.WriteFile(f.path(name), []byte(content), mode))
	check(f.t, os.Chmod(f.path(name), mode))
}

func (f fixture) link(name, target string) { check(f.t, os.Symlink(target, f.path(name))) }

func TestATaskBecomesASpecWithoutNomadsSecrets(t *testing.T) {
	f := newFixture(t)
	f.Config = encode(t, map[string]any{
		"pool": "acme/support", "command": "sh", "args": []string{"-c", "true"}, "group": "g", "user": "u", "params": map[string]string{"ticket": "41"},
	})
	f.Env = map[string]string{"TOPIC": "tickets", "NOMAD_TASK_DIR": "/local", "NOMAD_NAMESPACE": "globex", "CONSUL_TOKEN": "true"}
	for _, name := range []string{"NOMAD_TOKEN", "NOMAD_TOKEN_vault", "VAULT_TOKEN", "CONSUL_HTTP_TOKEN", "NOMAD_UNIX_ADDR", "NOMAD_SECRETS_DIR", "NOMAD_ALLOC_DIR"} {
		f.Env[name] = "the value of " + name
	}
	f.write("local/bin/run", "#!/bin/sh", 0o755|os.ModeSetuid)
	f.write("secrets/password", "hunter2", 0o600)
	f.link("local/run", "bin/run")

	got, err := admissionFor(f.Task)
	check(t, err)
	want := &wire.AdmitTaskRequest{TaskId: "a1/agent/1", Identity: workloadIdentity, AllocId: "a1", TaskName: "agent", NomadNodeId: "n1", Spec: &pb.SessionSpec{
		Pool: "acme/support", Command: []string{"sh", "-c", "true"}, Group: "g", User: "u", Params: map[string]string{"ticket": "41"},
		Env:   map[string]string{"TOPIC": "tickets", "NOMAD_TASK_DIR": "/local", "NOMAD_NAMESPACE": "globex"},
		Files: []*pb.File{{Path: "/local/bin/run", Content: []byte("#!/bin/sh"), Mode: 0o755}, {Path: "/local/run", Content: []byte("#!/bin/sh"), Mode: 0o755}},
	}}
	if diff := cmp.Diff(want, got, protocmp.Transform()); diff != "" {
		t.Error(diff)
	}
}

func TestABareTaskRunsItsImagesCommandAndMayHaveItsIdentityInAVariable(t *testing.T) {
	f := newFixture(t)
	check(t, os.Remove(f.path(identityFile)))
	f.Env[identityVariable] = workloadIdentity
	// Nomad sends these for a task that asks for nothing.
	f.Network, f.Dns = &plugpb.Network{}, &plugpb.Dns{}
	f.Resources = &plugpb.Resources{Allocated: &plugpb.Resources_Allocated{Networks: []*plugpb.Resources_Allocated_Ports{{}}}}
	got, err := admissionFor(f.Task)
	check(t, err)
	if diff := cmp.Diff(&pb.SessionSpec{Pool: "acme/support"}, got.GetSpec(), protocmp.Transform()); diff != "" || got.GetIdentity() != workloadIdentity {
		t.Errorf("got identity %q, and a spec that differs:\n%s", got.GetIdentity(), diff)
	}
}

func TestATaskThatCannotBeHonouredIsToldWhy(t *testing.T) {
	one := []*plugpb.Empty{{}}
	config := func(config any) func(fixture) { return func(f fixture) { f.Config = encode(f.t, config) } }
	many := func(count int, format string) func(fixture) {
		return func(f fixture) {
			for i := range count {
				f.write(fmt.Sprintf(format, i), "", 0o644)
			}
		}
	}
	for name, test := range map[string]struct {
		edit func(fixture)
		want string
	}{
		"no config":        {func(f fixture) { f.Config = nil }, "has no pool"},
		"a bare pool":      {config(map[string]any{"pool": "support"}), "cannot use the pool"},
		"a config of junk": {func(f fixture) { f.Config = []byte{0xc1} }, "cannot read the task's config"},
		"a mistyped field": {config(map[string]any{"pool": "acme/support", "params": 3}), "cannot read the task's config"},
		"no identity":      {func(f fixture) { check(f.t, os.Remove(f.path(identityFile))) }, `name = "bulkhead"`},

		"a mount":       {func(f fixture) { f.Mounts = one }, "honour volume_mount:"},
		"a device":      {func(f fixture) { f.Devices = one }, "honour device:"},
		"a Unix user":   {func(f fixture) { f.User = "nobody" }, "honour user:"},
		"cores":         {func(f fixture) { f.Resources = &plugpb.Resources{Linux: &plugpb.Resources_Linux{Cpus: "0"}} }, "honour cores:"},
		"a bridge":      {func(f fixture) { f.Network = &plugpb.Network{Mode: 1} }, "honour network mode:"},
		"a name server": {func(f fixture) { f.Dns = &plugpb.Dns{Servers: []string{"192.0.2.1"}} }, "honour dns:"},
		"a port":        {func(f fixture) { f.Resources = &plugpb.Resources{Ports: one} }, "honour port:"},
		"a task's port": {func(f fixture) {
			f.Resources = &plugpb.Resources{Allocated: &plugpb.Resources_Allocated{Networks: []*plugpb.Resources_Allocated_Ports{{Dynamic: one}}}}
		}, "honour port:"},
		"two stanzas": {func(f fixture) { f.Mounts, f.Devices = one, one }, "image. Nor device:"},

		"a link to a secret": {func(f fixture) { f.link("local/key", "../"+identityFile) }, "cannot copy local/key"},
		"a link to the host": {func(f fixture) { f.link("local/key", os.Args[0]) }, "cannot copy local/key"},
		"a link to itself":   {func(f fixture) { f.link("local/again", ".") }, "cannot copy local/again"},
		"a link for local": {func(f fixture) {
			check(f.t, os.Remove(f.path("local")))
			f.link("local", "secrets")
		}, "agent/local is a link"},
		"a link for the identity": {func(f fixture) {
			check(f.t, os.Remove(f.path(identityFile)))
			f.link(identityFile, os.Args[0])
		}, "cannot read the task's identity"},
		"a FIFO":         {func(f fixture) { check(f.t, syscall.Mkfifo(f.path("local/pipe"), 0o600)) }, "it is not a file"},
		"a Latin-1 name": {func(f fixture) { f.write("local/caf\xe9", "", 0o644) }, "is not UTF-8"},
		"too many files": {many(maxLocalFiles+1, "local/%d"), "more than 64 files"},
		"too many directories": {func(f fixture) {
			for i := range maxLocalEntries {
				check(f.t, os.Mkdir(f.path(fmt.Sprint("local/", i)), 0o755))
			}
		}, "1024 directories"},
		"too many bytes": {func(f fixture) {
			f.write("local/a", strings.Repeat("x", maxLocalBytes), 0o644)
			f.write("local/b", "x", 0o644)
		}, "with local/b, local/ holds more than 192 KiB"},

		"an identity in a file":     {func(f fixture) { f.write("local/conf", "token: "+workloadIdentity, 0o644) }, "local/conf holds a token"},
		"an identity in a variable": {func(f fixture) { f.Env["COPY"] = workloadIdentity }, "variable COPY holds a token"},
		"an identity as a word":     {config(map[string]any{"pool": "acme/support", "args": []string{workloadIdentity}}), "the command holds a token"},
		"a file of secrets/ in one of local/": {func(f fixture) {
			f.write("secrets/vault_token", "0123456789abcdef\n", 0o600)
			f.write("local/conf", "token = 0123456789abcdef", 0o644)
		}, "local/conf holds a token"},
		"Vault's token in a variable": {func(f fixture) {
			f.Env["VAULT_TOKEN"], f.Env["HEADER"] = "0123456789abcdef", "Bearer 0123456789abcdef"
		}, "variable HEADER holds a token"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			test.edit(f)
			_, err := admissionFor(f.Task)
			wantError(t, err, test.want)
		})
	}
}

func TestThePluginsConfig(t *testing.T) {
	for given, want := range map[any]string{nil: defaultDataDir, "/srv/node": "/srv/node"} {
		if config, err := decodePluginConfig(encode(t, map[string]any{"data_dir": given})); err != nil || config.DataDir != want {
			t.Errorf("data_dir %v gives %q, %v", given, config.DataDir, err)
		}
	}
	_, err := decodePluginConfig(encode(t, map[string]any{"data_dir": "node"}))
	wantError(t, err, "is not absolute")
}
