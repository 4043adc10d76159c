package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"sync"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

const (
	// Further connections wait in the listener's backlog.
	maxForwardedConnections = 256
	forwardBufferBytes      = 32 << 10
)

type forwardStream = connect.BidiStreamForClientSimple[pb.ForwardRequest, pb.ForwardResponse]

func (a *app) forwardCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "forward ID [LOCAL:]PORT",
		Aliases: []string{"port-forward"},
		Short:   "Forward a port on 127.0.0.1 to a port in a session",
		Long: `Forward a port on 127.0.0.1 to a port in a session.
It carries 256 connections at a time, until it is interrupted or the session ends.
With --json it prints session, address and port.`,
		Example: `  bulkhead session forward "$ID" 8080
  bulkhead session forward "$ID" 0:8080    # picks a free local port`,
		Args: takes("ID", "PORT"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			local, remote, err := parsePorts(args[1])
			if err != nil {
				return err
			}
			if err := a.awaitStart(ctx, args[0]); err != nil {
				return err
			}
			return a.forward(ctx, args[0], local, remote)
		}),
	}
}

func parsePorts(text string) (local, remote uint16, err error) {
	localText, remoteText, both := strings.Cut(text, ":")
	if !both {
		remoteText = localText
	}
	localPort, localErr := strconv.ParseUint(localText, 10, 16)
	remotePort, remoteErr := strconv.ParseUint(remoteText, 10, 16)
	if localErr != nil || remoteErr != nil || remotePort == 0 {
		return 0, 0, usagef("cannot use %q as ports: write PORT or LOCAL:PORT, from 1 to 65535; LOCAL may be 0", text)
	}
	return uint16(localPort), uint16(remotePort), nil
}

// forward serves until it is interrupted, which is its success, or until the session ends.
func (a *app) forward(ctx context.Context, id string, local, remote uint16) error {
	session, err := a.getSession(ctx, id)
	if err != nil {
		return err
	}
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: int(local)})
	if err != nil {
		return fmt.Errorf("cannot forward: %w; write 0:%d to pick a free local port", err, remote)
	}
	defer listener.Close()

	var workers sync.WaitGroup
	defer workers.Wait()
	interrupted, release := interruptible(ctx)
	defer release()
	ctx, fail := context.WithCancelCause(interrupted)
	defer fail(nil)
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	workers.Go(func() {
		ended, err := a.await(ctx, session, func(*pb.Session) bool { return false })
		if err == nil {
			err = fmt.Errorf("cannot forward: session %s is %s", id, formatOutcome(ended))
		}
		fail(err)
	})

	address := listener.Addr().String()
	err = a.printItem(map[string]any{"session": id, "address": address, "port": remote}, func(p *page) {
		p.linef("Forwarding %s to port %d of session %s", address, remote, id)
	})
	for slots := make(chan struct{}, maxForwardedConnections); err == nil; {
		var conn *net.TCPConn
		if conn, err = listener.AcceptTCP(); err == nil {
			slots <- struct{}{}
			workers.Go(func() {
				defer func() { <-slots }()
				if err := a.relay(ctx, conn, &pb.ForwardRequest{Session: id, Port: uint32(remote)}); err != nil && ctx.Err() == nil {
					a.report(fmt.Errorf("connection from %s: %w", conn.RemoteAddr(), err))
				}
			})
		}
	}
	if interrupted.Err() != nil {
		return nil
	}
	return causeOr(ctx, err)
}

// relay carries one connection until the guest has no more to send. A local peer that leaves is no error.
func (a *app) relay(ctx context.Context, conn *net.TCPConn, target *pb.ForwardRequest) error {
	defer conn.Close()
	// Unless the guest's side ends in good order, the peer gets a reset: what it has is not all there was.
	_ = conn.SetLinger(0)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer a.explainWake(ctx, target.Session)()
	stream, err := a.client.Guest.Forward(ctx)
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() {
		_ = conn.Close()
		_ = stream.CloseResponse()
	})
	go func() {
		if sendConnection(stream, target, conn) != nil {
			cancel()
		}
	}()
	for {
		response, err := stream.Receive()
		switch {
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, io.EOF) && connect.CodeOf(err) == connect.CodeUnknown:
			_ = conn.SetLinger(-1)
			return nil
		case err != nil:
			return err
		}
		if _, err := conn.Write(response.Data); err != nil {
			return nil
		}
	}
}

// sendConnection fails only if the local peer does. Why a stream failed is for Receive to say.
func sendConnection(stream *forwardStream, target *pb.ForwardRequest, conn io.Reader) error {
	open := stream.Send(target) == nil
	for buffer := make([]byte, forwardBufferBytes); open; {
		n, err := conn.Read(buffer)
		if errors.Is(err, io.EOF) {
			_ = stream.CloseRequest()
			return nil
		}
		if err != nil {
			return err
		}
		open = stream.Send(&pb.ForwardRequest{Data: buffer[:n]}) == nil
	}
	return nil
}
