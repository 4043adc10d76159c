package service

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

const (
	defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	defaultTerm = "xterm-256color"

	// A shell's exit codes for a command that did not start.
	exitCannotRun = 126
	exitNotFound  = 127
)

var errNotFound = errors.New("command not found")

// command is a process with its defaults filled in and its names looked up.
type command struct {
	path    string
	argv    []string
	env     []string
	dir     string
	account account
}

func resolveCommand(spec guestproto.Process, b *binding, accounts accounts) (command, error) {
	account, err := accounts.lookup(cmp.Or(spec.User, b.user))
	if err != nil {
		return command{}, err
	}
	c := command{argv: spec.Argv, dir: b.resolve(expandHome(cmp.Or(spec.Workdir, b.workdir), account.home)), account: account}
	// The final dot makes a file fail as "not a directory".
	if err := syscall.Access(c.dir+"/.", 0); err != nil {
		return command{}, fmt.Errorf("cannot enter the working directory %q: %w", c.dir, err)
	}

	defaults := []string{"PATH=" + defaultPath, "HOME=" + account.home}
	if account.name != "" {
		defaults = append(defaults, "USER="+account.name)
	}
	if b.hostname != "" {
		defaults = append(defaults, "HOSTNAME="+b.hostname)
	}
	if spec.Terminal != nil {
		defaults = append(defaults, "TERM="+defaultTerm)
	}
	env := make(map[string]string)
	for _, entry := range slices.Concat(defaults, b.env, spec.Env) {
		name, value, _ := strings.Cut(entry, "=")
		env[name] = value
	}
	for name, value := range env {
		c.env = append(c.env, name+"="+value)
	}
	slices.Sort(c.env)

	if c.path, err = lookPath(spec.Argv[0], env["PATH"], c.dir); err != nil {
		return command{}, fmt.Errorf("cannot run %q: %w", spec.Argv[0], err)
	}
	return c, nil
}

// lookPath is exec.LookPath for another process's PATH and working directory.
func lookPath(name, searchPath, workdir string) (string, error) {
	failure := fmt.Errorf("%w in PATH (%s)", errNotFound, searchPath)
	dirs := filepath.SplitList(searchPath)
	if strings.Contains(name, "/") {
		failure, dirs = errNotFound, []string{""}
	}
	for _, dir := range dirs {
		path := name
		if dir != "" {
			path = dir + "/" + name
		}
		if !filepath.IsAbs(path) {
			path = workdir + "/" + path
		}
		info, err := os.Stat(path)
		switch {
		case err != nil:
		case info.Mode().IsRegular() && info.Mode()&0o111 != 0:
			return path, nil
		case !info.IsDir() || dir == "":
			failure = fmt.Errorf("%s is not an executable file", path)
		}
	}
	return "", failure
}

// explainExec words the failure to execute a file that exists.
func (c command) explainExec(err error) error {
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("cannot run %q: %w: its interpreter or loader is missing", c.argv[0], errNotFound)
	case errors.Is(err, syscall.ENOEXEC):
		return fmt.Errorf("cannot run %q: %w: it is for another architecture, or a script without a #! line", c.argv[0], err)
	default:
		return fmt.Errorf("cannot run %q as uid %d in %q: %w", c.argv[0], c.account.uid, c.dir, err)
	}
}
