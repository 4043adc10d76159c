package authz

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"strings"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// Veil returns the interceptor that keeps from a tenant what answers about its own things would
// let slip: operators' names, the reasons for holds that cover other tenants too, and the positions in page
// tokens and cursors, which count everyone's activity. It goes by the shape of a message, so no handler can forget it.
func Veil(store *state.Store) connect.Interceptor { return veil{store} }

type veil struct{ store *state.Store }

func (v veil) WrapUnary(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, request connect.AnyRequest) (connect.AnyResponse, error) {
		if !CallerOf(ctx).veiled() {
			return next(ctx, request)
		}
		if err := v.rewrite(request.Any(), "page_token", openPageToken); err != nil {
			return nil, err
		}
		if v.rewrite(request.Any(), "cursor", openPageToken) != nil {
			return nil, transport.Errorf(connect.CodeInvalidArgument, "the cursor is not valid; pass the one that the last reading with a tenant's token ended with")
		}
		response, err := next(ctx, request)
		if err != nil {
			return nil, veilError(err)
		}
		veilHolds(response.Any())
		return response, errors.Join(v.rewrite(response.Any(), "next_page_token", sealPageToken), v.rewrite(response.Any(), "cursor", sealPageToken))
	}
}

func (veil) WrapStreamingHandler(next connect.StreamingHandlerFunc) connect.StreamingHandlerFunc {
	return func(ctx context.Context, conn connect.StreamingHandlerConn) error {
		if !CallerOf(ctx).veiled() {
			return next(ctx, conn)
		}
		return veilError(next(ctx, veiledStream{conn}))
	}
}

func (veil) WrapStreamingClient(next connect.StreamingClientFunc) connect.StreamingClientFunc {
	return next
}

type veiledStream struct{ connect.StreamingHandlerConn }

func (s veiledStream) Send(message any) error {
	veilHolds(message)
	return s.StreamingHandlerConn.Send(message)
}

// veilHolds changes the answer itself, and replaces what it points to: the state may share that.
func veilHolds(answer any) {
	message, ok := answer.(proto.Message)
	if !ok || !eachHold(message.ProtoReflect(), func(hold *pb.Hold) bool { return state.ForTenants(hold) != hold }) {
		return
	}
	private := proto.Clone(message)
	eachHold(private.ProtoReflect(), func(hold *pb.Hold) bool {
		seen := state.ForTenants(hold)
		hold.Who, hold.Reason = seen.GetWho(), seen.GetReason()
		return false
	})
	proto.Reset(message)
	proto.Merge(message, private)
}

// eachHold visits the holds anywhere in a message, until visit returns true.
func eachHold(message protoreflect.Message, visit func(*pb.Hold) bool) (found bool) {
	if hold, ok := message.Interface().(*pb.Hold); ok {
		return visit(hold)
	}
	message.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		switch {
		case field.Message() == nil || field.IsMap():
		case field.IsList():
			for i := 0; i < value.List().Len() && !found; i++ {
				found = eachHold(value.List().Get(i).Message(), visit)
			}
		default:
			found = eachHold(value.Message(), visit)
		}
		return !found
	})
	return found
}

func veilError(err error) error {
	refusal := api.RefusalOf(err)
	failure, ok := errors.AsType[*connect.Error](err)
	if !ok || len(refusal.GetHolds()) == 0 {
		return err
	}
	message := failure.Message()
	for i, hold := range refusal.GetHolds() {
		refusal.Holds[i] = state.ForTenants(hold)
		message = strings.ReplaceAll(message, state.Account(hold), state.Account(refusal.Holds[i]))
	}
	return transport.Refuse(failure.Code(), refusal, "%s", message)
}

// rewrite passes a message's string field of this name, if it is set, through change.
func (v veil) rewrite(value any, name protoreflect.Name, change func(cipher.AEAD, string) (string, error)) error {
	message := value.(proto.Message).ProtoReflect()
	field := message.Descriptor().Fields().ByName(name)
	if field == nil || !message.Has(field) {
		return nil
	}
	seal, err := state.Query(v.store, pageSeal)
	if err != nil {
		return err
	}
	text, err := change(seal, message.Get(field).String())
	message.Set(field, protoreflect.ValueOfString(text))
	return err
}

// pageSeal is keyed by something that every server has and no tenant has seen, so paging outlasts a failover.
func pageSeal(s *state.State) (cipher.AEAD, error) {
	key, err := hkdf.Key(sha256.New, s.Cluster().GetCa().GetSealed(), nil, "page tokens", 32)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}

func sealPageToken(seal cipher.AEAD, token string) (string, error) {
	return base64.RawURLEncoding.EncodeToString(seal.Seal(nil, nil, []byte(token), nil)), nil
}

func openPageToken(seal cipher.AEAD, token string) (string, error) {
	sealed, decodeErr := base64.RawURLEncoding.DecodeString(token)
	opened, err := seal.Open(nil, nil, sealed, nil)
	if decodeErr != nil || err != nil {
		return "", transport.Errorf(connect.CodeInvalidArgument, "page_token is not valid; pass the next_page_token of the previous page")
	}
	return string(opened), nil
}
