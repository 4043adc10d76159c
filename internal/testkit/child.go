package testkit

import (
	"os/exec"
	"runtime"
	"sync"
	"syscall"
)

// lastingThread runs functions on a thread that ends only with the process.
var lastingThread = sync.OnceValue(func() chan<- func() {
	work := make(chan func())
	go func() {
		runtime.LockOSThread()
		for do := range work {
			do()
		}
	}()
	return work
})

// StartChild starts a command in a process group of its own, and has it killed if the tests die.
// Pdeathsig follows the thread that forked, and a test that enters a namespace ends whichever thread it was given.
func StartChild(cmd *exec.Cmd) error {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	started := make(chan error)
	lastingThread() <- func() { started <- cmd.Start() }
	return <-started
}
