package guestproto

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Code classifies a refusal.
type Code string

const (
	// CodeNotFound means that there is no such process or file.
	CodeNotFound Code = "not_found"
	// CodeExists means that what was to be made is there already.
	CodeExists Code = "exists"
	// CodeInvalid means that the request is at fault.
	CodeInvalid Code = "invalid"
	// CodeLimit means that the request would exceed a limit.
	CodeLimit Code = "limit"
	// CodeFailed covers every other refusal.
	CodeFailed Code = "failed"
)

// Error is a guest's refusal of a call.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
}

// Errorf returns a refusal.
func Errorf(code Code, format string, args ...any) error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

func (e *Error) Error() string { return e.Message }

// sanitized returns e with a known code, and a bounded message that cannot steer a terminal or forge
// a line of a log.
func (e *Error) sanitized() *Error {
	code := e.Code
	if code != CodeNotFound && code != CodeExists && code != CodeInvalid && code != CodeLimit {
		code = CodeFailed
	}
	var message strings.Builder
	for _, r := range e.Message {
		if unicode.IsSpace(r) {
			r = ' '
		}
		if message.Len()+utf8.RuneLen(r) > MaxMessageBytes {
			break
		}
		if unicode.IsPrint(r) {
			message.WriteRune(r)
		}
	}
	if message.Len() == 0 {
		message.WriteString("the guest refused and gave no reason")
	}
	return &Error{Code: code, Message: message.String()}
}
