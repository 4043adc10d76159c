package image

import (
	"bufio"
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/image/ref"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func openBusybox(t *testing.T) *Image {
	t.Helper()
	if _, _, err := readBusybox(t.Context()); err != nil {
		testkit.Missing(t, "busybox-static: %v", err)
	}
	return openImage(t, ref.Busybox)
}

func TestBusyboxDependsOnlyOnTheBinary(t *testing.T) {
	first := openBusybox(t)
	binary, _, err := readBusybox(t.Context())
	check(t, err)
	elsewhere := filepath.Join(t.TempDir(), "another-name")
	t.Setenv(busyboxVariable, elsewhere)

	check(t, os.WriteFile(elsewhere, binary, 0o700))
	same := openImage(t, ref.Busybox)
	if same.Digest != first.Digest || !bytes.Equal(flatten(t, same), flatten(t, first)) {
		t.Error("the same binary gave another image")
	}
	check(t, os.WriteFile(elsewhere, append(binary, 0), 0o700))
	if openImage(t, ref.Busybox).Digest == first.Digest {
		t.Error("another binary gave the same digest")
	}
}

func TestBusyboxMakesASoundDisk(t *testing.T) {
	if got := makeDisk(t, openBusybox(t))("cat /etc/passwd"); got != busyboxPasswd {
		t.Errorf("got %q", got)
	}
}

func TestBusyboxRunsInItsOwnRoot(t *testing.T) {
	testkit.NeedRoot(t)
	img := openBusybox(t)
	root := t.TempDir()
	extract := exec.Command(testkit.NeedCommand(t, "tar"), "-xf", "-", "-C", root)
	extract.Stdin = bytes.NewReader(flatten(t, img))
	check(t, extract.Run())

	script := `echo $(pwd) $(id -un) $(id -gn nobody) $(stat -c %a /tmp /root); exec "$@"`
	command := exec.CommandContext(t.Context(), "/usr/bin/env", append([]string{"sh", "-c", script, "sh"}, must(img.Config.Argv(nil, nil))...)...)
	command.SysProcAttr = &syscall.SysProcAttr{Chroot: root}
	command.Dir, command.Env = img.Config.Workdir, img.Config.Env
	stdout := must(command.StdoutPipe())
	check(t, command.Start())
	if got, _ := bufio.NewReader(stdout).ReadString('\n'); strings.TrimSpace(got) != "/work root nobody 1777 700" {
		t.Errorf("got %q", got)
	}

	testkit.Eventually(t, func() error { return asleep(command.Process.Pid) })
	check(t, command.Process.Signal(syscall.SIGTERM))
	wantError(t, command.Wait(), "terminated")
}

func asleep(pid int) error {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if !strings.Contains(string(stat), "(sleep) S") {
		return fmt.Errorf("the default command is not asleep: %s (%w)", stat, err)
	}
	return nil
}

func TestBusyboxMustBeStatic(t *testing.T) {
	script := filepath.Join(t.TempDir(), "busybox")
	check(t, os.WriteFile(script, []byte("#!/bin/sh\n"), 0o700))
	for path, want := range map[string]string{
		testkit.NeedCommand(t, "tar"): "dynamically linked",
		script:                        "not an ELF program",
		script + "-missing":           "no such file",
	} {
		t.Setenv(busyboxVariable, path)
		_, err := Open(t.Context(), ref.Busybox)
		wantError(t, err, want, "busybox-static")
	}
}
