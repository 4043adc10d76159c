// Apidoc writes the API's reference as Markdown, from the comments in the schema and from the role table.
// Its input is the schema as `buf build` gives it.
package main

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
)

const (
	publicPackage = "bulkhead.v1"
	introduction  = `<!-- Written by "make generate", from api/bulkhead/v1 and the role table. -->

# API reference

[The guide](api.md) says how to connect. A method's path is /bulkhead.v1.SERVICE/METHOD.
A token that is confined to a tenant or to pools [reaches only those](access.md). "Fleet-wide" refuses such a token.
In JSON, a 64-bit number is a string, bytes are base64, a Timestamp is RFC 3339, and a Duration is seconds, as in "1.5s".

`
)

func main() {
	if err := run(os.Stdin, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "apidoc:", err)
		os.Exit(1)
	}
}

func run(in io.Reader, out io.Writer) error {
	image, err := io.ReadAll(in)
	if err != nil {
		return err
	}
	set := &descriptorpb.FileDescriptorSet{}
	if err := proto.Unmarshal(image, set); err != nil {
		return err
	}
	files, err := protodesc.NewFiles(set)
	if err != nil {
		return err
	}
	var services []protoreflect.ServiceDescriptor
	var messages []protoreflect.MessageDescriptor
	files.RangeFilesByPackage(publicPackage, func(file protoreflect.FileDescriptor) bool {
		services, messages = append(services, all(file.Services())...), append(messages, all(file.Messages())...)
		return true
	})
	if len(services) == 0 {
		return fmt.Errorf("the input has no service of %s; pipe `buf build api -o -` into this", publicPackage)
	}

	p := &page{}
	p.WriteString(introduction)
	for _, service := range byName(services) {
		fmt.Fprintf(p, "- %s\n", link(service))
	}
	p.WriteString("\n## Services\n")
	for _, service := range services {
		p.service(service)
	}
	p.WriteString("\n## Messages\n")
	for _, message := range byName(messages) {
		p.message(message)
	}
	_, err = p.WriteTo(out)
	return err
}

func all[D any](list interface {
	Len() int
	Get(int) D
}) (items []D) {
	for i := range list.Len() {
		items = append(items, list.Get(i))
	}
	return items
}

// byName sorts in place.
func byName[D protoreflect.Descriptor](items []D) []D {
	slices.SortFunc(items, func(a, b D) int { return cmp.Compare(a.Name(), b.Name()) })
	return items
}

type page struct{ bytes.Buffer }

func (p *page) heading(of protoreflect.Descriptor) {
	fmt.Fprintf(p, "\n### %s\n", of.Name())
	if text := comment(of); text != "" {
		fmt.Fprintf(p, "\n%s\n", text)
	}
}

func (p *page) row(cells ...string) { fmt.Fprintf(p, "| %s |\n", strings.Join(cells, " | ")) }

func (p *page) service(service protoreflect.ServiceDescriptor) {
	p.heading(service)
	p.WriteString("\n| Method | Request and response | Roles | Does |\n|---|---|---|---|\n")
	for _, method := range all(service.Methods()) {
		shape := streamed(method.Input(), method.IsStreamingClient()) + " → " + streamed(method.Output(), method.IsStreamingServer())
		p.row(code(method.Name()), shape, callers(method), comment(method))
	}
}

func (p *page) message(message protoreflect.MessageDescriptor) {
	if p.heading(message); message.Fields().Len() == 0 {
		p.WriteString("\nIt has no fields.\n")
		return
	}
	p.WriteString("\n| Field | Type | Meaning |\n|---|---|---|\n")
	for _, field := range all(message.Fields()) {
		p.row(code(field.Name()), typeOf(field), comment(field))
	}
}

func callers(method protoreflect.MethodDescriptor) string {
	roles, fleetWide := authz.CallersOf(fmt.Sprintf("/%s/%s", method.Parent().FullName(), method.Name()))
	if slices.Contains(roles, authz.Anonymous) {
		return "anyone, with no token"
	}
	var names []string
	for _, role := range roles {
		names = append(names, string(role))
	}
	if fleetWide {
		return strings.Join(names, ", ") + "; fleet-wide"
	}
	return strings.Join(names, ", ")
}

func streamed(message protoreflect.MessageDescriptor, streams bool) string {
	if streams {
		return "stream of " + link(message)
	}
	return link(message)
}

func typeOf(field protoreflect.FieldDescriptor) string {
	if field.IsMap() {
		return "map of " + typeOf(field.MapKey()) + " to " + typeOf(field.MapValue())
	}
	name := field.Kind().String()
	if field.Message() != nil {
		name = link(field.Message())
	}
	switch {
	case field.IsList():
		return "list of " + name
	case field.HasOptionalKeyword():
		return "optional " + name
	case field.ContainingOneof() != nil:
		return name + ", one of " + code(field.ContainingOneof().Name())
	}
	return name
}

func link(to protoreflect.Descriptor) string {
	if to.ParentFile().Package() != publicPackage {
		return string(to.Name())
	}
	return fmt.Sprintf("[%s](#%s)", to.Name(), strings.ToLower(string(to.Name())))
}

func code(name protoreflect.Name) string { return "`" + string(name) + "`" }

// A comment quotes its literals, which become code. Outside those, whatever Markdown would act on is escaped.
var markup = regexp.MustCompile("\"[^\"]+\"|`[^`]+`|[*<\\\\[]")

func comment(on protoreflect.Descriptor) string {
	text := strings.Join(strings.Fields(on.ParentFile().SourceLocations().ByDescriptor(on).LeadingComments), " ")
	text = markup.ReplaceAllStringFunc(strings.ReplaceAll(text, `""`, "`\"\"`"), func(match string) string {
		if len(match) == 1 {
			return `\` + match
		}
		return "`" + match[1:len(match)-1] + "`"
	})
	return strings.ReplaceAll(text, "|", `\|`)
}
