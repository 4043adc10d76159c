// Compat holds the module's importable packages to what the last release offered, with apidiff.
//
// A baseline is a package's exported declarations as Go source with no bodies. Unlike the compiler's
// export data, that can be reviewed, names no path, and needs no particular toolchain to read.
package main

import (
	"errors"
	"flag"
	"fmt"
	"go/types"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/exp/apidiff"
)

const baselineSuffix = ".go.txt"

func main() {
	dir := flag.String("baseline", "internal/compat/baseline", "the `directory` of the baselines")
	renew := flag.Bool("renew", false, "make the baselines what the packages offer now")
	flag.Parse()
	if err := run(*dir, *renew); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(dir string, renew bool) error {
	m, err := loadModule()
	if err != nil {
		return err
	}
	stored, err := filepath.Glob(filepath.Join(dir, "*"+baselineSuffix))
	if err != nil {
		return err
	}
	unclaimed := map[string]bool{}
	for _, path := range stored {
		unclaimed[path] = true
	}
	var faults []error
	for _, pkg := range m.public {
		path := filepath.Join(dir, strings.ReplaceAll(strings.TrimPrefix(pkg.Path(), m.path+"/"), "/", "-")+baselineSuffix)
		offered, err := declarations(pkg, m.importer)
		switch {
		case err != nil:
		case renew:
			err = os.WriteFile(path, offered, 0o644)
		case unclaimed[path]:
			err = checkAgainst(path, pkg, m.importer)
		}
		faults = append(faults, err)
		delete(unclaimed, path)
	}
	for path := range unclaimed {
		faults = append(faults, fmt.Errorf("the package of %s is gone; put it back", path))
	}
	if len(stored) == 0 && !renew {
		faults = append(faults, fmt.Errorf("there is no baseline in %s; run this from the root of the checkout", dir))
	}
	return errors.Join(faults...)
}

func checkAgainst(path string, pkg *types.Package, importer types.Importer) error {
	source, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return compare(source, pkg, importer)
}

// compare fails if a program that was written against the baseline may not compile against pkg.
func compare(baseline []byte, pkg *types.Package, importer types.Importer) error {
	released, err := typeCheck(pkg.Path(), baseline, importer)
	if err != nil {
		return fmt.Errorf("the baseline of %s no longer compiles: %w", pkg.Path(), err)
	}
	var breaks []string
	for _, change := range apidiff.Changes(released, pkg).Changes {
		if !change.Compatible {
			breaks = append(breaks, change.Message)
		}
	}
	if len(breaks) > 0 {
		return fmt.Errorf("%s breaks programs that use the last release; see docs/compatibility.md:\n\t%s", pkg.Path(), strings.Join(breaks, "\n\t"))
	}
	return nil
}
