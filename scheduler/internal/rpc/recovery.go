package rpc

import "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"

type recoveryService struct {
	*Backend
	placeholderRecovery
}

type placeholderRecovery = bulkheadv1connect.UnimplementedRecoveryServiceHandler // PLACEHOLDER
