// Package imgmeta asks the imgmeta daemon what is in a container image, with the credentials that a
// given pod would pull it with.
//
// The methods of [Client] take Kubernetes types and keep watches alive. [Client.API] reaches the
// rest of the gRPC API over the same connection.
package imgmeta

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/client/imgmetav1"
)

const (
	// The daemon plans its answer by the caller's deadline, so every call carries one.
	defaultTimeout = 8 * time.Second
	// Room for the largest artifact that the daemon sends, 16 MiB, and its manifest.
	maxMessageSize = 32 << 20
	readyInterval  = 100 * time.Millisecond
)

// Interface is what a [*Client] does, for code that takes one as a dependency. It may gain methods,
// so embed it in a fake of your own, or use the package imgmetatest.
type Interface interface {
	ResolvePod(ctx context.Context, pod *corev1.Pod) ([]Container, error)
	InspectPod(ctx context.Context, pod *corev1.Pod, options ...PodOption) (*Pod, error)
	InspectObject(ctx context.Context, namespace string, object []byte, options ...PodOption) (*Pod, error)
	ResolveContainer(ctx context.Context, namespace string, container *corev1.Container, podSpec *corev1.PodSpec, options ...PodOption) (Container, error)
	GetImageConfig(ctx context.Context, namespace string, container *corev1.Container, podSpec *corev1.PodSpec) (*imgmetav1.ImageConfig, error)
	ListBindings(ctx context.Context, namespace string, filter *imgmetav1.BindingFilter) (*imgmetav1.ListBindingsResponse, error)
	WatchBindings(ctx context.Context, namespace string) iter.Seq2[*imgmetav1.WatchBindingsResponse, error]
	WatchMatchingBindings(ctx context.Context, namespace string, filter *imgmetav1.BindingFilter) iter.Seq2[*imgmetav1.WatchBindingsResponse, error]
	WatchDigests(ctx context.Context, request *imgmetav1.WatchDigestsRequest) iter.Seq2[*imgmetav1.WatchDigestsResponse, error]
	SelectTag(ctx context.Context, request *imgmetav1.SelectTagRequest) (*imgmetav1.SelectTagResponse, error)
	WatchImage(ctx context.Context, request *imgmetav1.WatchImageRequest) iter.Seq2[*imgmetav1.WatchImageResponse, error]
	VerifyImage(ctx context.Context, request *imgmetav1.VerifyImageRequest) (*imgmetav1.VerifyImageResponse, error)
	GetAttachment(ctx context.Context, request *imgmetav1.GetAttachmentRequest) (*imgmetav1.GetAttachmentResponse, error)
	API() imgmetav1.ImageMetadataServiceClient
	WaitReady(ctx context.Context) error
	Close() error
}

var _ Interface = (*Client)(nil)

// Client is a connection to the daemon. It is safe for concurrent use.
type Client struct {
	conn   *grpc.ClientConn
	api    imgmetav1.ImageMetadataServiceClient
	logger *slog.Logger
}

// New returns a client for the daemon at "HOST:PORT" or "unix:PATH".
//
// It checks the options but does not connect: see [Client.WaitReady]. A unary call whose context
// has no deadline gets one of eight seconds, which is inside an admission webhook's default ten.
func New(address string, options ...Option) (*Client, error) {
	s := settings{logger: slog.Default()}
	for _, option := range options {
		option(&s)
	}
	security, err := s.security()
	if err != nil {
		return nil, fmt.Errorf("imgmeta: %w", err)
	}

	// gRPC's own backoff grows to two minutes, far longer than a daemon takes to restart.
	reconnect := backoff.DefaultConfig
	reconnect.BaseDelay, reconnect.MaxDelay = 50*time.Millisecond, time.Second

	dial := append(security,
		// HTTPS_PROXY is meant for the world outside the cluster.
		grpc.WithNoProxy(),
		grpc.WithDisableServiceConfig(),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: 5 * time.Second}),
		// A quiet watch would otherwise never notice that the daemon's node has died.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 30 * time.Second, Timeout: 10 * time.Second}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessageSize)),
		grpc.WithChainUnaryInterceptor(interceptUnary),
		grpc.WithChainStreamInterceptor(interceptStream),
	)
	conn, err := grpc.NewClient(address, append(dial, s.dial...)...)
	if err != nil {
		return nil, fmt.Errorf("imgmeta: %w", err)
	}
	return &Client{conn: conn, api: imgmetav1.NewImageMetadataServiceClient(conn), logger: s.logger}, nil
}

// API returns the generated client. Its errors are of type [*Error] too, but its streams do not
// reconnect.
func (c *Client) API() imgmetav1.ImageMetadataServiceClient {
	return c.api
}

// WaitReady blocks until the daemon is serving. If ctx ends first, the error also tells why the
// last attempt failed.
func (c *Client) WaitReady(ctx context.Context) error {
	health := grpc_health_v1.NewHealthClient(c.conn)
	var cause error
	for {
		reply, err := health.Check(ctx, &grpc_health_v1.HealthCheckRequest{})
		switch {
		case reply.GetStatus() == grpc_health_v1.HealthCheckResponse_SERVING:
			return nil
		case err == nil:
			cause = fmt.Errorf("its status is %s", reply.GetStatus())
		case cause == nil || errors.Is(err, ErrDaemonUnreachable):
			cause = err
		}
		if err := sleep(ctx, readyInterval); err != nil {
			return fmt.Errorf("imgmeta: waiting for %s: %w: %w", c.conn.Target(), err, cause)
		}
	}
}

// Close ends every call and watch.
func (c *Client) Close() error {
	return c.conn.Close()
}

func interceptUnary(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	if _, ok := ctx.Deadline(); !ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, defaultTimeout)
		defer cancel()
	}
	return fromStatus(invoke(ctx, method, request, reply, conn, options...))
}

func interceptStream(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	stream, err := open(ctx, desc, conn, method, options...)
	if err != nil {
		return nil, fromStatus(err)
	}
	return typedStream{stream}, nil
}

type typedStream struct{ grpc.ClientStream }

func (s typedStream) RecvMsg(message any) error {
	return fromStatus(s.ClientStream.RecvMsg(message))
}

func sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-time.After(duration):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
