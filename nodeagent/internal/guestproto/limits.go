package guestproto

const (
	// MaxRequestBytes bounds an encoded Request, and so a binding's files, which grow by a third.
	MaxRequestBytes = 8 << 20
	// MaxResultBytes bounds an encoded Result.
	MaxResultBytes = 8 << 10
	// MaxDataBytes bounds the data in one Data or Output frame.
	MaxDataBytes = 32 << 10
	// MaxStdinBytes bounds the data in one OpWriteStdin.
	MaxStdinBytes = 256 << 10
	// MaxMessageBytes bounds the message of an Error.
	MaxMessageBytes = 1 << 10
	// MaxItemBytes bounds an encoded item.
	MaxItemBytes = 64 << 10
	// MaxProcesses bounds those that run at once, besides the main one.
	MaxProcesses = 64
	// MaxListedBytes bounds what a list repeats of how one process was started.
	MaxListedBytes = 8 << 10
	// MaxIDBytes bounds the id of a process.
	MaxIDBytes = 64
	// WindowBytes is how much a stream may have sent that its peer has not read, wherever it is queued.
	WindowBytes = 256 << 10
)
