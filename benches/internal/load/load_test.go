package load

import (
	"errors"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/protobuf/proto"
)

// Enough requests of this size exceed the server's flow-control window.
var service = strings.Repeat("s", 2000)

func dialHealth(t *testing.T) *Generator {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server, checker := grpc.NewServer(), health.NewServer()
	checker.SetServingStatus(service, healthpb.HealthCheckResponse_NOT_SERVING)
	healthpb.RegisterHealthServer(server, checker)
	go server.Serve(listener)
	t.Cleanup(server.Stop)
	generator, err := Dial(Pipelined(listener.Addr().String(), healthpb.Health_Check_FullMethodName))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(generator.Close)
	return generator
}

func TestEachReplyReachesTheCheckOfItsOwnCall(t *testing.T) {
	var checked atomic.Int64
	expect := func(service string, want healthpb.HealthCheckResponse_ServingStatus) *Call {
		return NewCall(&healthpb.HealthCheckRequest{Service: service}, func(encoded []byte) error {
			var reply healthpb.HealthCheckResponse
			if err := proto.Unmarshal(encoded, &reply); err != nil || reply.Status != want {
				t.Errorf("got %v and %v, want %v", reply.Status, err, want)
			}
			checked.Add(1)
			return nil
		})
	}
	var calls []*Call
	for range 1000 {
		calls = append(calls,
			expect("", healthpb.HealthCheckResponse_SERVING), expect(service, healthpb.HealthCheckResponse_NOT_SERVING))
	}
	if err := dialHealth(t).Each(t.Context(), calls); err != nil || checked.Load() != int64(len(calls)) {
		t.Fatalf("checked %d of %d replies: %v", checked.Load(), len(calls), err)
	}
}

func TestAFailedCheckFailsTheRun(t *testing.T) {
	wrong := errors.New("wrong")
	call := NewCall(&healthpb.HealthCheckRequest{}, func([]byte) error { return wrong })
	if err := dialHealth(t).Each(t.Context(), []*Call{call}); !errors.Is(err, wrong) {
		t.Fatalf("got %v", err)
	}
}

func TestAnErrorStatusFailsTheRun(t *testing.T) {
	call := NewCall(&healthpb.HealthCheckRequest{Service: "absent"}, func([]byte) error { return nil })
	if err := dialHealth(t).Each(t.Context(), []*Call{call}); err == nil || !strings.Contains(err.Error(), `status "5"`) {
		t.Fatalf("got %v", err)
	}
}
