package vms

import (
	"bytes"
	"errors"
	"fmt"
	"os/exec"
	"time"
)

const greeting = "ready"

// greet is the command whose output is waited for.
var greet = []string{"echo", greeting}

var errSilent = errors.New("the command succeeded, and none of its output arrived")

// A stopwatch is a command's standard output. It stops at the first byte.
type stopwatch struct {
	began  time.Time
	took   time.Duration
	output []byte
}

func startStopwatch() *stopwatch { return &stopwatch{began: time.Now()} }

func (s *stopwatch) Write(p []byte) (int, error) {
	if len(s.output) == 0 {
		s.took = time.Since(s.began)
	}
	s.output = append(s.output, p...)
	return len(p), nil
}

// read takes the command's outcome, and fails unless it has greeted.
func (s *stopwatch) read(exitCode int, err error) (time.Duration, error) {
	if err == nil && exitCode == 0 && len(s.output) == 0 {
		return 0, errSilent
	}
	if err == nil && (exitCode != 0 || string(s.output) != greeting+"\n") {
		err = fmt.Errorf("the command printed %q and exited with %d", s.output, exitCode)
	}
	return s.took, err
}

// timeProcess times a program that passes on the output of greet.
func timeProcess(cmd *exec.Cmd) (time.Duration, error) {
	var stderr bytes.Buffer
	watch := startStopwatch()
	cmd.Stdout, cmd.Stderr = watch, &stderr
	if err := cmd.Run(); err != nil {
		return 0, fmt.Errorf("%s: %w: %s", cmd, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return watch.read(0, nil)
}
