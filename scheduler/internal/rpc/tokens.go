package rpc

import "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"

type tokenService struct {
	*Backend
	placeholderToken
}

type placeholderToken = bulkheadv1connect.UnimplementedTokenServiceHandler // PLACEHOLDER
