package raftstore

import (
	"fmt"
	"io"

	"github.com/hashicorp/go-hclog"
	"github.com/rs/zerolog"
)

// NewLogger sends Raft's log to zerolog.
func NewLogger(log zerolog.Logger) hclog.Logger {
	logger := hclog.NewInterceptLogger(&hclog.LoggerOptions{Output: io.Discard, Level: hclog.Off})
	logger.RegisterSink(&sink{log.With().Str("part", "raft").Logger()})
	return logger
}

type sink struct{ log zerolog.Logger }

func (s sink) Accept(_ string, level hclog.Level, message string, args ...any) {
	mapped := zerolog.DebugLevel
	switch level {
	case hclog.Info:
		mapped = zerolog.InfoLevel
	case hclog.Warn:
		mapped = zerolog.WarnLevel
	case hclog.Error:
		mapped = zerolog.ErrorLevel
	}
	fields := make(map[string]any, len(args)/2)
	for i := 0; i+1 < len(args); i += 2 {
		fields[fmt.Sprint(args[i])] = render(args[i+1])
	}
	s.log.WithLevel(mapped).Fields(fields).Msg(message)
}

func render(value any) string {
	if format, ok := value.(hclog.Format); ok && len(format) > 0 {
		return fmt.Sprintf(fmt.Sprint(format[0]), format[1:]...)
	}
	return fmt.Sprint(value)
}
