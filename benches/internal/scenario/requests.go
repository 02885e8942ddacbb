package scenario

import (
	"context"
	"fmt"
	"slices"

	"google.golang.org/protobuf/types/known/durationpb"
	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/direct"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/registry"
)

// Requests counts what each kind of look-up asks of the registry.
func Requests(r *bench.Run, table *report.Table) {
	table.Note = "A two-platform image behind token authentication. The peer is (a)."

	server := r.Registry(registry.Options{})
	first := server.Push(registry.Build("apps/first", "v1", 0))
	second := server.Push(registry.Build("apps/second", "v1", 0))
	newTag := server.Push(registry.Build("apps/second", "v2", 0))
	d := r.Daemon(r.Cores.Server, server.Host, nil)
	peer := direct.NewReader(server.Host)

	var pulls []report.Row
	for _, step := range []struct {
		name      string
		image     *registry.Image
		user      string
		freshness *pb.Freshness
		requests  int64
		unmetered bool
	}{
		{name: "first contact", image: first, user: "alice", requests: 5},
		{name: "new repository on a known host", image: second, user: "alice", requests: 4},
		{name: "new tag", image: newTag, user: "alice", requests: 3},
		{name: "same image, another credential", image: newTag, user: "bob", requests: 2, unmetered: true},
		{name: "revalidation", image: newTag, user: "bob", requests: 1, unmetered: true,
			freshness: &pb.Freshness{MaxAge: durationpb.New(0)}},
		{name: "hit", image: newTag, user: "bob", requests: 0},
	} {
		k := newKey(server.Host, step.image, bench.Inline(server.Host, step.user))
		k.request.Freshness = step.freshness
		ours := trafficDuring(server, func() {
			bench.Check(k.verify(bench.Must(d.Client.GetImageConfig(r.Ctx, k.request))))
		})
		theirs := trafficDuring(server, func() {
			bench.Check(readDirectly(r.Ctx, peer, server.Host, step.user, step.image))
		})

		table.Add(report.Row{Measure: "Requests: " + step.name, Target: report.Exactly(ours.Requests, step.requests),
			Measured: report.Count(ours.Requests), Peer: report.Count(theirs.Requests)})
		if step.unmetered {
			pulls = append(pulls, report.Row{Measure: "Metered pulls: " + step.name, Target: report.Exactly(ours.Pulls, 0),
				Measured: report.Count(ours.Pulls), Peer: report.Count(theirs.Pulls)})
		}
	}
	table.Add(pulls...)
}

func trafficDuring(server *registry.Registry, work func()) registry.Traffic {
	before := server.Traffic()
	work()
	return server.Traffic().Since(before)
}

// readDirectly has peer (a) read an image with a user's login.
func readDirectly(ctx context.Context, reader *direct.Reader, host, user string, image *registry.Image) error {
	keychain, err := direct.InlineKeychain(ctx, registry.DockerConfig(host, user))
	if err != nil {
		return err
	}
	entrypoint, err := reader.Entrypoint(ctx, keychain, image.Reference(host))
	if err != nil {
		return err
	}
	return sameEntrypoint(image, entrypoint)
}

func sameEntrypoint(image *registry.Image, got []string) error {
	if !slices.Equal(got, image.Entrypoint) {
		return fmt.Errorf("%s:%s has the entrypoint %q, not %q", image.Repository, image.Tag, image.Entrypoint, got)
	}
	return nil
}
