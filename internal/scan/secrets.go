//go:build !race

package scan

import (
	"bytes"
	"context"
	"iter"
	"path"
	"slices"
	"strings"

	"github.com/betterleaks/betterleaks/config"
	"github.com/betterleaks/betterleaks/detect"
	"github.com/betterleaks/betterleaks/logging"
	"github.com/betterleaks/betterleaks/sources"
	"github.com/rs/zerolog"
)

const (
	// Text is searched in windows that overlap by more than the longest secret, which is a private key.
	windowBytes  = 256 << 10
	overlapBytes = 16 << 10
	// maxDecodings is how many layers of base64, hex and percent-encoding are undone.
	maxDecodings = 3
	// minWideRun is how many characters in a row show that there is wide text.
	minWideRun = 8
)

// secretFinder is betterleaks with its built-in rules, less each way in which content can ask to be skipped.
type secretFinder struct {
	detector *detect.Detector
	// byName are the rules that apply only to files of certain names.
	byName []config.Rule
}

func newSecretFinder() (*secretFinder, error) {
	logging.Logger = zerolog.Nop() // It would quote what it finds.
	rules, err := config.Default()
	if err != nil {
		return nil, err
	}
	rules.Prefilter = "" // It passes over files by their names.
	f := &secretFinder{}
	for id, rule := range rules.Rules {
		if rule.Path != nil {
			f.byName = append(f.byName, rule)
		}
		// A validation would send the secret to its issuer, to see if it works.
		rule.ValidateExpr = ""
		// Some filters excuse a match for other words on its line, which makes those an allow comment.
		rule.Filter = strings.ReplaceAll(rule.Filter, `finding["line"]`, `""`)
		rules.Rules[id] = rule
	}
	f.detector = detect.NewDetectorContext(context.Background(), rules, detect.ValidationOptions{})
	f.detector.IgnoreGitleaksAllow, f.detector.MaxDecodeDepth = true, maxDecodings
	return f, nil
}

type secret struct {
	rule, value string
	line        int
}

// find yields the secrets in a file, some of them twice. A name can bring more rules into play, but
// never excuses a match: the content is searched without it first.
func (f *secretFinder) find(ctx context.Context, name string, content []byte) iter.Seq[secret] {
	names := []string{""}
	if base := path.Base(name); slices.ContainsFunc(f.byName, func(rule config.Rule) bool { return rule.Path.MatchString(base) }) {
		names = append(names, base)
	}
	return func(yield func(secret) bool) {
		for start, line := 0, 1; start < len(content); start += windowBytes {
			window := string(content[start:min(start+windowBytes+overlapBytes, len(content))])
			for _, name := range names {
				fragment := sources.Fragment{Raw: window, StartLine: line, Attributes: map[string]string{sources.AttrPath: name}}
				for _, found := range f.detector.DetectContext(ctx, fragment) { //nolint:staticcheck // Run sets up a pipeline, which is too dear for each file
					if !yield(secret{found.RuleID, found.Secret, found.StartLine}) {
						return
					}
				}
			}
			line += strings.Count(window[:min(windowBytes, len(window))], "\n")
		}
	}
}

// narrow makes the ASCII in UTF-16 or UTF-32 text readable. It returns nil if there is no such text,
// and trusts no byte order mark to say so.
func narrow(content []byte) []byte {
	for _, stride := range []int{2, 4} {
		run := 0
		for at := 0; at+stride <= len(content) && run < minWideRun; {
			if c := content[at]; c > ' ' && c <= '~' && string(content[at+1:at+stride]) == "\x00\x00\x00"[:stride-1] {
				run, at = run+1, at+stride
			} else {
				run, at = 0, at+1
			}
		}
		if run == minWideRun {
			return bytes.ReplaceAll(content, []byte{0}, nil)
		}
	}
	return nil
}
