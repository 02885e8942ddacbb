// Package imgmetatest is an in-memory daemon for the tests of code that uses the imgmeta client.
//
// It answers ResolvePod, GetImageConfig, ResolveDigest, ListBindings, WatchBindings and WatchDigests
// from what a test has put in. Every other call is Unimplemented. It matches images by their exact
// spelling, and knows of pull secrets only their names.
package imgmetatest

import (
	"context"
	"net"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/test/bufconn"

	"imgmeta.example/client/imgmeta"
	pb "imgmeta.example/client/imgmetav1"
)

// Server is safe for concurrent use, and stops when its test ends.
type Server struct {
	client *imgmeta.Client

	mutex  sync.Mutex
	images map[string]stored
	// Every change to the bindings, in order. It only grows, so watches may share it.
	changes []change
	// Closed and replaced at each change.
	changed chan struct{}
}

// service keeps the gRPC methods out of Server's own.
type service struct {
	pb.UnimplementedImageMetadataServiceServer
	server *Server
}

// NewServer starts a server that knows no image.
func NewServer(t testing.TB) *Server {
	t.Helper()
	s := &Server{images: map[string]stored{}, changed: make(chan struct{})}
	listener, server := bufconn.Listen(1<<20), grpc.NewServer()
	pb.RegisterImageMetadataServiceServer(server, service{server: s})
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go server.Serve(listener)
	t.Cleanup(server.Stop)

	dial := func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }
	client, err := imgmeta.New("passthrough:///imgmetatest", imgmeta.WithDialOptions(grpc.WithContextDialer(dial)))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close() })
	s.client = client
	return s
}

// Client returns the real client, connected to this server.
func (s *Server) Client() *imgmeta.Client {
	return s.client
}
