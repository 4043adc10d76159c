package state

import (
	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// Token returns the API token with this hash, or nil.
func (s *State) Token(hash []byte) *wire.Token { return s.tokens[string(hash)] }

func (s *State) addToken(*wire.Token) error {
	return transport.Errorf(connect.CodeUnimplemented, "PLACEHOLDER")
}

func (s *State) revokeToken(*wire.RevokeToken) error {
	return transport.Errorf(connect.CodeUnimplemented, "PLACEHOLDER")
}

func (s *State) confirmToken(*wire.ConfirmToken) error {
	return transport.Errorf(connect.CodeUnimplemented, "PLACEHOLDER")
}
