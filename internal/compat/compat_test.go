package main

import (
	"fmt"
	"go/types"
	"strings"
	"testing"
)

const released = `package p
import "example.test/m/internal/hidden"
const Limit = 8
type Config struct { Name string; secret hidden.Key }
type Store struct { all []int }
func (s *Store) Get(name string) (int, error)
func (s *Store) drop()
func Open(Config) *Store
`

type hiddenImporter struct{}

func (i hiddenImporter) Import(path string) (*types.Package, error) {
	return typeCheck(path, []byte("package hidden; type Key int"), i)
}

func TestOnlyAdditionsPass(t *testing.T) {
	load := func(source string) *types.Package {
		pkg, err := typeCheck("example.test/m/p", []byte(source), hiddenImporter{})
		if err != nil {
			t.Fatal(err)
		}
		return pkg
	}
	baseline, err := declarations(load(released), hiddenImporter{})
	if err != nil {
		t.Fatal(err)
	}
	for _, test := range []struct{ old, new, want string }{
		{"Name string;", "Name string; Size int;", "<nil>"},
		{"drop()", "Drop()", "<nil>"},
		{"all []int", "some map[int]int", "<nil>"},
		{"func Open", "func open", "Open: removed"},
		{"name string)", "name string, wait bool)", "Get: changed"},
		{"Limit = 8", "Limit = 4", "value changed"},
		{"Name string;", "Name string; tags []string;", "old is comparable, new is not"},
		{"secret hidden", "Secret hidden", "exports a type of example.test/m/internal/hidden"},
		{"const Limit", "type Key = hidden.Key; const Limit", "exports a type of"},
		{"const Limit", "type id int; func New() id; const Limit", "does not stand alone"},
	} {
		changed := load(strings.Replace(released, test.old, test.new, 1))
		_, err := declarations(changed, hiddenImporter{})
		if err == nil {
			err = compare(baseline, changed, hiddenImporter{})
		}
		if !strings.Contains(fmt.Sprint(err), test.want) {
			t.Errorf("with %q: got %v, want %s", test.new, err, test.want)
		}
	}
}
