package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestChooseLayout(t *testing.T) {
	v1 := func(names ...string) (lines string) {
		for _, name := range names {
			lines += fmt.Sprintf("37 36 0:33 / /sys/fs/cgroup/%[1]s rw shared:9 - cgroup cgroup rw,%[1]s\n", name)
		}
		return lines
	}
	const (
		v2      = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
		hybrid  = "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
		foreign = "90 23 0:35 /x /srv/jail/cpuset rw - cgroup cgroup rw,cpuset\n"
		all     = "cpuset cpu io memory pids"
	)
	for name, c := range map[string]struct {
		mountinfo, offered string
		hierarchies        int
		err                string
	}{
		"v2":                    {mountinfo: v2, offered: all, hierarchies: 1},
		"v2 and an unneeded v1": {mountinfo: v2 + v1("net_cls") + foreign, offered: all, hierarchies: 1},
		"hybrid":                {mountinfo: hybrid + v1("cpuset", "memory", "pids", "cpu,cpuacct", "freezer"), hierarchies: 5},
		"v1 on shared mounts":   {mountinfo: v1("cpuset,cpuacct", "memory", "pids,freezer"), hierarchies: 3},
		"v2 without memory":     {mountinfo: v2, offered: "cpuset pids", err: "cgroup_enable=memory"},
		"v1 without freezer":    {mountinfo: hybrid + v1("cpuset", "memory", "pids", "cpuacct"), err: "mount it at /sys/fs/cgroup/freezer"},
		"nothing":               {mountinfo: "garbage\n", err: "mount -t cgroup2"},
	} {
		t.Run(name, func(t *testing.T) {
			got, err := chooseLayout(c.mountinfo, func(string) (string, error) { return c.offered, nil })
			if c.err != "" {
				wantError(t, err, c.err)
				return
			}
			must(t, err)
			if len(got.hierarchies()) != c.hierarchies || got.unified != (c.hierarchies == 1) {
				t.Errorf("got %+v, want %d hierarchies", got, c.hierarchies)
			}
		})
	}
}

func TestTreeOutlivesItsOpener(t *testing.T) {
	tree := openTree(t)
	limits := Limits{CPUs: allowedCPUs(t, 1)[:1]}
	w := start(t, create(t, tree, "b", limits), "idle")
	create(t, tree, "a", limits)

	again, err := Open(tree.name)
	must(t, err)
	wantGroups(t, again, "a", "b")
	if got, err := again.Group("b").Pids(); !slices.Equal(got, []int{w.pid}) {
		t.Errorf("got processes %v (%v), want %d", got, err, w.pid)
	}
	if repaired, err := again.Group("b").Confine(limits); repaired || err != nil {
		t.Errorf("opening the tree again disturbed a cpuset: repaired %t, error %v", repaired, err)
	}
}

func TestRemoveTakesOnlyAnEmptyTree(t *testing.T) {
	tree := openTree(t)
	g := makeGroup(t, tree, "a")
	wantError(t, tree.Remove(), "still holds")
	wantGroups(t, tree, "a")

	must(t, g.Destroy(t.Context()))
	must(t, tree.Remove())
	must(t, tree.Remove())
	wantGroups(t, tree)
	for _, c := range controllers {
		if _, err := os.Stat(tree.dir(c)); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%s remains: %v", tree.dir(c), err)
		}
	}
}

func TestCreateLeavesAnExistingGroupAlone(t *testing.T) {
	tree := openTree(t)
	w := start(t, makeGroup(t, tree, "a"), "count")
	if _, err := tree.Create("a", Limits{CPUs: allowedCPUs(t, 1)}); !errors.Is(err, fs.ErrExist) {
		t.Errorf("got %v, want fs.ErrExist", err)
	}
	w.progress(t)
	wantGroups(t, tree, "a")
}

func TestFailedCreateLeavesNothing(t *testing.T) {
	tree := openTree(t)
	cpu := allowedCPUs(t, 1)[0]
	for text, limits := range map[string]Limits{
		"name no CPUs": {},
		"negative":     {CPUs: []int{cpu}, MemoryBytes: -1},
		"cpuset.cpus":  {CPUs: []int{cpu, 8000}},
		"cpuset.mems":  {CPUs: []int{cpu}, NUMANodes: []int{1000}},
		"pids.max":     {CPUs: []int{cpu}, Pids: 1 << 40},
	} {
		_, err := tree.Create("a", limits)
		wantError(t, err, text)
		wantGroups(t, tree)
	}
}

func TestBadNamesReachNoOtherGroup(t *testing.T) {
	tree := openTree(t)
	w := start(t, makeGroup(t, tree, "a"), "count")
	for _, id := range []string{"", ".", "a/vm", "a/../a", "a\n"} {
		_, err := tree.Create(id, Limits{CPUs: allowedCPUs(t, 1)})
		wantError(t, err, "not a valid name")
		wantError(t, tree.Group(id).Destroy(t.Context()), "not a valid name")
	}
	wantError(t, checkName(".."), "not a valid name")
	_, err := Open(tree.name + "/a")
	wantError(t, err, "not a valid name")
	w.progress(t)
}

func TestMissingGroup(t *testing.T) {
	eachVersion(t, func(t *testing.T, tree *Tree) {
		g := tree.Group("absent")
		for name, err := range map[string]error{
			"Add":     g.Add(os.Getpid()),
			"Freeze":  g.Freeze(t.Context()),
			"Thaw":    g.Thaw(),
			"Kill":    g.Kill(),
			"Frozen":  errorOf(g.Frozen()),
			"Pids":    errorOf(g.Pids()),
			"CPUTime": errorOf(g.CPUTime()),
			"Confine": errorOf(g.Confine(Limits{CPUs: []int{0}})),
		} {
			if !errors.Is(err, fs.ErrNotExist) {
				t.Errorf("%s: got %v, want fs.ErrNotExist", name, err)
			}
		}
		must(t, g.Destroy(t.Context()))
	})
}

func errorOf[T any](_ T, err error) error { return err }

func TestHalfMadeGroupsAreFoundAndDestroyed(t *testing.T) {
	tree := openTree(t)
	for _, mount := range tree.hierarchies() {
		for _, made := range []string{"a", "a/" + childName} {
			must(t, os.MkdirAll(filepath.Join(mount, tree.name, made), 0o755))
			wantGroups(t, tree, "a")
			must(t, tree.Group("a").Destroy(t.Context()))
			wantGroups(t, tree)
		}
	}
}
