package egress

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"fmt"
	"time"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
)

const svidCallers = 32

// An issuer asks for one SVID.
type issuer func(ctx context.Context, session string) error

func (r *rig) measureSVIDs(ctx context.Context) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	csr, err := pki.NewCSR(key)
	if err != nil {
		return err
	}
	err = r.measureIssuer(ctx, "X.509-SVIDs", "x509", func(ctx context.Context, session string) error {
		_, err := r.fleet.Identity.IssueX509SVID(ctx, &pb.IssueX509SVIDRequest{Session: session, Destination: destination, Csr: string(csr)})
		return err
	})
	if err != nil {
		return err
	}
	return r.measureIssuer(ctx, "JWT-SVIDs", "jwt", func(ctx context.Context, session string) error {
		_, err := r.fleet.Identity.IssueJWTSVID(ctx, &pb.IssueJWTSVIDRequest{Session: session, Destination: destination})
		return err
	})
}

func (r *rig) measureIssuer(ctx context.Context, name, action string, issue issuer) error {
	pid, err := r.fleet.PID("server-1")
	if err != nil {
		return err
	}
	count := measure.Size(r.Bench, 5000, 50)
	rate, cost := measure.Figure{Name: name, Unit: "a second"}, measure.Figure{Name: name + ": server", Unit: "µs of CPU each"}
	for range r.Runs {
		session, stop, err := r.newSession(ctx)
		if err != nil {
			return err
		}
		var took time.Duration
		spent, err := cpuDuring(map[string]int{server: pid}, func() (err error) {
			began := time.Now()
			err = measure.Share(ctx, svidCallers, count, func(ctx context.Context, _ int) error { return issue(ctx, session) })
			if took = time.Since(began); err != nil {
				return err
			}
			return r.awaitRecords(ctx, "server", audit.KindIdentity, action, session, count)
		})
		if stop(); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		rate.Runs, cost.Runs = append(rate.Runs, float64(count)/took.Seconds()), append(cost.Runs, microseconds(spent[server])/float64(count))
	}
	r.Figure(rate)
	r.Figure(cost)
	return nil
}
