package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// release returns the files that `make dist` has made.
func release(t *testing.T) []string {
	t.Helper()
	dir := os.Getenv("BULKHEAD_DIST")
	if dir == "" {
		t.Skip("this needs the packages and takes minutes; `make test-dist` runs it")
	}
	files, err := filepath.Glob(filepath.Join(dir, "*"))
	check(t, err)
	return files
}

// bareDebian boots a machine that has neither the checkout nor anything that Bulkhead needs, and logs in as root.
func bareDebian(t *testing.T, shared ...string) *terminal {
	t.Helper()
	room := newRoom(t)
	base := filepath.Join(room.dir, "debian")
	check(t, os.Mkdir(base, 0o755))
	check(t, exec.Command("tar", "-xf", testkit.RepoPath(t, ".cache", "debian-tools.tar"), "-C", base).Run())
	root := room.boot("bare", machineConfig{base: base, shared: shared, online: true}).login("root")
	root.patience = 20 * time.Minute // For apt and the compiler.
	// It says yes to apt, takes only what is depended on, and lets no package start a service.
	root.do(`test ! -e /usr/bin/qemu-system-x86_64
echo 'APT::Get::Assume-Yes "true"; APT::Install-Recommends "false";' >/etc/apt/apt.conf.d/90test
printf '#!/bin/sh\nexit 101\n' | install /dev/stdin /usr/sbin/policy-rc.d
echo force-unsafe-io >/etc/dpkg/dpkg.cfg.d/test
apt-get update`)
	return root
}

// install follows a section of docs/install.md.
func (term *terminal) install(section string) {
	term.t.Helper()
	blocks := readPage(term.t, "install.md")
	at := slices.IndexFunc(blocks, func(b block) bool { return b.name == section+" 1" })
	if at < 0 {
		term.t.Fatalf("docs/install.md has no commands under %q", section)
	}
	term.follow(blocks[at])
}

// checkInstalled looks for each path in the table of docs/install.md, and then follows the tutorial.
func (term *terminal) checkInstalled(prefix, version string) {
	t := term.t
	t.Helper()
	paths := regexp.MustCompile("`((?:bin|lib|share)/[^`]+)`").FindAllStringSubmatch(term.read(testkit.RepoPath(t, "docs", "install.md")), -1)
	if len(paths) == 0 {
		t.Fatal("docs/install.md lists no files")
	}
	equal(t, "version", strings.Fields(term.do("bulkhead version"))[1], version)
	term.do("grep -q '^ExecStart=\"" + prefix + "/bin/bulkhead\" ' " + prefix + "/lib/systemd/system/bulkhead-node.service")
	term.followTutorial()
	for _, path := range paths {
		term.do("ls -L " + prefix + "/" + path[1])
	}
}

func versionOf(t *testing.T, files []string) string {
	t.Helper()
	deb := files[slices.IndexFunc(files, func(file string) bool { return strings.HasSuffix(file, ".deb") })]
	return strings.Split(filepath.Base(deb), "_")[1]
}

func TestDistTarball(t *testing.T) {
	files := release(t)
	root := bareDebian(t)
	root.copyIn("/home/root", files...)
	root.install("From the tarball")
	root.checkInstalled("/usr/local", versionOf(t, files))
}

func TestDistDeb(t *testing.T) {
	files := release(t)
	root := bareDebian(t)
	root.copyIn("/home/root", files...)
	root.install("From the .deb")
	equal(t, "what it enabled", root.do("find /etc -name '*bulkhead*'"), "")

	// Its guests boot the kernel that the host gets. Nothing here boots the host, so it needs no initramfs.
	root.do("INITRD=No apt-get install linux-image-amd64")
	root.do(`grep "linux-image-$(basename /lib/modules/*) " /usr/lib/bulkhead/kernel/source`)
	root.checkInstalled("/usr", versionOf(t, files))
	equal(t, "files that differ from the package's", root.do("dpkg --verify bulkhead"), "")

	const data = "find /etc/bulkhead /var/lib/bulkhead/ /var/lib/bulkhead-dev/ -type f -exec sha256sum {} + | sort"
	root.do("mkdir /etc/bulkhead; cp /usr/share/bulkhead/server.env /etc/bulkhead; cp -R /var/lib/bulkhead-dev/server-1 /var/lib/bulkhead/server")
	before := root.do(data)
	root.do("dpkg --purge bulkhead")
	equal(t, "the data after a purge", root.do(data), before)
	equal(t, "what a purge left", root.do("find /usr -name '*bulkhead*'"), "")
}

// It installs what is committed, with this host's Go and its caches.
func TestDistMakeInstall(t *testing.T) {
	release(t)
	goEnv, err := exec.Command("go", "env", "GOROOT", "GOCACHE", "GOMODCACHE").Output()
	check(t, err)
	dirs := strings.Split(strings.TrimSpace(string(goEnv)), "\n")
	root := bareDebian(t, dirs...)
	root.outside("git", "clone", "--quiet", "--no-hardlinks", testkit.RepoPath(t), filepath.Join(root.dir, "clone"))
	root.do(fmt.Sprintf("apt-get install make; cd $SITE/clone; export PATH=$PATH:%q/bin GOCACHE=%q GOMODCACHE=%q", dirs[0], dirs[1], dirs[2]))
	version := strings.TrimSpace(root.do("scripts/version"))
	root.install("From a clone")
	root.do("cd; rm -r $SITE/clone")
	root.checkInstalled("/usr/local", version)
}

// The three hosts are machines on one bridge, in network namespaces with no way out, and have the tarball
// installed. testdata/machine/bin/systemctl stands in for systemd, and runs the installed units' ExecStart
// lines as their users. QEMU's emulation stands in for KVM, and a copy for scp. Both nodes use the same cores.
func TestDistThreeHostGuide(t *testing.T) {
	files := release(t)
	microVM(t)
	room := newRoom(t)
	bridge := room.boot("switch", machineConfig{base: "/"})
	bridge.ip("link", "add", "name", "switch", "up", "type", "bridge")
	hosts := map[string]*terminal{}
	for i := 1; i <= 3; i++ {
		m := room.boot(fmt.Sprint("host-", i), machineConfig{base: "/"})
		bridge.ip("link", "add", "name", m.name, "up", "master", "switch", "type", "veth", "peer", "name", "eth0", "netns", strconv.Itoa(m.pid))
		m.ip("address", "add", fmt.Sprintf("203.0.113.%d/24", i), "dev", "eth0")
		m.ip("link", "set", "eth0", "up")
		m.copyIn("/home/root", files...)
		m.copyIn("/usr/local/lib", testkit.RepoPath(t, "lib", "bulkhead"))
		hosts[m.name] = m.login("root")
		hosts[m.name].do(`for i in 1 2 3; do echo 203.0.113.$i host-$i; done >>/etc/hosts
tar -xf bulkhead-*-linux-amd64.tar.gz -C /usr/local --strip-components=1`)
	}

	for _, b := range readPage(t, "deployment.md") {
		where, script, _ := strings.Cut(b.script, "\n")
		names := regexp.MustCompile(`host-\d`).FindAllString(where, -1)
		if !strings.HasPrefix(where, "# On ") || len(names) == 0 {
			t.Fatalf("%s does not say on which hosts it runs", b.name)
		}
		for _, name := range names {
			if script == "poweroff -f\n" {
				hosts[name].powerOff()
			} else {
				hosts[name].follow(b)
			}
		}
	}
}
