package boot

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// IsContainerInit reports whether this is the first process of one of our containers, with just that argument.
func IsContainerInit(arg string) bool {
	return os.Getpid() == 1 && slices.Equal(os.Args, []string{guestproto.ContainerInit, arg})
}

// SetupContainer does the part of Setup that a container runtime leaves undone. Call it only if IsContainerInit.
func SetupContainer() error {
	if err := errors.Join(makeTmp(), writeNameFiles()); err != nil {
		return fmt.Errorf("cannot prepare the root file system: %w", err)
	}
	return nil
}
