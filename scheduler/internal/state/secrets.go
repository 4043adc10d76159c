package state

import (
	"cmp"
	"maps"
	"slices"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	// MaxSessionSecrets is how many secrets of its own a session may have.
	MaxSessionSecrets = 16
	maxTenantSecrets  = 256
	// These bound what every server and gateway keeps in memory. A tenant's share includes its sessions'.
	maxTenantSecretBytes = 64 << 20
	maxFleetSecretBytes  = 512 << 20
	// secretOverhead is what a secret counts for beyond its sealed value.
	secretOverhead = 256
)

// Owner is a tenant or a session. Only one field is set.
type Owner struct{ Tenant, Session string }

// OwnerOf returns the session if one is named, and otherwise the tenant.
func OwnerOf(tenant, session string) Owner {
	if session != "" {
		return Owner{Session: session}
	}
	return Owner{Tenant: tenant}
}

// vault holds the sealed secrets. Each owner's are sorted by name, in a slice that is never modified.
type vault struct {
	byOwner       map[Owner][]*wire.SealedSecret
	bytesByTenant map[string]int
	bytes         int
}

func newVault() vault {
	return vault{byOwner: map[Owner][]*wire.SealedSecret{}, bytesByTenant: map[string]int{}}
}

func weigh(secret *wire.SealedSecret) int {
	if secret == nil {
		return 0
	}
	return len(secret.GetSealed()) + secretOverhead
}

// FindSecret searches one owner's secrets.
func FindSecret(secrets []*wire.SealedSecret, name string) (at int, found bool) {
	return slices.BinarySearchFunc(secrets, name, func(secret *wire.SealedSecret, name string) int { return cmp.Compare(secret.GetName(), name) })
}

// replace puts secret, which may be nil, in the place of the owner's secret of that name.
func (v *vault) replace(owner Owner, name string, secret *wire.SealedSecret) {
	secrets := slices.Clone(v.byOwner[owner])
	at, found := FindSecret(secrets, name)
	if found {
		v.charge(secrets[at], -1)
		secrets = slices.Delete(secrets, at, at+1)
	}
	if secret != nil {
		v.charge(secret, +1)
		secrets = slices.Insert(secrets, at, secret)
	}
	if v.byOwner[owner] = secrets; len(secrets) == 0 {
		delete(v.byOwner, owner)
	}
}

func (v *vault) put(secret *wire.SealedSecret) {
	v.replace(OwnerOf(secret.GetTenant(), secret.GetSession()), secret.GetName(), secret)
}

func (v *vault) charge(secret *wire.SealedSecret, sign int) {
	v.bytes += sign * weigh(secret)
	count(v.bytesByTenant, secret.GetTenant(), sign*weigh(secret))
}

// checkRoom takes how many bytes each tenant would gain.
func (v *vault) checkRoom(growth map[string]int) error {
	total := v.bytes
	for _, tenant := range slices.Sorted(maps.Keys(growth)) {
		if total += growth[tenant]; v.bytesByTenant[tenant]+growth[tenant] > maxTenantSecretBytes {
			return transport.Errorf(connect.CodeResourceExhausted, "tenant %s and its sessions may have %d MiB of secrets, and this would be more; delete some, or wait for sessions to end", tenant, maxTenantSecretBytes>>20)
		}
	}
	if total > maxFleetSecretBytes {
		return transport.Errorf(connect.CodeResourceExhausted, "the fleet has no room for more secrets; delete some, or wait for sessions to end")
	}
	return nil
}

// sortedSecrets lists the secrets of a copy of byOwner, tenants' first.
func sortedSecrets(byOwner map[Owner][]*wire.SealedSecret) (secrets []*wire.SealedSecret) {
	order := func(a, b Owner) int {
		return cmp.Or(cmp.Compare(a.Session, b.Session), cmp.Compare(a.Tenant, b.Tenant))
	}
	for _, owner := range slices.SortedFunc(maps.Keys(byOwner), order) {
		secrets = append(secrets, byOwner[owner]...)
	}
	return secrets
}

// Secrets returns an owner's secrets by name. The caller may keep them, and must not change them.
func (s *State) Secrets(owner Owner) []*wire.SealedSecret { return s.vault.byOwner[owner] }

// Secret returns one of them, or nil.
func (s *State) Secret(owner Owner, name string) *wire.SealedSecret {
	if at, found := FindSecret(s.Secrets(owner), name); found {
		return s.Secrets(owner)[at]
	}
	return nil
}

