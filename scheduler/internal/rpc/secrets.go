package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
	"unicode"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/nodesync"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// maxWarnings keeps the answer to a large apply readable.
const maxWarnings = 20

type secretService struct{ *Backend }

func (v secretService) PutSecret(ctx context.Context, request *pb.PutSecretRequest) (*pb.Secret, error) {
	caller := authz.CallerOf(ctx)
	tenant, name, err := v.checkName(caller, request.GetName(), request.GetSession())
	if err != nil {
		return nil, err
	}
	secret := &wire.SealedSecret{Tenant: tenant, Session: request.GetSession(), Name: name}
	if err := v.seal(caller, secret, request.GetValue()); err != nil {
		return nil, invalid("cannot store secret %s: %w", request.GetName(), err)
	}
	result, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_PutSecret{PutSecret: secret}})
	if err != nil {
		return nil, err
	}
	return describeSecret(caller, result.Secret), nil
}

func (v secretService) DeleteSecret(ctx context.Context, request *pb.DeleteSecretRequest) (*pb.DeleteSecretResponse, error) {
	tenant, name, err := v.checkName(authz.CallerOf(ctx), request.GetName(), request.GetSession())
	if err != nil {
		return nil, err
	}
	command := &wire.DeleteSecret{Tenant: tenant, Session: request.GetSession(), Name: name}
	if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_DeleteSecret{DeleteSecret: command}}); err != nil {
		return nil, err
	}
	return &pb.DeleteSecretResponse{}, nil
}

// checkName does not repeat a bad name, which may be a value that was given in its place.
func (v secretService) checkName(caller authz.Caller, full, session string) (tenant, name string, err error) {
	tenant, name, _ = strings.Cut(full, "/")
	if fleet.ValidateName(tenant) != nil || fleet.ValidateName(name) != nil {
		return "", "", invalid("a secret is named TENANT/NAME, each of lower-case letters, digits and hyphens")
	}
	if caller.Confined() && tenant != caller.Tenant {
		return "", "", caller.Outside("tenant " + tenant)
	}
	v.State.Read(func(s *state.State) { err = checkSecretsOwner(s, caller, session) })
	return tenant, name, err
}

func checkSecretsOwner(s *state.State, caller authz.Caller, session string) (err error) {
	switch {
	case session != "":
		_, err = caller.Session(s, session)
	case caller.Role == authz.Harness:
		err = transport.Errorf(connect.CodePermissionDenied, "a harness reaches only its sessions' secrets; name the session, or use the tenant's admin token")
	}
	return err
}

// ListSecrets uses the last name sent as its page token.
func (v secretService) ListSecrets(ctx context.Context, request *pb.ListSecretsRequest) (*pb.ListSecretsResponse, error) {
	caller := authz.CallerOf(ctx)
	tenant := cmp.Or(request.GetTenant(), caller.Tenant)
	if caller.Confined() && tenant != caller.Tenant {
		return nil, caller.Outside("tenant " + tenant)
	}
	secrets, err := state.Query(v.State, func(s *state.State) (secrets []*wire.SealedSecret, err error) {
		if err := checkSecretsOwner(s, caller, request.GetSession()); err != nil {
			return nil, err
		}
		if request.GetSession() != "" || tenant != "" {
			return s.Secrets(state.OwnerOf(tenant, request.GetSession())), nil
		}
		current, _ := s.Fleet()
		for name := range current.Tenants {
			secrets = append(secrets, s.Secrets(state.Owner{Tenant: name})...)
		}
		return secrets, nil
	})
	if err != nil {
		return nil, err
	}
	page := &pb.ListSecretsResponse{}
	for _, secret := range secrets {
		if described := describeSecret(caller, secret); described.GetName() > request.GetPageToken() && unsetOr(tenant, secret.GetTenant()) {
			page.Secrets = append(page.Secrets, described)
		}
	}
	slices.SortFunc(page.Secrets, func(a, b *pb.Secret) int { return cmp.Compare(a.GetName(), b.GetName()) })
	if size := pageSize(request.GetPageSize()); len(page.Secrets) > size {
		page.Secrets, page.NextPageToken = page.Secrets[:size], page.Secrets[size-1].GetName()
	}
	return page, nil
}

