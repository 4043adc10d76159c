package vm

import (
	"errors"
	"strings"
	"testing"
)

func TestWithConsole(t *testing.T) {
	cause := errors.New("it broke")
	for console, want := range map[string]string{
		"":                             "it broke",
		"\r\n\n":                       "it broke",
		"one\r\n\r\ntwo":               "it broke; the console ends with:\n  | one\n  | two",
		"\x1b[2Ja\rb\tc\xff\u202e\x00": "it broke; the console ends with:\n  | ?[2Ja?b c???",
		"Kernel panic\n <TASK>\n panic+0x118/0x2f4\nRAX: ffffffffffffffda\n": "it broke; the console ends with:\n  | Kernel panic",
	} {
		if err := WithConsole(cause, []byte(console)); err.Error() != want || !errors.Is(err, cause) {
			t.Errorf("WithConsole(%q) = %q, want %q", console, err, want)
		}
	}
	long := WithConsole(cause, []byte(strings.Repeat("x", 1<<20)+"end")).Error()
	if len(long) > maxConsoleBytes+100 || !strings.HasSuffix(long, "xend") {
		t.Errorf("a long console gave %d bytes ending in %q", len(long), long[len(long)-10:])
	}
}
