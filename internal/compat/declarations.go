package main

import (
	"bytes"
	"fmt"
	"go/ast"
	"go/format"
	"go/parser"
	"go/token"
	"go/types"
	"maps"
	"slices"
	"strings"

	"golang.org/x/exp/apidiff"
)

// declarations returns pkg's baseline. It fails if anything that pkg exports has a type that other modules cannot name.
func declarations(pkg *types.Package, importer types.Importer) ([]byte, error) {
	p := &printer{pkg: pkg, imports: map[string]bool{}}
	for _, name := range pkg.Scope().Names() {
		if object := pkg.Scope().Lookup(name); object.Exported() {
			p.declare(object)
		}
	}
	source := fmt.Appendf(nil, "// Written by `make baseline`.\n\npackage %s\n\n", pkg.Name())
	for _, path := range slices.Sorted(maps.Keys(p.imports)) {
		if isInternal(path) {
			return nil, fmt.Errorf("%s exports a type of %s; declare one of its own", pkg.Path(), path)
		}
		source = fmt.Appendf(source, "import %q\n", path)
	}
	source, err := format.Source(append(source, p.Bytes()...))
	if err != nil {
		return nil, err
	}
	// Whatever this file fails to spell out would go unguarded.
	described, err := typeCheck(pkg.Path(), source, importer)
	if err != nil {
		return nil, fmt.Errorf("what %s exports does not stand alone: %w", pkg.Path(), err)
	}
	if lost := apidiff.Changes(described, pkg); len(lost.Changes) > 0 {
		return nil, fmt.Errorf("a baseline cannot describe all of %s; teach internal/compat about this:\n%s", pkg.Path(), lost)
	}
	return source, nil
}

func typeCheck(path string, source []byte, importer types.Importer) (*types.Package, error) {
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, "baseline", source, parser.SkipObjectResolution)
	if err != nil {
		return nil, err
	}
	config := types.Config{Importer: importer, IgnoreFuncBodies: true}
	return config.Check(path, files, []*ast.File{file}, nil)
}

type printer struct {
	bytes.Buffer
	pkg     *types.Package
	imports map[string]bool
}

func (p *printer) qualify(pkg *types.Package) string {
	if pkg == p.pkg {
		return ""
	}
	p.imports[pkg.Path()] = true
	return pkg.Name()
}

func (p *printer) spell(t types.Type) string { return types.TypeString(t, p.qualify) }

func (p *printer) declare(object types.Object) {
	switch object := object.(type) {
	case *types.Const:
		kind := p.spell(object.Type())
		if strings.HasPrefix(kind, "untyped ") {
			kind = ""
		}
		fmt.Fprintf(p, "const %s %s = %s\n", object.Name(), kind, object.Val().ExactString())
	case *types.TypeName:
		p.declareType(object)
	default:
		fmt.Fprintln(p, types.ObjectString(object, p.qualify))
	}
}

func (p *printer) declareType(name *types.TypeName) {
	if fields, ok := name.Type().Underlying().(*types.Struct); ok && !name.IsAlias() {
		p.declareStruct(name.Name(), fields)
	} else {
		fmt.Fprintln(p, types.ObjectString(name, p.qualify))
	}
	if name.IsAlias() {
		return
	}
	onValues := types.NewMethodSet(name.Type())
	for selection := range types.NewMethodSet(types.NewPointer(name.Type())).Methods() {
		method, receiver := selection.Obj(), name.Name()
		if onValues.Lookup(method.Pkg(), method.Name()) == nil {
			receiver = "*" + receiver
		}
		if method.Exported() {
			fmt.Fprintf(p, "func (%s) %s%s\n", receiver, method.Name(), strings.TrimPrefix(p.spell(method.Type()), "func"))
		}
	}
}

// declareStruct keeps only one thing of the unexported fields: whether they allow ==.
func (p *printer) declareStruct(name string, fields *types.Struct) {
	fmt.Fprintf(p, "type %s struct {\n", name)
	allowsEqual := true
	for field := range fields.Fields() {
		switch {
		case !field.Exported():
			allowsEqual = allowsEqual && types.Comparable(field.Type())
		case field.Embedded():
			fmt.Fprintln(p, p.spell(field.Type()))
		default:
			fmt.Fprintln(p, field.Name(), p.spell(field.Type()))
		}
	}
	if !allowsEqual {
		fmt.Fprintln(p, "_ func()")
	}
	fmt.Fprintln(p, "}")
}
