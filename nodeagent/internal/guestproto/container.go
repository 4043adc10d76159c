package guestproto

// Hostname is a guest's name until it is bound to a session.
const Hostname = "bulkhead"

// How bulkhead-guest is started as the init of a container.
const (
	// ContainerInit is its path. It is on a tmpfs, where no file of the image's can be in the way.
	ContainerInit = "/dev/bulkhead-guest"
	// OwnKernelArg says that the container has a VM to itself.
	OwnKernelArg = "container"
	// SharedKernelArg says that the kernel, and so the clock, is the host's.
	SharedKernelArg = "container-on-host"
)
