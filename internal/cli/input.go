package cli

import (
	"fmt"
	"io"
	"os"
)

// maxCredentialBytes limits a token, a certificate chain and a trust bundle.
const maxCredentialBytes = 1 << 20

func readFile(path string, maxBytes int) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return readAll(file, maxBytes)
}

func readAll(file *os.File, maxBytes int) ([]byte, error) {
	content, err := io.ReadAll(io.LimitReader(file, int64(maxBytes)+1))
	if len(content) > maxBytes {
		return nil, fmt.Errorf("%s is larger than %d bytes", file.Name(), maxBytes)
	}
	return content, err
}

func (a *app) stdinIsTerminal() bool { return isTerminal(a.stdin) }

// stdinIsRedirected reports whether stdin is a pipe, a socket or a file, and not a terminal or /dev/null.
func (a *app) stdinIsRedirected() bool {
	info, err := a.stdin.Stat()
	return err == nil && (info.Mode().IsRegular() || info.Mode()&(os.ModeNamedPipe|os.ModeSocket) != 0)
}

func readOptional(path string) ([]byte, error) {
	if path == "" {
		return nil, nil
	}
	return readFile(path, maxCredentialBytes)
}
