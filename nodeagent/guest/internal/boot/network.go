package boot

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

const (
	hostname = guestproto.Hostname
	link     = "eth0"
)

// setUpNetwork uses ioctls, because a netlink library would add to every boot.
func setUpNetwork() error {
	// The gate speaks only IPv4, and would see the guest's router solicitations as stray traffic.
	err := os.WriteFile("/proc/sys/net/ipv6/conf/"+link+"/disable_ipv6", []byte("1"), 0)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket) //nolint:errcheck // nothing was written to it
	return errors.Join(
		unix.Sethostname([]byte(hostname)),
		bringUp(socket, "lo"),
		setAddress(socket, unix.SIOCSIFADDR, guestproto.GuestAddr.AsSlice()),
		setAddress(socket, unix.SIOCSIFNETMASK, net.CIDRMask(guestproto.PrefixBits, 32)),
		bringUp(socket, link),
		addDefaultRoute(socket),
	)
}

func bringUp(socket int, name string) error {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return err
	}
	if err := unix.IoctlIfreq(socket, unix.SIOCGIFFLAGS, request); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	request.SetUint16(request.Uint16() | unix.IFF_UP)
	return os.NewSyscallError("bring up "+name, unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request))
}

func setAddress(socket int, which uint, address []byte) error {
	request, err := unix.NewIfreq(link)
	if err != nil {
		return err
	}
	if err := request.SetInet4Addr(address); err != nil {
		return err
	}
	return os.NewSyscallError("set address", unix.IoctlIfreq(socket, which, request))
}

// route is the kernel's struct rtentry, on 64-bit machines.
type route struct {
	_                          uint64
	destination, gateway, mask unix.RawSockaddrInet4
	flags                      uint16
	_                          [62]byte
}

func addDefaultRoute(socket int) error {
	anywhere := unix.RawSockaddrInet4{Family: unix.AF_INET}
	request := route{
		destination: anywhere,
		gateway:     unix.RawSockaddrInet4{Family: unix.AF_INET, Addr: guestproto.GateAddr.As4()},
		mask:        anywhere,
		flags:       unix.RTF_UP | unix.RTF_GATEWAY,
	}
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(socket), unix.SIOCADDRT, uintptr(unsafe.Pointer(&request))); errno != 0 {
		return os.NewSyscallError("add route", errno)
	}
	return nil
}

func writeNameFiles() error {
	if err := ensureDir("/etc"); err != nil {
		return err
	}
	return errors.Join(
		replaceFile("/etc/hostname", hostname+"\n"),
		replaceFile("/etc/hosts", "127.0.0.1 localhost "+hostname+"\n::1 localhost\n"),
		replaceFile("/etc/resolv.conf", "nameserver "+guestproto.GateAddr.String()+"\n"),
	)
}

// replaceFile does not write through a symlink: images often have dangling ones in /etc.
func replaceFile(path, content string) error {
	if err := os.RemoveAll(path); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(content), 0o644)
}
