package nomaddriver

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/nomaddriver/internal/plugpb"
)

// register serves the driver under the names that Nomad calls.
func (d *driver) register(server *grpc.Server) {
	server.RegisterService(&grpc.ServiceDesc{
		ServiceName: "hashicorp.nomad.plugins.base.proto.BasePlugin",
		Methods: []grpc.MethodDesc{
			constant("PluginInfo", introduction()),
			constant("ConfigSchema", pluginSchema),
			unary("SetConfig", d.configure),
		},
	}, nil)
	server.RegisterService(&grpc.ServiceDesc{
		ServiceName: "hashicorp.nomad.plugins.drivers.proto.Driver",
		Methods: []grpc.MethodDesc{
			constant("TaskConfigSchema", taskSchema),
			constant("Capabilities", capabilities),
			unary("StartTask", d.start),
			unary("RecoverTask", d.recover),
			unary("WaitTask", d.wait),
			unary("InspectTask", d.inspect),
			unary("SignalTask", d.signal),
			unary("StopTask", d.stop),
			unary("DestroyTask", d.destroy),
			unary("ExecTask", d.run),
		},
		Streams: []grpc.StreamDesc{
			feed("Fingerprint", d.fingerprint),
			feed("TaskEvents", d.sendEvents),
			feed("TaskStats", d.stats),
			{StreamName: "ExecTaskStreaming", ServerStreams: true, ClientStreams: true, Handler: func(_ any, stream grpc.ServerStream) error {
				return forNomad(d.exec(&grpc.GenericServerStream[plugpb.ExecInput, plugpb.ExecOutput]{ServerStream: stream}))
			}},
		},
	}, nil)
}

func unary[Request, Reply any](name string, handle func(context.Context, *Request) (*Reply, error)) grpc.MethodDesc {
	return grpc.MethodDesc{MethodName: name, Handler: func(_ any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
		request := new(Request)
		if err := decode(request); err != nil {
			return nil, err
		}
		reply, err := handle(ctx, request)
		return reply, forNomad(err)
	}}
}

// forNomad makes an error fit for a task's events and a terminal, since it may quote a guest.
func forNomad(err error) error {
	if _, ours := status.FromError(err); ours {
		return err
	}
	return status.Error(codes.Unknown, printable(messageOf(err)))
}

func constant[Reply any](name string, reply *Reply) grpc.MethodDesc {
	return unary(name, func(context.Context, *plugpb.Empty) (*Reply, error) { return reply, nil })
}

// feed is a method with one request and many replies.
func feed[Request, Reply any](name string, handle func(context.Context, *Request, func(*Reply) error) error) grpc.StreamDesc {
	return grpc.StreamDesc{StreamName: name, ServerStreams: true, Handler: func(_ any, stream grpc.ServerStream) error {
		request := new(Request)
		if err := stream.RecvMsg(request); err != nil {
			return err
		}
		return handle(stream.Context(), request, func(reply *Reply) error { return stream.SendMsg(reply) })
	}}
}
