// These tests script a server, for what a real daemon cannot be made to do on cue.
// tests/deploy runs the client against the daemon itself.
package imgmeta_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"imgmeta.example/client/imgmeta"
	pb "imgmeta.example/client/imgmetav1"
)

// turn is one stream: its messages, then its ending.
type turn[T any] struct {
	messages []*T
	end      error
}

type scripted struct {
	pb.UnimplementedImageMetadataServiceServer
	resolve  func(context.Context) error
	images   []turn[pb.WatchImageResponse]
	bindings []turn[pb.WatchBindingsResponse]
	digests  []turn[pb.WatchDigestsResponse]
	cursors  chan string
	pages    map[string]*pb.ListBindingsResponse
	streams  atomic.Int32
	hungUp   chan struct{}
}

func (s *scripted) ResolveDigest(ctx context.Context, _ *pb.ResolveDigestRequest) (*pb.ResolveDigestResponse, error) {
	return &pb.ResolveDigestResponse{}, s.resolve(ctx)
}

func (s *scripted) ListBindings(_ context.Context, request *pb.ListBindingsRequest) (*pb.ListBindingsResponse, error) {
	return s.pages[request.PageToken], nil
}

func (s *scripted) WatchImage(_ *pb.WatchImageRequest, stream grpc.ServerStreamingServer[pb.WatchImageResponse]) error {
	return play(s, s.images, stream)
}

func (s *scripted) WatchBindings(_ *pb.WatchBindingsRequest, stream grpc.ServerStreamingServer[pb.WatchBindingsResponse]) error {
	return play(s, s.bindings, stream)
}

func (s *scripted) WatchDigests(request *pb.WatchDigestsRequest, stream grpc.ServerStreamingServer[pb.WatchDigestsResponse]) error {
	s.cursors <- request.Cursor
	return play(s, s.digests, stream)
}

var errStayOpen = errors.New("stay open")

func play[T any](s *scripted, turns []turn[T], stream grpc.ServerStreamingServer[T]) error {
	current := turns[s.streams.Add(1)-1]
	for _, message := range current.messages {
		if err := stream.Send(message); err != nil {
			return err
		}
	}
	if current.end == errStayOpen {
		<-stream.Context().Done()
		close(s.hungUp)
	}
	return current.end
}

func serve(t *testing.T, script *scripted) *imgmeta.Client {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	script.hungUp = make(chan struct{})
	server := grpc.NewServer()
	pb.RegisterImageMetadataServiceServer(server, script)
	go server.Serve(listener)
	t.Cleanup(server.Stop)
	return connect(t, listener.Addr().String())
}

func connect(t *testing.T, address string) *imgmeta.Client {
	t.Helper()
	client, err := imgmeta.New(address, imgmeta.WithLogger(slog.New(slog.NewTextHandler(io.Discard, nil))))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close() })
	return client
}

func failure(code codes.Code, reason imgmeta.Reason, retryAfter time.Duration) error {
	s, err := status.New(code, "scripted").WithDetails(
		&errdetails.ErrorInfo{Domain: "imgmeta", Reason: string(reason)},
		&errdetails.RetryInfo{RetryDelay: durationpb.New(retryAfter)})
	if err != nil {
		panic(err)
	}
	return s.Err()
}

var (
	draining = failure(codes.Unavailable, imgmeta.ErrShuttingDown, 0)
	refused  = failure(codes.PermissionDenied, imgmeta.ErrCredentialsRejected, 0)
)

func TestErrorsKeepTheirReasonAndCode(t *testing.T) {
	for _, c := range []struct {
		sent, want error
		retryable  bool
		retryAfter time.Duration
	}{
		{refused, imgmeta.ErrCredentialsRejected, false, 0},
		{failure(codes.ResourceExhausted, imgmeta.ErrRateLimited, time.Minute), imgmeta.ErrRateLimited, true, time.Minute},
		{failure(codes.Unavailable, "NEWER_REASON", 0), imgmeta.Reason("NEWER_REASON"), true, 0},
		{status.Error(codes.Unavailable, "from a proxy"), imgmeta.ErrDaemonUnreachable, true, 0},
		{status.Error(codes.DeadlineExceeded, "late"), context.DeadlineExceeded, true, 0},
		{status.Error(codes.Canceled, "gone"), context.Canceled, false, 0},
	} {
		client := serve(t, &scripted{resolve: func(context.Context) error { return c.sent }})
		_, err := client.API().ResolveDigest(context.Background(), &pb.ResolveDigestRequest{})
		err = fmt.Errorf("wrapped: %w", err)

		var typed *imgmeta.Error
		if !errors.Is(err, c.want) || errors.Is(err, imgmeta.ErrImageNotFound) || !errors.As(err, &typed) {
			t.Fatalf("%v should match %v and nothing else", err, c.want)
		}
		if imgmeta.Retryable(err) != c.retryable || typed.RetryAfter != c.retryAfter || status.Code(err) != status.Code(c.sent) {
			t.Errorf("%v: retryable %t after %s, code %s", err, imgmeta.Retryable(err), typed.RetryAfter, status.Code(err))
		}
	}
}

