// Package unixsock opens the sockets on which a node's processes serve root on their own host.
package unixsock

import (
	"errors"
	"io/fs"
	"net"
	"os"
)

// Listen takes the place of a socket that a killed process has left. Only its owner may connect.
func Listen(path string) (net.Listener, error) {
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() != fs.ModeSocket {
		return nil, errors.New("a file that is not a socket is in the way; move it, or use another socket")
	}
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}
