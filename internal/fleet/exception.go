package fleet

import (
	"slices"
	"strings"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// weakening is the part of an exception that its object's settings give.
type weakening struct{ kind, detail string }

func poolWeakenings(p *pb.Pool) (found []weakening) {
	if p.GetOnDisconnect() == api.OnDisconnectKeepRunning {
		found = append(found, weakening{api.ExceptionKeepRunning, "VMs are not frozen on a node that is cut off"})
	}
	if p.GetWorkloadApi() {
		found = append(found, weakening{api.ExceptionWorkloadAPI, "guests may hold their own keys and SVIDs"})
	}
	if loose := slices.DeleteFunc(TripwireNames(), func(name string) bool { return !isLoose(p.GetTripwires(), name) }); len(loose) > 0 {
		found = append(found, weakening{api.ExceptionLooseTripwire, "it takes more than by default to trip " + strings.Join(loose, ", ")})
	}
	return found
}

// isLoose compares the count and the rate, since a shorter window also lets more pass.
func isLoose(all *pb.Tripwires, name string) bool {
	set, usual := TripwireOf(all, name), TripwireOf(nil, name)
	return set.Threshold > usual.Threshold || float64(set.Threshold)*usual.Within.Seconds() > float64(usual.Threshold)*set.Within.Seconds()
}

func destinationWeakenings(d *pb.Destination) (found []weakening) {
	var sockets, loose []string
	for _, tool := range d.GetTools() {
		if tool.GetWebsocket() {
			sockets = append(sockets, tool.GetName())
		}
		if len(tool.GetAllowInPath()) > 0 {
			loose = append(loose, tool.GetName()+" ("+strings.Join(tool.GetAllowInPath(), ", ")+")")
		}
	}
	add := func(applies bool, kind, detail string) {
		if applies {
			found = append(found, weakening{kind, detail})
		}
	}
	url := d.GetUrl()
	add(len(d.GetPrivateRanges()) > 0, api.ExceptionPrivateRanges, url+" may resolve to "+strings.Join(d.GetPrivateRanges(), ", "))
	add(d.GetWildcard(), api.ExceptionWildcard, "every host of "+url+" is granted")
	add(d.GetPlainHttp(), api.ExceptionPlainHTTP, url+" is reached without TLS")
	add(d.GetUninspected(), api.ExceptionUninspected, "bytes to "+url+" pass unread")
	add(d.GetCa() != "", api.ExceptionPrivateCA, url+" is trusted by a CA of its own")
	add(len(sockets) > 0, api.ExceptionWebSocket, "no rule applies to the frames of "+strings.Join(sockets, ", "))
	add(len(loose) > 0, api.ExceptionAllowInPath, "wildcards match more in "+strings.Join(loose, ", "))
	return found
}

// Exceptions lists what a normalised fleet weakens: its destinations', then its pools'. It leaves it
// to the caller to say which have expired, and what each is missing.
func Exceptions(f *pb.Fleet) (all []*pb.Exception) {
	for _, d := range f.GetDestinations() {
		for _, w := range destinationWeakenings(d) {
			all = append(all, &pb.Exception{
				Kind: w.kind, Detail: w.detail, Object: "destination", Name: fullName(d),
				Owner: d.GetOwner(), Purpose: d.GetPurpose(), Expires: d.GetExpires(), OnExpiry: "gateways refuse the destination",
			})
		}
	}
	for _, p := range f.GetPools() {
		for _, w := range poolWeakenings(p) {
			all = append(all, &pb.Exception{
				Kind: w.kind, Detail: w.detail, Object: api.ScopePool, Name: fullName(p),
				Owner: p.GetExceptionOwner(), Purpose: p.GetExceptionPurpose(), Expires: p.GetExceptionExpires(), OnExpiry: "the pool takes no new session",
			})
		}
	}
	return all
}

// ExceptionsExpired reports whether a pool may no longer take sessions.
func ExceptionsExpired(p *pb.Pool, now time.Time) bool {
	return p.GetExceptionExpires() != nil && !now.Before(p.GetExceptionExpires().AsTime())
}

// normalizePoolExceptions refuses the three fields on a pool without an exception, where they would
// describe nothing.
func normalizePoolExceptions(at site, p *pb.Pool) {
	checkKnownFields(at, p.ExceptionExpires)
	isSet := func(key string, set bool) bool {
		if set && len(poolWeakenings(p)) == 0 {
			at.field(key).failf(`does not apply, as the pool has neither "on_disconnect: keep_running", "workload_api: true" nor a tripwire that is looser than its default; remove it`)
			return false
		}
		return set
	}
	if isSet("exception_owner", p.ExceptionOwner != "") {
		p.ExceptionOwner = normalizeText(at.field("exception_owner"), p.ExceptionOwner, "name the team that answers for the pool's exceptions")
	}
	if isSet("exception_purpose", p.ExceptionPurpose != "") {
		p.ExceptionPurpose = normalizeText(at.field("exception_purpose"), p.ExceptionPurpose, "say why the pool needs its exceptions")
	}
	if isSet("exception_expires", p.ExceptionExpires != nil) && p.ExceptionExpires.CheckValid() != nil {
		at.field("exception_expires").failf("is not a time; write it like 2030-01-31 or 2030-01-31T18:00:00Z")
	}
}
