package imgmetatest

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	pb "imgmeta.example/client/imgmetav1"
)

type change struct {
	binding *pb.Binding
	removed bool
}

// SetBinding adds a binding, or replaces that of the same workload and container.
func (s *Server) SetBinding(binding *pb.Binding) {
	s.record(binding, false)
}

// RemoveBinding removes the binding of the same workload and container.
func (s *Server) RemoveBinding(binding *pb.Binding) {
	s.record(binding, true)
}

func (s *Server) record(binding *pb.Binding, removed bool) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.changes = append(s.changes, change{proto.Clone(binding).(*pb.Binding), removed})
	close(s.changed)
	s.changed = make(chan struct{})
}

func (s *Server) history() ([]change, <-chan struct{}) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return s.changes, s.changed
}

func (s service) ListBindings(_ context.Context, request *pb.ListBindingsRequest) (*pb.ListBindingsResponse, error) {
	changes, _ := s.server.history()
	return &pb.ListBindingsResponse{Bindings: after(changes, request.Namespace, request.Filter)}, nil
}

func (s service) WatchBindings(request *pb.WatchBindingsRequest, stream grpc.ServerStreamingServer[pb.WatchBindingsResponse]) error {
	changes, changed := s.server.history()
	sent := view{request.Namespace, request.Filter, map[string]*pb.Binding{}}
	var events []*pb.WatchBindingsResponse
	for _, binding := range after(changes, request.Namespace, request.Filter) {
		events = append(events, sent.apply(change{binding: binding})...)
	}
	events = append(events, &pb.WatchBindingsResponse{Event: pb.WatchBindingsResponse_EVENT_SYNCED})
	return follow(s.server, stream, events, changed, func(all []change) (news []*pb.WatchBindingsResponse) {
		for _, change := range all[len(changes):] {
			news = append(news, sent.apply(change)...)
		}
		changes = all
		return news
	})
}

// follow sends events, and after each change what news makes of the whole history, until the stream ends.
func follow[T any](s *Server, stream grpc.ServerStreamingServer[T], events []*T, changed <-chan struct{}, news func([]change) []*T) error {
	for {
		for _, event := range events {
			if err := stream.Send(event); err != nil {
				return err
			}
		}
		select {
		case <-changed:
		case <-stream.Context().Done():
			return nil
		}
		var all []change
		all, changed = s.history()
		events = news(all)
	}
}

// after returns the matching bindings that changes leave, in order.
func after(changes []change, namespace string, filter *pb.BindingFilter) (bindings []*pb.Binding) {
	current := view{namespace, filter, map[string]*pb.Binding{}}
	for _, change := range changes {
		current.apply(change)
	}
	for _, key := range slices.Sorted(maps.Keys(current.bindings)) {
		bindings = append(bindings, current.bindings[key])
	}
	return bindings
}

// view is the bindings that one caller has been told of.
type view struct {
	namespace string
	filter    *pb.BindingFilter
	bindings  map[string]*pb.Binding
}

// apply returns the event that tells of change, if it is news.
func (v view) apply(change change) []*pb.WatchBindingsResponse {
	binding, workload := change.binding, change.binding.Workload
	key := fmt.Sprintln(workload.GetNamespace(), workload.GetKind(), workload.GetName(), binding.Container, binding.Volume)
	if change.removed || !v.matches(binding) {
		earlier, wasSent := v.bindings[key]
		if !wasSent {
			return nil
		}
		delete(v.bindings, key)
		gone := &pb.Binding{Workload: workload, Container: binding.Container, Image: earlier.Image, Volume: binding.Volume}
		return []*pb.WatchBindingsResponse{{Event: pb.WatchBindingsResponse_EVENT_REMOVED, Binding: gone}}
	}

	known := slices.Collect(maps.Values(v.bindings))
	event := &pb.WatchBindingsResponse{Event: pb.WatchBindingsResponse_EVENT_SET, Binding: binding}
	event.NewDigest = binding.Digest != "" && !slices.ContainsFunc(known, func(b *pb.Binding) bool { return b.Digest == binding.Digest })
	for _, running := range binding.Running {
		if running.Digest != binding.Digest && !slices.ContainsFunc(known, func(b *pb.Binding) bool { return has(b, running.Digest) }) {
			event.NewRunningDigests = append(event.NewRunningDigests, running.Digest)
		}
	}
	v.bindings[key] = binding
	return []*pb.WatchBindingsResponse{event}
}

func (v view) matches(binding *pb.Binding) bool {
	namespace, image := binding.Workload.GetNamespace(), v.filter.GetImage()
	return cmp.Or(v.namespace, namespace) == namespace &&
		(image == "" || image == binding.Image || strings.HasPrefix(binding.Image, image+":") || strings.HasPrefix(binding.Image, image+"@")) &&
		(v.filter.GetDigest() == "" || has(binding, v.filter.GetDigest())) &&
		cmp.Or(v.filter.GetStatus(), binding.Status) == binding.Status &&
		(binding.Drifted || !v.filter.GetDrifted()) &&
		(binding.Newer != nil || !v.filter.GetOutdated())
}

func has(binding *pb.Binding, digest string) bool {
	return binding.Digest == digest || slices.ContainsFunc(binding.Running, func(r *pb.RunningImage) bool { return r.Digest == digest })
}
