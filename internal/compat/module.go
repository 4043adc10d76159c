package main

import (
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
)

// module is the one in the working directory, as the compiler sees it.
type module struct {
	path string
	// public leaves out the code that is generated from protobuf, which `buf breaking` guards.
	public   []*types.Package
	importer types.Importer
}

func isInternal(path string) bool { return slices.Contains(strings.Split(path, "/"), "internal") }

func loadModule() (*module, error) {
	all, err := goList("-f", `{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}} {{.Module.Path}}{{end}}`, "./...")
	if err != nil {
		return nil, err
	}
	m, paths := &module{}, []string{}
	for path, module := range all {
		if m.path = module; !isInternal(path) && !strings.HasPrefix(path, module+"/api/bulkhead/") {
			paths = append(paths, path)
		}
	}
	slices.Sort(paths)
	exports, err := goList(append([]string{"-export", "-deps", "-f", "{{.ImportPath}} {{.Export}}"}, paths...)...)
	if err != nil {
		return nil, err
	}
	m.importer = importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })
	for _, path := range paths {
		pkg, err := m.importer.Import(path)
		if err != nil {
			return nil, err
		}
		m.public = append(m.public, pkg)
	}
	return m, nil
}

// goList maps the first word of each line to the rest.
func goList(args ...string) (map[string]string, error) {
	list := exec.Command("go", append([]string{"list"}, args...)...)
	list.Stderr = os.Stderr
	output, err := list.Output()
	if err != nil {
		return nil, fmt.Errorf("cannot list the packages: %w", err)
	}
	lines := map[string]string{}
	for line := range strings.Lines(string(output)) {
		first, rest, _ := strings.Cut(strings.TrimSpace(line), " ")
		lines[first] = rest
	}
	return lines, nil
}
