package imgmeta

import (
	"context"
	"iter"

	"google.golang.org/grpc"

	"imgmeta.example/client/imgmetav1"
)

// WatchDigests yields each digest that the workloads name or run, once, and the feed's other events.
// Save the Cursor of an event that you have dealt with, and put it in the request to go on from there.
//
// It reconnects and ends as [Client.WatchImage] does, and resumes where it was. If the daemon has to
// start again it yields RESET, but leaves out the digests that it has yielded, unless they now come
// with a binding that is likelier to read them.
func (c *Client) WatchDigests(ctx context.Context, request *imgmetav1.WatchDigestsRequest) iter.Seq2[*imgmetav1.WatchDigestsResponse, error] {
	return func(yield func(*imgmetav1.WatchDigestsResponse, error) bool) {
		cursor := request.GetCursor()
		open := func(ctx context.Context) (grpc.ServerStreamingClient[imgmetav1.WatchDigestsResponse], error) {
			return c.api.WatchDigests(ctx, &imgmetav1.WatchDigestsRequest{
				Namespace: request.GetNamespace(), Filter: request.GetFilter(), Cursor: cursor,
			})
		}
		yielded := map[string]bool{}
		err := follow(ctx, c, open, func(event *imgmetav1.WatchDigestsResponse) bool {
			cursor = event.GetCursor()
			if digest := event.GetDigest(); digest != "" {
				binding := event.GetBinding()
				// A digest that is only run may be absent from this repository, and come again from another.
				asRun := digest + " " + binding.GetImage()
				if yielded[digest] || yielded[asRun] {
					return true
				}
				yielded[digest] = digest == binding.GetDigest()
				yielded[asRun] = binding.GetFailure() == nil
			}
			return yield(event, nil)
		})
		if err != nil {
			yield(nil, err)
		}
	}
}
