package api

// The names of the tripwires.
const (
	TripwireDNSTunnel      = "dns_tunnel"
	TripwireAddressProbe   = "address_probe"
	TripwireDenialBurst    = "denial_burst"
	TripwireOutboundVolume = "outbound_volume"
	TripwireCanary         = "canary"
	// TripwirePool stands for the pause of a pool in which too many sessions have tripped.
	TripwirePool = "pause_pool_after"
)

// ActionLog is the action of a tripwire that stops nothing. The others are ActionPause and ActionRevoke.
const ActionLog = "log"
