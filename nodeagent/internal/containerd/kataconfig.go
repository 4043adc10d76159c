package containerd

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2"
)

// minHealthCheckTimeout is the shortest limit on a pause that a node accepts from runtime-rs.
const minHealthCheckTimeout = 30 * 24 * time.Hour

// The tables that hold the settings.
const (
	qemuTable    = "hypervisor.qemu"
	runtimeTable = "runtime"
	agentTable   = "agent.kata"
)

// settings is a configuration by dotted path, such as "runtime.sandbox_cgroup_only".
type settings map[string]any

// A rule is what one setting must be.
type rule struct {
	table, key string
	want       string // in TOML
	holds      func(value any) bool
	otherwise  string
}

// CheckKataConfig reads the configuration as the shim does, with its drop-ins. It returns an error
// for each setting that would break one of a node's promises.
func CheckKataConfig(k Kata) []error {
	s, dropIns, err := readSettings(k.Config)
	if err != nil {
		return []error{fmt.Errorf("cannot read Kata's configuration: %w", err)}
	}
	if err := s.checkKind(k); err != nil {
		return []error{err}
	}
	var errs []error
	for _, r := range s.rules(k.Rust) {
		if !r.holds(s[r.table+"."+r.key]) {
			errs = append(errs, fmt.Errorf("set %s = %s under [%s] in a file in %s, or %s", r.key, r.want, r.table, dropIns, r.otherwise))
		}
	}
	return errs
}

// GuestImage returns the file that all guests boot from, or "" if they are given copies of an initrd.
func (k Kata) GuestImage() (string, error) {
	s, _, err := readSettings(k.Config)
	image, _ := s[qemuTable+".image"].(string)
	return image, err
}

// checkKind admits only QEMU. Dragonball runs inside the shim and cannot be frozen apart from it,
// and the Go shim gives up on a frozen Cloud Hypervisor after ten seconds.
func (s settings) checkKind(k Kata) error {
	chosen, forRust := s[runtimeTable+".hypervisor_name"]
	if forRust != k.Rust {
		return fmt.Errorf("%s is not a configuration for the shim %s; runtime-rs and the Go shim each have their own", k.Config, k.Shim)
	}
	usesQEMU := chosen == "qemu"
	if !k.Rust {
		// The Go shim has no such setting, and takes whichever hypervisor has a table.
		usesQEMU = !slices.ContainsFunc(slices.Collect(maps.Keys(s)), func(path string) bool {
			return strings.HasPrefix(path, "hypervisor.") && !strings.HasPrefix(path, qemuTable+".")
		})
	}
	if !usesQEMU {
		return fmt.Errorf("%s is not for QEMU, the only hypervisor known to survive a pause; use Kata's QEMU configuration", k.Config)
	}
	return nil
}

func (s settings) rules(rust bool) []rule {
	const (
		sharedMemory = "tenants share memory pages"
		wrongSize    = "a VM may not have the size that was asked for"
	)
	rules := []rule{
		{qemuTable, "enable_annotations", `["^default_vcpus$", "^default_memory$"]`, allowsSizing, wrongSize},
		{runtimeTable, "static_sandbox_resource_mgmt", "true", is(true), wrongSize},
		{qemuTable, "default_maxvcpus", "0", unset, wrongSize},
		{qemuTable, "default_maxmemory", "0", unset, wrongSize},
		{runtimeTable, "sandbox_cgroup_only", "true", is(true), "the VMM runs outside its session's cores"},
		{qemuTable, "enable_hugepages", "false", unset, "a guest's memory escapes its session's limit"},
		{qemuTable, "enable_guest_swap", "false", unset, "a guest's memory is written to the host's disk"},
		{qemuTable, "guest_memory_dump_path", `""`, unset, "a guest can fill the host's disk by crashing"},
		{qemuTable, "shared_fs", `"virtio-fs"`, is("virtio-fs"), "a guest cannot reach its root file system"},
		{qemuTable, "virtio_fs_cache_size", "0", unset, "the host's page cache is mapped into guests"},
		{qemuTable, "virtio_fs_extra_args", `["--thread-pool-size=1"]`, keepsSandbox, "virtiofsd runs without its sandbox"},
		{qemuTable, "rootless", "false", unset, "each destroyed VM leaves a user account behind"},
		{runtimeTable, "sandbox_bind_mounts", "[]", unset, "every tenant sees those host directories"},
	}
	// Only an image is mapped into the guest. An initrd is copied.
	hasImage := !unset(s[qemuTable+".image"])
	if rust {
		if hasImage {
			rules = append(rules, rule{qemuTable, "vm_rootfs_driver", `"virtio-blk-pci"`, isBlockDriver, sharedMemory})
		}
		return append(rules,
			rule{qemuTable + ".factory", "enable_template", "false", unset, sharedMemory},
			rule{agentTable, "health_check_request_timeout_ms", "4294967295", outlastsPauses, "the shim ends a session that is paused for longer"},
		)
	}
	if hasImage {
		rules = append(rules, rule{qemuTable, "disable_image_nvdimm", "true", is(true), sharedMemory})
	}
	return append(rules,
		rule{"factory", "enable_template", "false", unset, sharedMemory},
		rule{"factory", "vm_cache_number", "0", unset, "VMs are started outside their sessions' cores"},
	)
}

func is(want any) func(any) bool { return func(value any) bool { return value == want } }

func unset(value any) bool {
	if list, ok := value.([]any); ok {
		return len(list) == 0
	}
	return value == nil || value == false || value == "" || value == int64(0)
}

func isBlockDriver(value any) bool {
	driver, _ := value.(string)
	return strings.HasPrefix(driver, "virtio-blk")
}

func outlastsPauses(value any) bool {
	millis, _ := value.(int64)
	return millis >= minHealthCheckTimeout.Milliseconds()
}

// allowsSizing reads the list as Kata does, as regular expressions.
func allowsSizing(value any) bool {
	allows := func(name string) bool {
		return slices.ContainsFunc(texts(value), func(pattern string) bool {
			matched, _ := regexp.MatchString(pattern, name)
			return matched
		})
	}
	return allows("default_vcpus") && allows("default_memory")
}

var noSandbox = regexp.MustCompile(`sandbox[= ]none`)

func keepsSandbox(value any) bool { return !noSandbox.MatchString(strings.Join(texts(value), " ")) }

func texts(value any) []string {
	list, _ := value.([]any)
	all := make([]string, len(list))
	for i, element := range list {
		all[i] = fmt.Sprint(element)
	}
	return all
}

// readSettings also returns the directory of the drop-ins, which is beside the target of a symlink.
func readSettings(path string) (s settings, dropIns string, err error) {
	if path, err = filepath.EvalSymlinks(path); err != nil {
		return nil, "", err
	}
	dropIns = filepath.Join(filepath.Dir(path), "config.d")
	entries, err := os.ReadDir(dropIns)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, "", err
	}
	files := []string{path}
	for _, entry := range entries {
		files = append(files, filepath.Join(dropIns, entry.Name()))
	}
	s = settings{}
	for _, file := range files {
		text, err := os.ReadFile(file)
		if err != nil {
			return nil, "", err
		}
		var table map[string]any
		if err := toml.Unmarshal(text, &table); err != nil {
			return nil, "", fmt.Errorf("%s: %w", file, err)
		}
		s.merge("", table)
	}
	return s, dropIns, nil
}

func (s settings) merge(prefix string, table map[string]any) {
	for key, value := range table {
		if inner, ok := value.(map[string]any); ok {
			s.merge(prefix+key+".", inner)
		} else {
			s[prefix+key] = value
		}
	}
}