func (s *State) checkOwner(tenant, id string) error {
	if err := s.checkScope(fleet.Scope{Kind: api.ScopeTenant, Name: tenant}); err != nil || id == "" {
		return err
	}
	switch session, err := s.Session(id); {
	case err != nil:
		return err
	case session.Tenant() != tenant:
		return transport.Errorf(connect.CodeInvalidArgument, "session %s is not tenant %s's; name the secret as %s/NAME", id, tenant, session.Tenant())
	case session.Ended():
		return refuse(api.RefusalNotRunning, "session %s has no secrets any more: %s", id, s.Fate(session))
	}
	return nil
}

func (s *State) putSecret(secret *wire.SealedSecret) (stored *wire.SealedSecret, err error) {
	if err := s.checkOwner(secret.GetTenant(), secret.GetSession()); err != nil {
		return nil, err
	}
	owner, whose, limit := OwnerOf(secret.GetTenant(), secret.GetSession()), "a tenant", maxTenantSecrets
	if owner.Session != "" {
		whose, limit = "a session", MaxSessionSecrets
	}
	old := s.Secret(owner, secret.GetName())
	if old == nil && len(s.Secrets(owner)) >= limit {
		return nil, transport.Errorf(connect.CodeResourceExhausted, "%s may have %d secrets, and this would be more; delete one", whose, limit)
	}
	if err := s.vault.checkRoom(map[string]int{secret.GetTenant(): weigh(secret) - weigh(old)}); err != nil {
		return nil, err
	}
	return s.storeSecret(secret), nil
}

func (s *State) storeSecret(secret *wire.SealedSecret) *wire.SealedSecret {
	owner := OwnerOf(secret.GetTenant(), secret.GetSession())
	secret = proto.CloneOf(secret)
	secret.UpdatedUnixNano, secret.Version = s.now, s.Secret(owner, secret.GetName()).GetVersion()+1
	s.vault.put(secret)
	s.changes.secrets = append(s.changes.secrets, owner)
	return secret
}

// checkFirstSecrets decides whether the sessions that a command creates may have the secrets that it brings.
func (s *State) checkFirstSecrets(command *wire.CreateSessions) error {
	if len(command.GetSecrets()) == 0 {
		return nil
	}
	tenants, counts, growth := map[string]string{}, map[string]int{}, map[string]int{}
	for i, id := range command.GetIds() {
		tenants[id] = fleet.TenantOf(command.GetSpecs()[i].GetPool())
	}
	for _, secret := range command.GetSecrets() {
		id := secret.GetSession()
		counts[id]++
		if tenant, isNew := tenants[id]; !isNew || tenant != secret.GetTenant() || counts[id] > MaxSessionSecrets {
			return transport.Errorf(connect.CodeInvalidArgument, "each secret must be that of a new session, which may have %d", MaxSessionSecrets)
		}
		growth[secret.GetTenant()] += weigh(secret)
	}
	return s.vault.checkRoom(growth)
}

func (s *State) deleteSecret(command *wire.DeleteSecret) error {
	if err := s.checkOwner(command.GetTenant(), command.GetSession()); err != nil {
		return err
	}
	owner := OwnerOf(command.GetTenant(), command.GetSession())
	if s.Secret(owner, command.GetName()) == nil {
		return notFound("secret", command.GetTenant()+"/"+command.GetName(), "`bulkhead secret list` shows a tenant's, and with --session a session's")
	}
	s.vault.replace(owner, command.GetName(), nil)
	s.changes.secrets = append(s.changes.secrets, owner)
	return nil
}

func (s *State) dropSecrets(owner Owner) {
	secrets := s.Secrets(owner)
	if len(secrets) == 0 {
		return
	}
	for _, secret := range secrets {
		s.vault.charge(secret, -1)
	}
	delete(s.vault.byOwner, owner)
	s.changes.secrets = append(s.changes.secrets, owner)
}

// dropOrphanedSecrets keeps whoever takes a deleted tenant's name from inheriting its secrets.
func (s *State) dropOrphanedSecrets(was *fleet.Compiled) {
	for _, tenant := range was.Spec.GetTenants() {
		if s.fleet.Tenants[tenant.GetName()] == nil {
			s.dropSecrets(Owner{Tenant: tenant.GetName()})
		}
	}
}
