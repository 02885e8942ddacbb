// Package load sends pre-encoded calls, as raw HTTP/2 frames or HTTP/1.1, and checks every reply.
// It costs far less per call than a server does, so one core of it can saturate one of theirs.
package load

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"
)

// Target is one method of one server, and the shape of the load on it.
type Target struct {
	// Method is a path, such as "/grpc.health.v1.Health/Check".
	Address, Method string
	// JSON chooses HTTP/1.1 in place of gRPC.
	JSON bool
	// TLS and Token are for a gRPC server that authenticates its callers.
	TLS   *tls.Config
	Token string
	// Each of the Connections has Depth calls in flight.
	Connections, Depth int
}

// Pipelined is enough gRPC load to keep a server's core busy.
func Pipelined(address, method string) Target {
	return Target{Address: address, Method: method, Connections: 8, Depth: 16}
}

type connection interface {
	// run keeps up to depth calls in flight until next returns nil and every reply has been checked.
	run(depth int, next func() *Call) error
	Close() error
}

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
	conns []connection
	depth int
	// sent carries on from one burst to the next, so that short bursts still visit every call.
	sent atomic.Int64
}

// Dial connects to a server.
func Dial(target Target) (*Generator, error) {
	g := &Generator{depth: target.Depth}
	for range target.Connections {
		var c connection
		var err error
		if target.JSON {
			c, err = dialHTTP1(target.Address)
		} else {
			c, err = dial(target)
		}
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
		_ = c.Close()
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
func Sample(ctx context.Context, interval time.Duration, call func() error) ([]time.Duration, error) {
	var latencies []time.Duration
	for ctx.Err() == nil || latencies == nil {
		start := time.Now()
		if err := call(); err != nil {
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
		group.Go(func() error { return c.run(g.depth, next) })
	}
	return group.Wait()
}
