// Package load sends pre-encoded gRPC calls as raw HTTP/2 frames and checks every reply.
// It costs far less per call than a server does, so one core of it can saturate one of theirs.
package load

import (
	"context"
	"encoding/binary"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"
)

// The shape of a load: Connections, each with Depth calls in flight.
const (
	Connections = 8
	Depth       = 16
)

// Call is an encoded request, and the test that its reply must pass.
type Call struct {
	request []byte
	check   func(reply []byte) error
}

// NewCall encodes a request, which must fit in one frame.
func NewCall(request proto.Message, check func(reply []byte) error) *Call {
	framed, err := proto.MarshalOptions{}.MarshalAppend(make([]byte, prefixSize), request)
	if err != nil {
		panic(err) // Only a string that is not UTF-8 fails, and the scenarios make none.
	}
	binary.BigEndian.PutUint32(framed[1:], uint32(len(framed)-prefixSize))
	return &Call{framed, check}
}

// Generator calls one method of one server. It answers keepalive pings only while it is calling,
// so it must not be left idle for a minute.
type Generator struct {
	conns []*conn
	// sent carries on from one burst to the next, so that short bursts still visit every call.
	sent atomic.Int64
}

// Dial connects to a server. The method is a path, such as "/grpc.health.v1.Health/Check".
func Dial(address, method string) (*Generator, error) {
	g := &Generator{}
	for range Connections {
		c, err := dial(address, method)
		if err != nil {
			g.Close()
			return nil, err
		}
		g.conns = append(g.conns, c)
	}
	return g, nil
}

// Close drops the connections.
func (g *Generator) Close() {
	for _, c := range g.conns {
		_ = c.socket.Close()
	}
}

// Each makes every call once.
func (g *Generator) Each(ctx context.Context, calls []*Call) error {
	var taken atomic.Int64
	return g.run(ctx, func() *Call {
		if i := taken.Add(1) - 1; i < int64(len(calls)) {
			return calls[i]
		}
		return nil
	})
}

// Burst cycles through calls at full speed for a time, and returns how many were answered.
func (g *Generator) Burst(ctx context.Context, calls []*Call, length time.Duration) (int, error) {
	var over atomic.Bool
	defer time.AfterFunc(length, func() { over.Store(true) }).Stop()
	before := g.sent.Load()
	err := g.run(ctx, func() *Call {
		if over.Load() {
			return nil
		}
		return g.cycle(calls)
	})
	return int(g.sent.Load() - before), err
}

// Sample makes one call per interval until ctx ends, and returns the latencies. A slow reply also
// counts for the calls that it held up, or a long stall would weigh as little as a short one.
func (g *Generator) Sample(ctx context.Context, calls []*Call, interval time.Duration) ([]time.Duration, error) {
	var latencies []time.Duration
	for ctx.Err() == nil {
		pending := g.cycle(calls)
		start := time.Now()
		err := g.conns[0].run(1, func() (call *Call) {
			call, pending = pending, nil
			return call
		})
		if err != nil {
			return nil, err
		}
		took := time.Since(start)
		latencies = append(latencies, took)
		for held := took - interval; held >= interval; held -= interval {
			latencies = append(latencies, held)
		}
		time.Sleep(interval - took)
	}
	return latencies, nil
}

func (g *Generator) cycle(calls []*Call) *Call {
	return calls[g.sent.Add(1)%int64(len(calls))]
}

func (g *Generator) run(ctx context.Context, next func() *Call) error {
	defer context.AfterFunc(ctx, g.Close)()
	var group errgroup.Group
	for _, c := range g.conns {
		group.Go(func() error { return c.run(Depth, next) })
	}
	return group.Wait()
}