// describeSecret tells a tenant the names of no tokens but its own.
func describeSecret(caller authz.Caller, secret *wire.SealedSecret) *pb.Secret {
	who := secret.GetUpdatedBy()
	if caller.Confined() && !strings.HasPrefix(who, caller.Tenant+"/") {
		who = "an operator"
	}
	return &pb.Secret{
		Name: secret.GetTenant() + "/" + secret.GetName(), Session: secret.GetSession(), Version: secret.GetVersion(),
		UpdatedAt: timestamppb.New(time.Unix(0, secret.GetUpdatedUnixNano())), UpdatedBy: who,
	}
}

// seal refuses a value that would not reach the origin as it is. Its errors never quote the value.
func (b *Backend) seal(caller authz.Caller, secret *wire.SealedSecret, value string) error {
	switch {
	case value == "":
		return errors.New("its value is empty")
	case len(value) > api.MaxSecretBytes:
		return fmt.Errorf("its value is over %d bytes, which is more than origins accept in a header", api.MaxSecretBytes)
	case strings.ContainsFunc(value, unicode.IsControl):
		return errors.New("its value has a line break or another control character, and so cannot go in a header; give the token alone, on one line")
	case strings.TrimSpace(value) != value:
		return errors.New("its value begins or ends with a space, which a header would lose; remove that")
	}
	secret.UpdatedBy = caller.Name
	secret.SealedBy, secret.Sealed = b.Keyring.Seal(nodesync.SecretPurpose(secret), []byte(value))
	return nil
}

// sealFirstSecrets adds the secrets of new sessions to the command that creates them.
func (b *Backend) sealFirstSecrets(caller authz.Caller, create *wire.CreateSessions, given []*pb.SessionSecrets) error {
	if len(given) > 0 && len(given) != len(create.GetIds()) {
		return invalid("secrets has %d entries for %d sessions; give one for each, even if it is empty", len(given), len(create.GetIds()))
	}
	for i, secrets := range given {
		if len(secrets.GetValues()) > state.MaxSessionSecrets {
			return invalid("cannot create session %d of %d: a session may have %d secrets", i+1, len(given), state.MaxSessionSecrets)
		}
		for _, name := range slices.Sorted(maps.Keys(secrets.GetValues())) {
			if fleet.ValidateName(name) != nil {
				return invalid("cannot create session %d of %d: a secret's name is of lower-case letters, digits and hyphens, without the tenant", i+1, len(given))
			}
			secret := &wire.SealedSecret{Tenant: fleet.TenantOf(create.GetSpecs()[i].GetPool()), Session: create.GetIds()[i], Name: name}
			if err := b.seal(caller, secret, secrets.GetValues()[name]); err != nil {
				return invalid("cannot create session %d of %d: secret %s: %w", i+1, len(given), name, err)
			}
			create.Secrets = append(create.Secrets, secret)
		}
	}
	return nil
}

// withoutValues is the request as it may be hashed: a digest in the log would let a weak secret be guessed.
// It has no traceparent either, since a repeat may come from another span.
func withoutValues(request *pb.CreateSessionsRequest) *pb.CreateSessionsRequest {
	blanked := &pb.CreateSessionsRequest{IdempotencyKey: request.GetIdempotencyKey()}
	for _, spec := range request.GetSessions() {
		if spec.GetTraceparent() != "" {
			spec = proto.CloneOf(spec)
			spec.Traceparent = ""
		}
		blanked.Sessions = append(blanked.Sessions, spec)
	}
	for _, secrets := range request.GetSecrets() {
		names := map[string]string{}
		for name := range secrets.GetValues() {
			names[name] = ""
		}
		blanked.Secrets = append(blanked.Secrets, &pb.SessionSecrets{Values: names})
	}
	return blanked
}

// missingSecrets warns of each destination in an applied fleet whose credential has no secret yet.
func (b *Backend) missingSecrets(caller authz.Caller, applied *pb.Fleet) (warnings []string) {
	b.State.Read(func(s *state.State) {
		for _, d := range applied.GetDestinations() {
			tenant, name := d.GetTenant(), d.GetCredential().GetSecret()
			if name != "" && (!caller.Confined() || tenant == caller.Tenant) && len(warnings) < maxWarnings && s.Secret(state.Owner{Tenant: tenant}, name) == nil {
				warnings = append(warnings, fmt.Sprintf("destination %s/%s needs secret %s, and its tenant has none; run `bulkhead secret put %[1]s/%[3]s`, or give each session its own",
					tenant, d.GetName(), name))
			}
		}
	})
	return warnings
}
