package scenario

import (
	"fmt"
	"net/http"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/direct"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/registry"
)

// overlap delays requests, and counts the most that were waiting at once.
type overlap struct {
	mu        sync.Mutex
	now, most int
}

func (o *overlap) delay(http.ResponseWriter, *http.Request) bool {
	o.add(1)
	time.Sleep(registryDelay)
	o.add(-1)
	return false
}

func (o *overlap) add(change int) (most int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.now += change
	o.most = max(o.most, o.now)
	return o.most
}

// Shared warms one image that many namespaces run, each with a login of its own.
func Shared(r *bench.Run, table *report.Table) {
	const namespaces = 60
	table.Note = fmt.Sprintf("%d namespaces from a scripted API server, at %s per registry request, with default flags. The image is an index, "+
		"two manifests and two configs. The peer is (a), reading one platform for all namespaces at once.", namespaces, registryDelay)

	var waiting overlap
	server := r.Registry(registry.Options{Intercept: waiting.delay})
	image := server.Push(registry.Build("shared/sidecar", "v1", 0))
	var apps []app
	for i := range namespaces {
		apps = append(apps, newApp(server.Host, tenant(i), "sidecar", image))
	}
	control := scripted(r, server.Host, namespaces, apps, 1)
	var took, peerTook time.Duration
	ours := trafficDuring(server, func() {
		took = timed(func() { bench.Check(r.Daemon(r.Cores.Server, server.Host, control).AwaitWarm(r.Ctx, namespaces)) })
	})
	most := waiting.add(0)

	reader := direct.NewReader(server.Host)
	theirs := trafficDuring(server, func() {
		var group errgroup.Group
		peerTook = timed(func() {
			for _, a := range apps {
				group.Go(func() error { return readDirectly(r.Ctx, reader, server.Host, a.Namespace, image) })
			}
			bench.Check(group.Wait())
		})
	})
	table.Add(
		report.Row{Measure: "Start to all warm", Measured: report.Time(took), Peer: report.Time(peerTook)},
		report.Row{Measure: "Most requests at once", Measured: report.Count(most), Target: report.AtLeast(float64(most), 8, "")},
		report.Row{Measure: "Metered pulls", Measured: report.Count(ours.Pulls), Peer: report.Count(theirs.Pulls), Target: report.Exactly(ours.Pulls, 3)},
		report.Row{Measure: "Configs read", Measured: report.Count(ours.Blobs), Peer: report.Count(theirs.Blobs), Target: report.Exactly(ours.Blobs, 2)},
		report.Row{Measure: "Requests", Measured: report.Count(ours.Requests), Peer: report.Count(theirs.Requests)},
	)
}
