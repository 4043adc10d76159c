package nodeagent

import (
	"crypto/x509"

	"github.com/bulkhead-fleet/bulkhead/internal/trip"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/egress"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/tripwire"
)

func (a *agent) openEgress(identities egress.Identities) error {
	root, err := x509.ParseCertificate(a.enrolment.GetRoot())
	a.tripwires = &tripwire.Service{Reporter: trip.NewReporter(a.audit, a.Log), AlsoMetadata: a.AlsoMetadata, Log: a.Log}
	a.egress = egress.New(egress.Config{Root: root, Identities: identities, Record: egress.LogTo(a.Log), Audit: a.audit, Observer: a.tripwires.Observer})
	return err
}

// learn takes from a renewal where the servers and the gateways are.
func (a *agent) learn(grant *wire.RenewResponse) {
	a.uplink.Learn(grant)
	a.egress.Learn(grant)
}
