package image

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"
	"time"
)

const (
	whiteoutPrefix = ".wh."
	opaqueWhiteout = ".wh..wh..opq"

	// maxSymlinks is how many links Linux follows in one path.
	maxSymlinks = 40
)

// impliedDirectory stands for a parent that no layer has an entry for.
var impliedDirectory = &attributes{kind: tar.TypeDir, mode: 0o755, modified: time.Unix(0, 0)}

// tree is the file system that the layers so far add up to, without the files' content.
type tree struct {
	root              *node
	entries, metadata budget
}

// node is one name in the tree. Hard links are nodes with the same origin, so a file lives on
// under its other names when the one that it came with is deleted or replaced.
type node struct {
	parent    *node
	name      string
	pathBytes int
	children  map[string]*node

	origin     origin
	attributes *attributes
}

func newTree(l limits) *tree {
	return &tree{
		root:     &node{attributes: impliedDirectory},
		entries:  budget{limit: l.entries, unit: "entries"},
		metadata: budget{limit: l.metadataBytes, unit: "bytes of names and extended attributes"},
	}
}

// apply puts a layer on top. Its whiteouts go first, wherever they stand in it, because they
// hide only what lower layers made.
func (t *tree) apply(ctx context.Context, l *layer, unpacked *budget) error {
	var additions []*entry
	err := l.scan(ctx, unpacked, func(e *entry, _ io.Reader) error {
		if dir, name := path.Split(e.path); strings.HasPrefix(name, whiteoutPrefix) {
			t.hide(dir, name)
		} else if name != "" { // as in other runtimes, an image cannot change the root's own attributes
			additions = append(additions, e)
		}
		return cmp.Or(t.entries.spend(1), t.metadata.spend(e.metadataBytes()))
	})
	if err != nil {
		return err
	}
	for _, e := range additions {
		if err := cmp.Or(ctx.Err(), t.add(e)); err != nil {
			return fmt.Errorf("%.256q: %w", e.path, err)
		}
	}
	return nil
}

// hide applies a whiteout. It follows no symlink: a layer that turns one into a directory marks
// that directory opaque, and must not empty the link's target.
func (t *tree) hide(dir, whiteout string) {
	at := t.root
	for name := range strings.FieldsFuncSeq(dir, func(r rune) bool { return r == '/' }) {
		if at = at.children[name]; at == nil {
			return
		}
	}
	if whiteout == opaqueWhiteout {
		at.children = nil
	} else {
		delete(at.children, strings.TrimPrefix(whiteout, whiteoutPrefix))
	}
}

func (t *tree) add(e *entry) error {
	added := &node{origin: e.origin, attributes: e.attributes}
	if e.attributes.kind == tar.TypeLink {
		target, err := t.linkTarget(e.attributes.target)
		if err != nil {
			return err
		}
		added.origin, added.attributes = target.origin, target.attributes
	}
	dir, name := path.Split(e.path)
	parent, err := t.directory(dir)
	if err != nil {
		return err
	}
	if existing := parent.children[name]; existing != nil && existing.isDir() && added.isDir() {
		existing.attributes = added.attributes
		return nil
	}
	return parent.adopt(name, added)
}

func (t *tree) linkTarget(target string) (*node, error) {
	dir, name := path.Split(path.Clean("/" + target))
	parent, err := t.directory(dir)
	if err != nil {
		return nil, err
	}
	found := parent.children[name]
	if found == nil || found.isDir() {
		return nil, fmt.Errorf("it is a hard link to %.256q, which is missing or a directory", target)
	}
	return found, nil
}

// directory finds or makes a directory. It follows symlinks as a process inside the image would,
// so that an entry for lib/x lands in usr/lib.
func (t *tree) directory(dir string) (*node, error) {
	at, symlinks := t.root, 0
	for dir != "" {
		var name string
		name, dir, _ = strings.Cut(dir, "/")
		switch child := at.children[name]; {
		case name == "" || name == ".":
		case name == "..":
			at = cmp.Or(at.parent, t.root)
		case child == nil:
			child = &node{attributes: impliedDirectory}
			name = strings.Clone(name)
			if err := cmp.Or(t.entries.spend(1), t.metadata.spend(int64(len(name))), at.adopt(name, child)); err != nil {
				return nil, err
			}
			at = child
		case child.isDir():
			at = child
		case child.attributes.kind == tar.TypeSymlink:
			if symlinks++; symlinks > maxSymlinks {
				return nil, errors.New("too many levels of symbolic links")
			}
			if path.IsAbs(child.attributes.target) {
				at = t.root
			}
			dir = child.attributes.target + "/" + dir
		default:
			return nil, fmt.Errorf("%.256q is not a directory", "/"+child.path())
		}
	}
	return at, nil
}

// adopt gives child a name in n, in place of whatever had it.
func (n *node) adopt(name string, child *node) error {
	child.parent, child.name, child.pathBytes = n, name, n.pathBytes+len("/")+len(name)
	if len(name) > maxNameBytes || child.pathBytes > maxPathBytes {
		return fmt.Errorf("a name may have %d bytes, and a path %d", maxNameBytes, maxPathBytes)
	}
	if n.children == nil {
		n.children = map[string]*node{}
	}
	n.children[name] = child
	return nil
}

func (n *node) isDir() bool { return n.attributes.kind == tar.TypeDir }

// path is relative to the root.
func (n *node) path() string {
	var names []string
	for ; n.parent != nil; n = n.parent {
		names = append(names, n.name)
	}
	slices.Reverse(names)
	return strings.Join(names, "/")
}

func (n *node) sortedChildren() []*node {
	return slices.SortedFunc(maps.Values(n.children), func(a, b *node) int { return cmp.Compare(a.name, b.name) })
}
