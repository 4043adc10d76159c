package microvm

import (
	"bytes"
	"crypto/sha256"
	"debug/elf"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/microvm/bootspec"
)

const initramfsPrefix = "initramfs-"

// openInitramfs returns the archive of the guest binary and the modules. It is kept in cacheDir
// under the hash of its content, and replaces those of other versions.
func openInitramfs(cacheDir, guestBinary, moduleDir string) (*os.File, error) {
	guest, err := readGuest(guestBinary)
	if err != nil {
		return nil, err
	}
	modules, err := usableModules(moduleDir)
	if err != nil {
		return nil, err
	}
	var archive cpio
	archive.add("init", unix.S_IFREG|0o755, guest)
	archive.add(bootspec.ModuleDir, unix.S_IFDIR|0o755, nil)
	for i, m := range modules {
		archive.add(fmt.Sprintf("%s/%03d-%s.ko", bootspec.ModuleDir, i, m.name), unix.S_IFREG|0o644, m.data)
	}
	content := archive.finish()

	name := fmt.Sprintf("%s%x", initramfsPrefix, sha256.Sum256(content))
	path := filepath.Join(cacheDir, name)
	if cached, err := os.ReadFile(path); err != nil || !bytes.Equal(cached, content) {
		// VMMs reopen it as their own user.
		if err := replaceFile(path, content, 0o444); err != nil {
			return nil, err
		}
	}
	entries, _ := os.ReadDir(cacheDir)
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), initramfsPrefix) && entry.Name() != name {
			_ = os.Remove(filepath.Join(cacheDir, entry.Name())) // The next start tries again.
		}
	}
	return os.Open(path)
}

func replaceFile(path string, content []byte, mode os.FileMode) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	partial := path + ".partial"
	if err := errors.Join(os.WriteFile(partial, content, 0o600), os.Chmod(partial, mode)); err != nil {
		return err
	}
	return os.Rename(partial, path)
}

// readGuest refuses what the guest kernel would answer only with a panic.
func readGuest(path string) ([]byte, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("bulkhead-guest is missing (%w); run `make setup` and `make build`", err)
	}
	program, err := elf.NewFile(bytes.NewReader(data))
	if err != nil || program.Machine != elf.EM_X86_64 ||
		slices.ContainsFunc(program.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return nil, fmt.Errorf("%s is not a static amd64 program; run `make build`, or build it with CGO_ENABLED=0", path)
	}
	return data, nil
}

type module struct {
	name    string
	depends []string
	data    []byte
}

func usableModules(dir string) ([]module, error) {
	modules, err := readModules(dir)
	if err != nil {
		return nil, fmt.Errorf("the guest kernel's modules are unusable (%w); remove %s and run `make setup`", err, filepath.Dir(dir))
	}
	return modules, nil
}

// readModules returns the modules in dir, each after those it depends on.
func readModules(dir string) ([]module, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	modules := map[string]module{}
	for _, entry := range entries {
		m, err := readModule(filepath.Join(dir, entry.Name()))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", entry.Name(), err)
		}
		modules[m.name] = m
	}
	return loadOrder(modules)
}

func readModule(path string) (m module, err error) {
	if m.data, err = os.ReadFile(path); err != nil {
		return m, err
	}
	object, err := elf.NewFile(bytes.NewReader(m.data))
	if err != nil {
		return m, err
	}
	section := object.Section(".modinfo")
	if section == nil {
		return m, errors.New("not a kernel module")
	}
	info, err := section.Data()
	// The kernel takes dashes and underscores in module names to be the same.
	for field := range strings.SplitSeq(strings.ReplaceAll(string(info), "-", "_"), "\x00") {
		switch key, value, _ := strings.Cut(field, "="); {
		case key == "name":
			m.name = value
		case key == "depends" && value != "":
			m.depends = strings.Split(value, ",")
		}
	}
	return m, err
}

func loadOrder(modules map[string]module) ([]module, error) {
	var order []module
	loaded := map[string]bool{}
	waits := func(name string) bool {
		return slices.ContainsFunc(modules[name].depends, func(dependency string) bool { return !loaded[dependency] })
	}
	for pending := slices.Sorted(maps.Keys(modules)); len(pending) > 0; {
		next := slices.IndexFunc(pending, func(name string) bool { return !waits(name) })
		if next < 0 {
			return nil, fmt.Errorf("not all dependencies of %s are there", strings.Join(pending, ", "))
		}
		order = append(order, modules[pending[next]])
		loaded[pending[next]] = true
		pending = slices.Delete(pending, next, next+1)
	}
	return order, nil
}

// cpio writes the "newc" format. It is left uncompressed, as an emulated guest is slow to inflate it.
type cpio struct {
	buffer bytes.Buffer
	inode  int
}

func (c *cpio) add(name string, mode int, data []byte) {
	c.inode++
	c.buffer.WriteString("070701")
	// inode, mode, uid, gid, links, time, size, four device numbers, name size, checksum
	for _, field := range []int{c.inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0} {
		fmt.Fprintf(&c.buffer, "%08x", field)
	}
	for _, part := range [][]byte{[]byte(name + "\x00"), data} {
		c.buffer.Write(part)
		for c.buffer.Len()%4 != 0 {
			c.buffer.WriteByte(0)
		}
	}
}

func (c *cpio) finish() []byte {
	c.add("TRAILER!!!", 0, nil)
	return c.buffer.Bytes()
}
