package durable

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// CheckLayout refuses a directory that a later release has arranged in another way. Such a release first
// writes its version to the file "layout" there. With no such file the version is 1, so that a start needs no
// room on the disk.
func CheckLayout(dir string, newest int) error {
	path := filepath.Join(dir, "layout")
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	switch version, err := strconv.Atoi(strings.TrimSpace(string(content))); {
	case err != nil || version < 1:
		return fmt.Errorf("cannot read %s: it does not hold a version; restore it from a copy of the directory", path)
	case version > newest:
		return fmt.Errorf("cannot use %s: it has version %d and this release reads %d; run the release that wrote it", dir, version, newest)
	}
	return nil
}
