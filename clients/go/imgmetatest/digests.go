package imgmetatest

import (
	"strconv"

	"google.golang.org/grpc"

	pb "imgmeta.example/client/imgmetav1"
)

// WatchDigests has the same cursors for every stream: how many digests there have been.
func (s service) WatchDigests(request *pb.WatchDigestsRequest, stream grpc.ServerStreamingServer[pb.WatchDigestsResponse]) error {
	changes, changed := s.server.history()
	found := digests(changes, request)
	sent, err := strconv.Atoi(request.Cursor)
	var events []*pb.WatchDigestsResponse
	if err != nil || sent < 0 || sent > len(found) {
		sent = 0
		if request.Cursor != "" {
			events = append(events, &pb.WatchDigestsResponse{Event: pb.WatchDigestsResponse_EVENT_RESET, Cursor: "0"})
		}
	}
	events = append(events, found[sent:]...)
	events = append(events, &pb.WatchDigestsResponse{Event: pb.WatchDigestsResponse_EVENT_SYNCED, Cursor: strconv.Itoa(len(found))})
	return follow(s.server, stream, events, changed, func(all []change) []*pb.WatchDigestsResponse {
		sent = len(found)
		found = digests(all, request)
		return found[sent:]
	})
}

// digests returns an event for each digest that a matching binding has ever named or run, in order.
func digests(changes []change, request *pb.WatchDigestsRequest) (events []*pb.WatchDigestsResponse) {
	wanted := view{namespace: request.Namespace, filter: request.Filter}
	seen := map[string]bool{"": true}
	for _, change := range changes {
		if change.removed || !wanted.matches(change.binding) {
			continue
		}
		all := []string{change.binding.Digest}
		for _, running := range change.binding.Running {
			all = append(all, running.Digest)
		}
		for _, digest := range all {
			if !seen[digest] {
				seen[digest] = true
				events = append(events, &pb.WatchDigestsResponse{
					Event: pb.WatchDigestsResponse_EVENT_DIGEST, Digest: digest, Binding: change.binding,
					Cursor: strconv.Itoa(len(events) + 1),
				})
			}
		}
	}
	return events
}
