package imgmeta

import (
	"context"
	"errors"
	"io"
	"iter"
	"math/rand/v2"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"imgmeta.example/client/imgmetav1"
)

const (
	minReconnectWait = 100 * time.Millisecond
	maxReconnectWait = 10 * time.Second
)

// WatchImage yields the current tag and digest, then every change to them.
//
// It reconnects after a failure that may pass, and does not repeat what it last yielded. Any other
// failure, or the end of ctx, is yielded once and ends the sequence.
func (c *Client) WatchImage(ctx context.Context, request *imgmetav1.WatchImageRequest) iter.Seq2[*imgmetav1.WatchImageResponse, error] {
	return func(yield func(*imgmetav1.WatchImageResponse, error) bool) {
		var tag, digest string
		open := func(ctx context.Context) (grpc.ServerStreamingClient[imgmetav1.WatchImageResponse], error) {
			return c.api.WatchImage(ctx, request)
		}
		err := follow(ctx, c, open, func(update *imgmetav1.WatchImageResponse) bool {
			if update.GetTag() == tag && update.GetDigest() == digest {
				return true
			}
			tag, digest = update.GetTag(), update.GetDigest()
			return yield(update, nil)
		})
		if err != nil {
			yield(nil, err)
		}
	}
}

type opener[T any] func(context.Context) (grpc.ServerStreamingClient[T], error)

// follow hands messages to handle until that returns false, across as many streams as it takes.
func follow[T any](ctx context.Context, c *Client, open opener[T], handle func(*T) bool) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	wait := minReconnectWait
	for {
		began := time.Now()
		err := receive(ctx, open, handle)
		switch {
		case err == nil:
			return nil
		case ctx.Err() != nil:
			return ctx.Err()
		case !interrupted(err):
			return err
		}

		if time.Since(began) > maxReconnectWait {
			wait = minReconnectWait
		}
		pause := wait/2 + rand.N(wait/2)
		wait = min(2*wait, maxReconnectWait)
		if failure := (*Error)(nil); errors.As(err, &failure) {
			pause = max(pause, failure.RetryAfter)
		}
		c.logger.WarnContext(ctx, "imgmeta watch interrupted", "error", err, "retry_in", pause)
		if err := sleep(ctx, pause); err != nil {
			return err
		}
	}
}

func receive[T any](ctx context.Context, open opener[T], handle func(*T) bool) error {
	stream, err := open(ctx)
	if err != nil {
		return err
	}
	for {
		message, err := stream.Recv()
		if err != nil || !handle(message) {
			return err
		}
	}
}

// interrupted also covers proxies, which end a long stream cleanly or reset it.
func interrupted(err error) bool {
	return Retryable(err) || errors.Is(err, io.EOF) || status.Code(err) == codes.Internal
}
