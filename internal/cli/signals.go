package cli

import (
	"context"
	"os"
	"os/signal"
	"syscall"
)

// statusOf is the exit code of a program that sig has ended.
func statusOf(sig syscall.Signal) exitStatus { return exitStatus(128 + int(sig)) }

// onInterrupt calls handle, one call at a time, for each signal that would have ended the program.
// Until release is called, a closed stdout is an error from Write and not the end of the program either.
func onInterrupt(handle func(syscall.Signal)) (release func()) {
	ending := []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT}
	if !signal.Ignored(syscall.SIGHUP) { // Catching it would undo nohup.
		ending = append(ending, syscall.SIGHUP)
	}
	interrupts, brokenPipes := make(chan os.Signal, len(ending)), make(chan os.Signal, 1)
	signal.Notify(interrupts, ending...)
	signal.Notify(brokenPipes, syscall.SIGPIPE)
	go func() {
		for sig := range interrupts {
			handle(sig.(syscall.Signal))
		}
	}()
	return func() {
		signal.Stop(brokenPipes)
		signal.Stop(interrupts)
		close(interrupts)
	}
}

// interruptible returns a context that the first interrupt ends, with the exit status as its cause.
func interruptible(ctx context.Context) (_ context.Context, release func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := onInterrupt(func(sig syscall.Signal) { cancel(statusOf(sig)) })
	return ctx, func() { stop(); cancel(nil) }
}
