package imgmeta

import (
	"context"
	"iter"
	"slices"

	"google.golang.org/grpc"

	"imgmeta.example/client/imgmetav1"
)

// ListBindings returns every page of a namespace's bindings as one. An empty namespace means all
// that the caller may see, and a nil filter keeps every binding.
//
// The reply's Warnings say why the list may be incomplete.
func (c *Client) ListBindings(ctx context.Context, namespace string, filter *imgmetav1.BindingFilter) (*imgmetav1.ListBindingsResponse, error) {
	all := &imgmetav1.ListBindingsResponse{}
	request := &imgmetav1.ListBindingsRequest{Namespace: namespace, Filter: filter}
	for {
		page, err := c.api.ListBindings(ctx, request)
		if err != nil {
			return nil, err
		}
		all.Bindings = append(all.Bindings, page.GetBindings()...)
		for _, warning := range page.GetWarnings() {
			if !slices.Contains(all.Warnings, warning) {
				all.Warnings = append(all.Warnings, warning)
			}
		}
		if request.PageToken = page.GetNextPageToken(); request.PageToken == "" {
			return all, nil
		}
	}
}

// WatchBindings yields every binding in a namespace, then SYNCED, then each change. An empty
// namespace means all that the caller may see.
//
// It reconnects and ends as [Client.WatchImage] does. After reconnecting it yields every binding
// again, REMOVED for those that went meanwhile, and SYNCED. NewDigest and NewRunningDigests are the
// daemon's, less the digests that a binding has had since before the reconnection.
func (c *Client) WatchBindings(ctx context.Context, namespace string) iter.Seq2[*imgmetav1.WatchBindingsResponse, error] {
	return c.WatchMatchingBindings(ctx, namespace, nil)
}

// WatchMatchingBindings is [Client.WatchBindings] with a filter. A binding that stops matching is
// yielded as REMOVED.
func (c *Client) WatchMatchingBindings(ctx context.Context, namespace string, filter *imgmetav1.BindingFilter) iter.Seq2[*imgmetav1.WatchBindingsResponse, error] {
	return func(yield func(*imgmetav1.WatchBindingsResponse, error) bool) {
		view := bindingView{bindings: map[bindingKey]bindingState{}, named: holders{}, running: holders{}}
		open := func(ctx context.Context) (grpc.ServerStreamingClient[imgmetav1.WatchBindingsResponse], error) {
			view.stream++
			return c.api.WatchBindings(ctx, &imgmetav1.WatchBindingsRequest{Namespace: namespace, Filter: filter})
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

// bindingView is what the consumer has been told, so that a new stream can be squared with it.
type bindingView struct {
	stream         int
	bindings       map[bindingKey]bindingState
	named, running holders
}

type bindingKey struct {
	namespace, kind, name, container string
	// A volume may have a container's name.
	volume bool
}

type bindingState struct {
	image string
	// As in the daemon, this is kept while the image cannot be read, so that its return is not news.
	digest  string
	running []string
	// The last stream that named this binding.
	stream int
}

// holders counts the bindings that have each digest.
type holders map[string]int

func (h holders) add(change int, digests ...string) {
	for _, digest := range digests {
		if h[digest] += change; h[digest] == 0 {
			delete(h, digest)
		}
	}
}

// apply returns the events to pass on in place of this one.
func (v *bindingView) apply(event *imgmetav1.WatchBindingsResponse) []*imgmetav1.WatchBindingsResponse {
	var events []*imgmetav1.WatchBindingsResponse
	binding := event.GetBinding()
	workload := binding.GetWorkload()
	key := bindingKey{workload.GetNamespace(), workload.GetKind(), workload.GetName(), binding.GetContainer(), binding.GetVolume()}

	switch event.GetEvent() {
	case imgmetav1.WatchBindingsResponse_EVENT_SET:
		event.NewDigest = event.NewDigest && v.named[binding.GetDigest()] == 0
		event.NewRunningDigests = slices.DeleteFunc(event.NewRunningDigests, func(digest string) bool {
			return v.named[digest]+v.running[digest] > 0
		})
		v.set(key, binding)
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

func (v *bindingView) set(key bindingKey, binding *imgmetav1.Binding) {
	state := bindingState{image: binding.GetImage(), digest: binding.GetDigest(), stream: v.stream}
	if state.digest == "" {
		state.digest = v.bindings[key].digest
	}
	for _, running := range binding.GetRunning() {
		state.running = append(state.running, running.GetDigest())
	}
	v.remove(key)
	v.bindings[key] = state
	v.named.add(1, state.digest)
	v.running.add(1, state.running...)
}

func (v *bindingView) remove(key bindingKey) {
	if state, ok := v.bindings[key]; ok {
		delete(v.bindings, key)
		v.named.add(-1, state.digest)
		v.running.add(-1, state.running...)
	}
}

func removal(key bindingKey, image string) *imgmetav1.WatchBindingsResponse {
	return &imgmetav1.WatchBindingsResponse{
		Event: imgmetav1.WatchBindingsResponse_EVENT_REMOVED,
		Binding: &imgmetav1.Binding{
			Workload:  &imgmetav1.WorkloadRef{Namespace: key.namespace, Kind: key.kind, Name: key.name},
			Container: key.container,
			Image:     image,
			Volume:    key.volume,
		},
	}
}
