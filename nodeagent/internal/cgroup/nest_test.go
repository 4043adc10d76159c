package cgroup

import (
	"os"
	"path/filepath"
	"strconv"
	"testing"
)

func TestNestedProcessesFreezeAndAwakeOnesDoNot(t *testing.T) {
	eachVersion(t, func(t *testing.T, tree *Tree) {
		g := makeGroup(t, tree, "a")
		vmm, shim := start(t, g, "count"), start(t, g, "count")
		pids, err := g.Pids()
		must(t, err)
		nested, err := g.Nest("sandbox")
		must(t, err)
		for _, mount := range tree.hierarchies() {
			for _, pid := range pids {
				must(t, write(filepath.Join(mount, nested), "cgroup.procs", strconv.Itoa(pid)))
			}
		}

		must(t, g.Freeze(t.Context()))
		count := vmm.count.Load()
		must(t, g.KeepAwake(shim.pid))
		shim.progress(t)
		letOthersRun(t, tree)
		if now := vmm.count.Load(); now != count {
			t.Errorf("the nested process counted from %d to %d while frozen", count, now)
		}

		must(t, g.Destroy(t.Context()))
		vmm.awaitKilled(t)
		shim.awaitKilled(t)
	})
}

func TestDestroyClearsHierarchiesThatOnlyARuntimeUses(t *testing.T) {
	tree := openTree(t)
	if len(tree.others) == 0 {
		tree.others = []string{t.TempDir()} // Where the host has only one, a plain directory stands in.
	}
	stray := filepath.Join(tree.others[0], tree.name)
	must(t, os.MkdirAll(filepath.Join(stray, "a", childName, "sandbox"), 0o755))
	wantGroups(t, tree, "a")
	must(t, tree.Group("a").Destroy(t.Context()))
	must(t, tree.Remove())
	if _, err := os.Stat(stray); err == nil {
		t.Errorf("%s is left", stray)
	}
}
