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

// WatchBindings yields every binding in a namespace, then SYNCED, then each change. An empty
// namespace means all that the caller may see.
//
// It reconnects and ends as [Client.WatchImage] does. After reconnecting it yields every binding
// again, REMOVED for those that went meanwhile, and SYNCED. NewDigest stays false for a digest
// that some binding already has.
func (c *Client) WatchBindings(ctx context.Context, namespace string) iter.Seq2[*imgmetav1.WatchBindingsResponse, error] {
	return func(yield func(*imgmetav1.WatchBindingsResponse, error) bool) {
		view := bindingView{bindings: map[bindingKey]bindingState{}, digests: map[string]int{}}
		open := func(ctx context.Context) (grpc.ServerStreamingClient[imgmetav1.WatchBindingsResponse], error) {
			view.stream++
			return c.api.WatchBindings(ctx, &imgmetav1.WatchBindingsRequest{Namespace: namespace})
		}
		err := follow(ctx, c, open, func(event *imgmetav1.WatchBindingsResponse) bool {
			for _, event := range view.apply(event) {
				if !yield(event, nil) {
					return false
				}
			}
			return true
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

// bindingView is what the consumer has been told, so that a new stream can be squared with it.
type bindingView struct {
	stream   int
	bindings map[bindingKey]bindingState
	digests  map[string]int
}

type bindingKey struct{ namespace, kind, name, container string }

type bindingState struct {
	image, digest string
	// The last stream that named this binding.
	stream int
}

// apply returns the events to pass on in place of this one.
func (v *bindingView) apply(event *imgmetav1.WatchBindingsResponse) []*imgmetav1.WatchBindingsResponse {
	var events []*imgmetav1.WatchBindingsResponse
	binding := event.GetBinding()
	workload := binding.GetWorkload()
	key := bindingKey{workload.GetNamespace(), workload.GetKind(), workload.GetName(), binding.GetContainer()}

	switch event.GetEvent() {
	case imgmetav1.WatchBindingsResponse_EVENT_SET:
		digest := binding.GetDigest()
		event.NewDigest = digest != "" && v.digests[digest] == 0
		v.remove(key)
		v.bindings[key] = bindingState{binding.GetImage(), digest, v.stream}
		v.digests[digest]++
	case imgmetav1.WatchBindingsResponse_EVENT_REMOVED:
		v.remove(key)
	case imgmetav1.WatchBindingsResponse_EVENT_SYNCED:
		for key, state := range v.bindings {
			if state.stream != v.stream {
				v.remove(key)
				events = append(events, removal(key, state.image))
			}
		}
	}
	return append(events, event)
}

func (v *bindingView) remove(key bindingKey) {
	state, ok := v.bindings[key]
	if !ok {
		return
	}
	delete(v.bindings, key)
	if v.digests[state.digest]--; v.digests[state.digest] == 0 {
		delete(v.digests, state.digest)
	}
}

func removal(key bindingKey, image string) *imgmetav1.WatchBindingsResponse {
	return &imgmetav1.WatchBindingsResponse{
		Event: imgmetav1.WatchBindingsResponse_EVENT_REMOVED,
		Binding: &imgmetav1.Binding{
			Workload:  &imgmetav1.WorkloadRef{Namespace: key.namespace, Kind: key.kind, Name: key.name},
			Container: key.container,
			Image:     image,
		},
	}
}
