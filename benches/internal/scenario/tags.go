package scenario

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/direct"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/daemon"
	"imgmeta.example/rig/registry"
)

// listing is a repository, and the measurements of listing it.
type listing struct {
	repository string
	tags       []string

	cold, cached, peer []time.Duration
	added              []float64
}

// Tags measures ListTags at two sizes.
func Tags(r *bench.Run, table *report.Table) {
	table.Note = "Pages of 1,000 tags from a registry with no added delay, read by a new daemon each time. The peer is (a)."

	server := r.Registry(registry.Options{})
	short, long := newListing(server, r.Size(10_000)), newListing(server, r.Size(100_000))
	for range r.Size(7) {
		short.measure(r, server.Host)
		long.measure(r, server.Host)
	}

	for _, l := range []*listing{short, long} {
		size, peer := report.Count(len(l.tags))+" tags", report.Time(report.Median(l.peer))
		table.Add(
			report.Row{Measure: size + ", from the registry", Measured: report.Time(report.Median(l.cold)), Peer: peer},
			report.Row{Measure: size + ", cached", Measured: report.Time(report.Median(l.cached))},
		)
	}
	table.Add(
		timeGrowth("Ten times the tags: time", short.cold, long.cold, linear*noise),
		memoryGrowth("Ten times the tags: peak memory added", report.Median(short.added), report.Median(long.added), linear*noise),
	)
}

func newListing(server *registry.Registry, count int) *listing {
	l := &listing{repository: fmt.Sprintf("apps/tags-%d", count)}
	for i, commit := range scattered(count) {
		l.tags = append(l.tags, fmt.Sprintf("main-%07x-%d", commit*2654435761%(1<<28), 1_700_000_000+i*600))
	}
	slices.Sort(l.tags)
	server.Push(registry.Build(l.repository, l.tags[0], 0), l.tags...)
	return l
}

func (l *listing) measure(r *bench.Run, host string) {
	name := host + "/" + l.repository
	timeList := func(list func() []string) time.Duration {
		var got []string
		took := timed(func() { got = list() })
		if !slices.Equal(got, l.tags) {
			bench.Check(fmt.Errorf("the %d tags listed are not the %d of %s", len(got), len(l.tags), name))
		}
		return took
	}

	d := r.Daemon(r.Cores.Server, host, nil)
	defer d.Stop()
	// A first look-up pages in the code that any call needs, which is no cost of the list.
	identity := bench.Inline(host, tenant(0))
	bench.Must(d.Client.ResolveDigest(r.Ctx, &pb.ResolveDigestRequest{Image: name + ":" + l.tags[0], Identity: identity}))
	before := bench.Must(d.Usage()).Peak
	ours := func() []string { return listTags(r, d, &pb.ListTagsRequest{Repository: name, Identity: identity}) }
	l.cold = append(l.cold, timeList(ours))
	l.added = append(l.added, bench.Must(d.Usage()).Peak-before)
	l.cached = append(l.cached, timeList(ours))

	keychain := bench.Must(direct.InlineKeychain(r.Ctx, identity.GetDockerConfig()))
	l.peer = append(l.peer, timeList(func() []string { return bench.Must(direct.NewReader(host).Tags(r.Ctx, keychain, name)) }))
}

func listTags(r *bench.Run, d *daemon.Daemon, request *pb.ListTagsRequest) []string {
	stream := bench.Must(d.Client.ListTags(r.Ctx, request))
	var tags []string
	for {
		batch, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return tags
		}
		bench.Check(err)
		tags = append(tags, batch.Tags...)
	}
}