func TestEveryCallCarriesADeadlineAndTheCallersWins(t *testing.T) {
	left := make(chan time.Duration, 1)
	client := serve(t, &scripted{resolve: func(ctx context.Context) error {
		deadline, _ := ctx.Deadline()
		left <- time.Until(deadline)
		return nil
	}})
	patient, cancel := context.WithTimeout(context.Background(), time.Hour)
	defer cancel()

	for ctx, most := range map[context.Context]time.Duration{context.Background(): 8 * time.Second, patient: time.Hour} {
		if _, err := client.API().ResolveDigest(ctx, &pb.ResolveDigestRequest{}); err != nil {
			t.Fatal(err)
		}
		if got := <-left; got > most || got < most/100 {
			t.Errorf("the server had %s, want up to %s", got, most)
		}
	}
}

func TestWaitReadySaysWhyItGaveUp(t *testing.T) {
	client := connect(t, "unix:"+filepath.Join(t.TempDir(), "absent.sock"))
	if _, err := client.API().Explain(context.Background(), &pb.ExplainRequest{}); !errors.Is(err, imgmeta.ErrDaemonUnreachable) {
		t.Fatalf("got %v", err)
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	if err := client.WaitReady(ctx); !errors.Is(err, context.DeadlineExceeded) || !errors.Is(err, imgmeta.ErrDaemonUnreachable) {
		t.Fatalf("got %v", err)
	}
}

func TestBadOptionsFailAtOnce(t *testing.T) {
	blank := filepath.Join(t.TempDir(), "blank")
	if err := os.WriteFile(blank, []byte("\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	for want, options := range map[string][]imgmeta.Option{
		"needs WithTLS":      {imgmeta.WithTokenFile(blank)},
		"no PEM certificate": {imgmeta.WithTLS(blank)},
		"no such file":       {imgmeta.WithTLS(blank + ".absent")},
		"holds no token":     {imgmeta.WithTLS(""), imgmeta.WithTokenFile(blank)},
		"client certificate": {imgmeta.WithTLS(""), imgmeta.WithClientCertificate(blank, blank)},
	} {
		if _, err := imgmeta.New("127.0.0.1:1", options...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}

func digests(values ...string) (updates []*pb.WatchImageResponse) {
	for _, digest := range values {
		updates = append(updates, &pb.WatchImageResponse{Tag: "v1", Digest: digest})
	}
	return updates
}

func TestWatchImageOutlivesInterruptionsButNotARefusal(t *testing.T) {
	const retryAfter = 500 * time.Millisecond
	client := serve(t, &scripted{images: []turn[pb.WatchImageResponse]{
		{digests("a"), failure(codes.ResourceExhausted, imgmeta.ErrRateLimited, retryAfter)},
		{digests("a", "b"), draining},
		{digests("b"), nil},
		{nil, status.Error(codes.Internal, "stream terminated by RST_STREAM")},
		{digests("a"), refused},
	}})
	var got []string
	var ending error
	began := time.Now()
	for update, err := range client.WatchImage(context.Background(), &pb.WatchImageRequest{}) {
		if ending = err; err == nil {
			got = append(got, update.Digest)
		}
		if update.GetDigest() == "b" && time.Since(began) < retryAfter {
			t.Error("reconnected sooner than the daemon asked")
		}
	}
	if !slices.Equal(got, []string{"a", "b", "a"}) || !errors.Is(ending, imgmeta.ErrCredentialsRejected) {
		t.Fatalf("got %v, then %v", got, ending)
	}
}

func TestLeavingAWatchClosesItsStream(t *testing.T) {
	for _, how := range []string{"break", "cancel", "close"} {
		script := &scripted{images: []turn[pb.WatchImageResponse]{{digests("a"), errStayOpen}}}
		client := serve(t, script)
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		var ending error
	watch:
		for _, err := range client.WatchImage(ctx, &pb.WatchImageRequest{}) {
			ending = err
			switch how {
			case "break":
				break watch
			case "cancel":
				cancel()
			case "close":
				client.Close()
			}
		}
		if how != "break" && !errors.Is(ending, context.Canceled) {
			t.Errorf("%s: ended with %v", how, ending)
		}
		select {
		case <-script.hungUp:
		case <-time.After(time.Minute):
			t.Fatalf("%s: the stream stayed open", how)
		}
	}
}

func TestWatchBindingsSquaresANewStreamWithTheOld(t *testing.T) {
	type event = pb.WatchBindingsResponse
	set := func(name, digest string) *event {
		binding := &pb.Binding{Workload: &pb.WorkloadRef{Name: name}, Digest: digest}
		return &event{Event: pb.WatchBindingsResponse_EVENT_SET, Binding: binding, NewDigest: digest != ""}
	}
	synced := &event{Event: pb.WatchBindingsResponse_EVENT_SYNCED}
	client := serve(t, &scripted{bindings: []turn[event]{
		{[]*event{set("kept", "a"), set("gone", "b"), synced}, draining},
		// Cut short, so it proves nothing about what is absent.
		{[]*event{set("added", "")}, draining},
		{[]*event{set("added", "c"), set("kept", "a"), synced, set("late", "b")}, refused},
	}})

	var got []string
	for e, err := range client.WatchBindings(context.Background(), "") {
		if err == nil {
			got = append(got, fmt.Sprint(e.Event, " ", e.Binding.GetWorkload().GetName(), " ", e.NewDigest))
		}
	}
	want := []string{
		"EVENT_SET kept true", "EVENT_SET gone true", "EVENT_SYNCED  false",
		"EVENT_SET added false",
		"EVENT_SET added true", "EVENT_SET kept false", "EVENT_REMOVED gone false", "EVENT_SYNCED  false",
		"EVENT_SET late true",
	}
	if !slices.Equal(got, want) {
		t.Fatalf("got\n%s", strings.Join(got, "\n"))
	}
}

func TestWatchBindingsNeverCallsADigestNewThatTheDaemonDoesNot(t *testing.T) {
	type event = pb.WatchBindingsResponse
	set := func(name, digest string, isNew bool, running ...string) *event {
		binding := &pb.Binding{Workload: &pb.WorkloadRef{Name: name}, Digest: digest}
		for _, digest := range running {
			binding.Running = append(binding.Running, &pb.RunningImage{Digest: digest, Count: 1})
		}
		return &event{Event: pb.WatchBindingsResponse_EVENT_SET, Binding: binding, NewDigest: isNew, NewRunningDigests: running}
	}
	client := serve(t, &scripted{bindings: []turn[event]{
		{[]*event{set("web", "a", true, "old")}, draining},
		{[]*event{
			// A cold daemon, and then an outage.
			set("web", "", false, "old"), set("web", "a", true, "old", "older"), set("web", "", false), set("web", "a", false),
			// The digest only moves to another workload.
			set("web", "b", true), set("job", "a", false),
		}, refused},
	}})

	var got []string
	for e, err := range client.WatchBindings(context.Background(), "") {
		if err == nil {
			if e.NewDigest {
				got = append(got, e.Binding.Digest)
			}
			got = append(got, e.NewRunningDigests...)
		}
	}
	if want := []string{"a", "old", "older", "b"}; !slices.Equal(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func TestListBindingsJoinsPages(t *testing.T) {
	const blind = "RBAC forbids cronjobs"
	client := serve(t, &scripted{pages: map[string]*pb.ListBindingsResponse{
		"":     {Bindings: []*pb.Binding{{Image: "a"}}, NextPageToken: "none", Warnings: []string{blind}},
		"none": {NextPageToken: "last", Warnings: []string{blind}},
		"last": {Bindings: []*pb.Binding{{Image: "b"}}},
	}})
	all, err := client.ListBindings(context.Background(), "", nil)
	if err != nil || len(all.Bindings) != 2 || all.Bindings[1].Image != "b" || !slices.Equal(all.Warnings, []string{blind}) {
		t.Fatalf("got %v, %v", all, err)
	}
}

func TestAFailureWithoutACodeIsNotOK(t *testing.T) {
	err := imgmeta.FromFailure(&pb.Failure{Reason: "IMAGE_NOT_FOUND"})
	if !errors.Is(err, imgmeta.ErrImageNotFound) || status.Code(err) != codes.Unknown || imgmeta.FromFailure(nil) != nil {
		t.Fatalf("got %v, code %s", err, status.Code(err))
	}
}

func TestWatchDigestsResumesAndRepeatsNothingAfterAReset(t *testing.T) {
	type event = pb.WatchDigestsResponse
	found := func(digest, cursor string, failure *pb.Failure) *event {
		return &event{Event: pb.WatchDigestsResponse_EVENT_DIGEST, Digest: digest, Cursor: cursor, Binding: &pb.Binding{Failure: failure}}
	}
	reset := &event{Event: pb.WatchDigestsResponse_EVENT_RESET, Cursor: "3"}
	script := &scripted{cursors: make(chan string, 3), digests: []turn[event]{
		{[]*event{found("a", "1", nil), found("b", "2", &pb.Failure{})}, draining},
		{[]*event{reset, found("b", "4", nil), found("a", "5", nil)}, draining},
		{[]*event{found("c", "6", nil)}, refused},
	}}
	var got []string
	for e, err := range serve(t, script).WatchDigests(context.Background(), &pb.WatchDigestsRequest{Cursor: "saved"}) {
		if err == nil {
			got = append(got, e.Digest+e.Cursor)
		}
	}
	got = append(got, <-script.cursors, <-script.cursors, <-script.cursors)
	if want := "[a1 b2 3 b4 c6 saved 2 5]"; fmt.Sprint(got) != want {
		t.Errorf("got %v, want %s", got, want)
	}
}
