//go:build !race

package scan

import (
	"bytes"
	"context"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/mholt/archives"
)

// A signature is how a format begins.
type signature struct{ rule, prefix string }

var executables = []signature{
	{"script", "#!"},
	{"elf", "\x7fELF"},
	{"windows", "MZ"},
	{"mach-o", "\xcf\xfa\xed\xfe"},
	{"mach-o", "\xce\xfa\xed\xfe"},
	{"java_or_mach-o", "\xca\xfe\xba\xbe"},
	{"wasm", "\x00asm"},
	{"dex", "dex\n0"},
}

// runByName are the extensions of files that run when they are opened, whatever they begin with.
var runByName = []string{".bat", ".cmd", ".com", ".command", ".desktop", ".exe", ".hta", ".jar", ".lnk", ".msi", ".ps1", ".pyc", ".scr", ".vbs", ".wsf"}

// sealed formats hold other files, and are not opened here.
var sealed = []signature{
	{"ar", "!<arch>\n"},
	{"rpm", "\xed\xab\xee\xdb"},
	{"cpio", "07070"},
	{"cab", "MSCF"},
	{"ole", "\xd0\xcf\x11\xe0"},
	{"squashfs", "hsqs"},
	{"compress", "\x1f\x9d"},
	{"lzma", "\x5d\x00\x00"},
	{"snappy", "\xff\x06\x00\x00"},
	{"zlib", "\x78\x01"},
	{"zlib", "\x78\x9c"},
	{"zlib", "\x78\xda"},
	{"git_pack", "PACK\x00\x00\x00"},
	{"git_bundle", "# v2 git bundle"},
	{"git_bundle", "# v3 git bundle"},
	{"encrypted", "Salted__"},
	{"encrypted", "age-encryption.org/"},
	{"encrypted", "-----BEGIN AGE ENCRYPTED FILE"},
	{"encrypted", "-----BEGIN PGP MESSAGE"},
}

// A patch is a container too: it can make a file executable, or a link, and carry one compressed.
var (
	patchedExecutable = regexp.MustCompile(`(?m)^new (?:file )?mode 100[1357][0-7]{2}\r?$`)
	patchedLink       = regexp.MustCompile(`(?m)^new (?:file )?mode 120000\r?$`)
	patchedBinary     = regexp.MustCompile(`(?m)^GIT binary patch\r?$`)
)

// containers are those that are opened. Each is known by a signature, so no name can disguise one.
var containers = []archives.Format{
	archives.Tar{}, archives.SevenZip{}, archives.Rar{},
	archives.Gz{}, archives.Bz2{}, archives.Xz{}, archives.Zstd{}, archives.Lz4{}, archives.Lzip{},
}

func identify(signatures []signature, content []byte) (rule string) {
	for _, s := range signatures {
		if bytes.HasPrefix(content, []byte(s.prefix)) {
			return s.rule
		}
	}
	return ""
}

// executableKind returns "" for a file that is not one.
func executableKind(at place, content []byte) string {
	switch rule := identify(executables, content); {
	case rule != "":
		return rule
	case slices.Contains(runByName, strings.ToLower(path.Ext(at.name))):
		return "extension"
	case at.mode&0o111 != 0:
		return "mode"
	}
	return ""
}

// containerOf returns nil for a plain file.
func containerOf(ctx context.Context, content []byte) archives.Format {
	for _, format := range containers {
		if match, err := format.Match(ctx, "", bytes.NewReader(content)); err == nil && match.ByStream {
			return format
		}
	}
	// Readers find a ZIP by its end, whatever comes before it.
	const endBytes = 22 + 64<<10
	tail := content[max(0, len(content)-endBytes):]
	if bytes.HasPrefix(content, []byte("PK\x03\x04")) || bytes.Contains(tail, []byte("PK\x05\x06")) {
		return archives.Zip{}
	}
	return nil
}

// leavesFolder errs toward yes: some tools take a backslash for a slash, and a ".." can follow a link.
func leavesFolder(name string) bool {
	name = strings.ReplaceAll(name, `\`, "/")
	return path.IsAbs(name) || len(name) > 1 && name[1] == ':' || slices.Contains(strings.Split(name, "/"), "..")
}
