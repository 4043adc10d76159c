package svid

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"connectrpc.com/connect"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
)

// servers number their tokens, and first give each of the failures.
type servers struct {
	bulkheadv1connect.IdentityServiceClient
	issued   int
	failures []connect.Code
}

func (s *servers) IssueJWTSVID(_ context.Context, request *pb.IssueJWTSVIDRequest) (*pb.JWTSVID, error) {
	time.Sleep(time.Millisecond)
	if len(s.failures) > 0 {
		defer func() { s.failures = s.failures[1:] }()
		return nil, connect.NewError(s.failures[0], errors.New("no"))
	}
	s.issued++
	return &pb.JWTSVID{Token: fmt.Sprint(request.GetSession(), " ", request.GetDestination(), " ", s.issued)}, nil
}

func TestAnIdentityIsKeptUntilItIsDueOrForgotten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fleet := &servers{failures: []connect.Code{connect.CodeUnavailable, connect.CodeDeadlineExceeded}}
		source := New(fleet)
		want := func(session, destination, want string) {
			t.Helper()
			if got, err := source.JWT(t.Context(), session, destination); got != want {
				t.Errorf("got %q (%v), want %q", got, err, want)
			}
		}
		var callers sync.WaitGroup
		for range 10 {
			callers.Go(func() { want("s1", "a", "s1 a 1") })
		}
		callers.Wait()
		want("s1", "b", "s1 b 2")
		want("s2", "a", "s2 a 3")

		source.Forget("s1")
		want("s2", "a", "s2 a 3")
		fleet.failures = []connect.Code{connect.CodeFailedPrecondition}
		want("s1", "a", "")
		time.Sleep(keptFor)
		want("s2", "a", "s2 a 4")
	})
}
