package service

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/bulkhead-fleet/bulkhead/internal/archive"
)

// maxAccountFileBytes bounds how much is read of passwd and of group.
const maxAccountFileBytes = 4 << 20

// accounts reads passwd and group in dir at every lookup, since the workload may add users. Package
// os/user will not do: it gives no groups for a bare uid, and uses the C library where it can.
type accounts struct{ dir string }

type account struct {
	uid, gid uint32
	groups   []uint32
	name     string // empty if passwd does not have the uid
	home     string
}

// record is a line of passwd (name, password, uid, gid, comment, home) or of group (name, password,
// gid, members).
type record struct {
	id     uint32
	fields []string
}

// lookup resolves "user" or "user:group", each a name or a number, as container runtimes do: a number
// need not be listed, and naming a group drops the supplementary ones. No user means our own.
func (a accounts) lookup(spec string) (account, error) {
	user, group, _ := strings.Cut(spec, ":")
	found, err := a.lookupUser(cmp.Or(user, strconv.Itoa(os.Getuid())))
	if user == "" && found.name == "" {
		found.gid = uint32(os.Getgid())
	}
	if err == nil {
		err = a.addGroups(&found, group)
	}
	if err != nil {
		return account{}, fmt.Errorf("cannot run as user %q: %w", spec, err)
	}
	return found, nil
}

func (a accounts) lookupUser(user string) (account, error) {
	records, err := a.read("passwd", 6)
	if err != nil {
		return account{}, err
	}
	uid, numeric := parseID(user)
	if user == "root" { // Even in an image that has no passwd.
		uid, numeric = 0, true
	}
	for _, r := range records {
		gid, ok := parseID(r.fields[3])
		if ok && (numeric && r.id == uid || !numeric && r.fields[0] == user) {
			return account{uid: r.id, gid: gid, name: r.fields[0], home: cmp.Or(r.fields[5], "/")}, nil
		}
	}
	if !numeric {
		return account{}, fmt.Errorf("the image's /etc/passwd has no user %q", user)
	}
	return account{uid: uid, home: "/"}, nil
}

func (a accounts) addGroups(user *account, group string) error {
	records, err := a.read("group", 4)
	if err != nil {
		return err
	}
	if gid, numeric := parseID(group); numeric {
		user.gid = gid
	} else if group != "" {
		i := slices.IndexFunc(records, func(r record) bool { return r.fields[0] == group })
		if i < 0 {
			return fmt.Errorf("the image's /etc/group has no group %q", group)
		}
		user.gid = records[i].id
	}
	user.groups = []uint32{user.gid}
	if group != "" || user.name == "" {
		return nil
	}
	for _, r := range records {
		if r.id != user.gid && slices.Contains(strings.Split(r.fields[3], ","), user.name) {
			user.groups = append(user.groups, r.id)
		}
	}
	return nil
}

// read returns the well-formed records of a file, which may be missing.
func (a accounts) read(name string, minFields int) ([]record, error) {
	file, err := openPlain(filepath.Join(a.dir, name), os.O_RDONLY)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, maxAccountFileBytes+1))
	if err != nil {
		return nil, err
	}
	if len(content) > maxAccountFileBytes {
		return nil, fmt.Errorf("%s is over %d bytes", file.Name(), maxAccountFileBytes)
	}
	var records []record
	for line := range strings.Lines(string(content)) {
		fields := strings.Split(strings.TrimSpace(line), ":")
		if len(fields) < minFields || strings.HasPrefix(fields[0], "#") {
			continue
		}
		if id, ok := parseID(fields[2]); ok {
			records = append(records, record{id: id, fields: fields})
		}
	}
	return records, nil
}

// parseID refuses the largest number, which to the kernel means "leave it as it is".
func parseID(s string) (uint32, bool) {
	id, err := strconv.ParseUint(s, 10, 32)
	return uint32(id), err == nil && id != math.MaxUint32
}

func (a account) owner() *archive.Owner { return &archive.Owner{UID: int(a.uid), GID: int(a.gid)} }

// credential returns what a child must switch to, or nil if that is an unprivileged service's own user.
func (a account) credential() *syscall.Credential {
	if uid := os.Getuid(); uid != 0 && uid == int(a.uid) {
		return nil
	}
	return &syscall.Credential{Uid: a.uid, Gid: a.gid, Groups: a.groups}
}
