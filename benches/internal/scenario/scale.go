package scenario

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"sync/atomic"
	"time"

	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/cluster"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/daemon"
	"imgmeta.example/rig/proc"
	"imgmeta.example/rig/registry"
)

const (
	// The proportions of the largest cluster that Kubernetes supports.
	podsPerDeployment       = 10
	imagesPerDeployment     = 2
	deploymentsPerNamespace = 15

	// The first warming may take this long before the scenario goes on with what is warm.
	firstWarmingLimit = 4 * time.Minute
	restartLimit      = 90 * time.Second
)

// estate is a registry and a cluster in those proportions.
type estate struct {
	registry *registry.Registry
	// distant adds registryDelay. It is off for the first warming, which has a scenario of its own.
	distant    atomic.Bool
	apps       []app
	namespaces int
	// pinned is whether the pods name their images with digests.
	pinned bool

	control bench.Control
	// admitted tells the cluster of a pod that was let in.
	admitted func(context.Context, *cluster.Workload) error
}

func newEstate(r *bench.Run, deployments int) *estate {
	e := &estate{namespaces: max(1, deployments/deploymentsPerNamespace)}
	e.registry = r.Registry(registry.Options{Intercept: func(http.ResponseWriter, *http.Request) bool {
		if e.distant.Load() {
			time.Sleep(registryDelay)
		}
		return false
	}})
	e.apps = deal(e.registry.Host, pushImages(e.registry, deployments*imagesPerDeployment), imagesPerDeployment, e.namespaces)
	return e
}

// Largest runs the largest cluster, from a scripted API server.
func Largest(r *bench.Run, table *report.Table) {
	e := newEstate(r, r.Size(15_000))
	if r.Pinned {
		e.pinned = true
		for _, a := range e.apps {
			a.Pinned = a.pinned
		}
	}
	control := scripted(r, e.registry.Host, e.namespaces, e.apps, podsPerDeployment)
	e.control = control
	e.admitted = func(_ context.Context, w *cluster.Workload) error { control.ReplacePod(w); return nil }
	e.measure(r, table, r.Hold)
}

// Cluster runs as much of the same as a real API server can be filled with in about a minute.
func Cluster(r *bench.Run, table *report.Table) {
	e := newEstate(r, r.Size(1000))
	control := clusterWithTenants(r, e.registry.Host, e.namespaces)
	bench.Check(cluster.Each(r.Ctx, len(e.apps), func(ctx context.Context, i int) (err error) {
		err = control.AddWorkload(ctx, e.apps[i].Workload)
		for replica := 0; replica < podsPerDeployment && err == nil; replica++ {
			err = control.AddPod(ctx, e.apps[i].Workload, replica)
		}
		return err
	}))
	e.control = control
	e.admitted = func(ctx context.Context, w *cluster.Workload) error { return control.AddPod(ctx, w, podsPerDeployment) }
	e.measure(r, table, 0)
}

func (e *estate) measure(r *bench.Run, table *report.Table, hold time.Duration) {
	images := len(e.apps) * imagesPerDeployment
	flags := r.Confined()
	table.Note = fmt.Sprintf("%s pods, %s Deployments and %s two-platform images in %s namespaces, with default flags but `%s` and `--cache-dir`. "+
		"The registry has no delay during the first warming, and %s afterwards. The rollout began %s after the first warming.",
		report.Count(len(e.apps)*podsPerDeployment), report.Count(len(e.apps)), report.Count(images), report.Count(e.namespaces),
		flags[0], registryDelay, hold)
	if e.pinned {
		table.Note += " Every pod is pinned."
	}
	start := func(limit time.Duration) (*daemon.Daemon, int, time.Duration) {
		began := time.Now()
		d := r.Daemon(r.Cores.All, e.registry.Host, e.control, flags...)
		ready := awaitReady(r, d, images, limit)
		return d, ready, time.Since(began)
	}
	warmRow := func(measure string, ready int) report.Row {
		return report.Row{Measure: measure, Measured: report.Count(ready), Target: report.Exactly(int64(ready), int64(images))}
	}
	peakRow := func(measure string, d *daemon.Daemon) report.Row {
		return memoryAtMost(measure, bench.Must(d.Usage()).Peak, bench.MemoryLimitMiB)
	}

	d, ready, took := start(firstWarmingLimit)
	usage := bench.Must(d.Usage())
	table.Add(
		warmRow("Images warm", ready),
		report.Row{Measure: "First start to warm", Measured: fmt.Sprintf("%s, with %s of CPU", report.Time(took), report.Time(usage.CPUSince(proc.Usage{})))},
		memory("Resident memory once warm", usage.Resident),
		memory("Of which `imgmeta_cache_size_bytes` accounts for", bench.Must(d.Metrics())["imgmeta_cache_size_bytes"]),
	)
	e.distant.Store(true)
	if hold > 0 {
		traffic := trafficDuring(e.registry, func() { table.Add(warmRow("Fewest warm while left alone", fewestReady(r, d, hold))) })
		table.Add(pullsRow("Metered pulls meanwhile", traffic))
	}
	table.Add(e.rollOut(r, d), peakRow("Peak memory", d))
	rows := countBindings(r, d)
	table.Add(report.Row{Measure: "Rows in the inventory", Measured: report.Count(rows), Target: report.Exactly(int64(rows), int64(images))})

	bench.Check(d.Terminate())
	traffic := trafficDuring(e.registry, func() { d, ready, took = start(restartLimit) })
	table.Add(
		warmRow("Restart: images warm", ready),
		report.Row{Measure: "Restart: start to warm", Measured: report.Time(took), Target: report.AtMost(took.Seconds(), 30, " s")},
		pullsRow("Restart: metered pulls", traffic),
		peakRow("Restart: peak memory", d),
	)
}

func countBindings(r *bench.Run, d *daemon.Daemon) (count int) {
	request := &pb.ListBindingsRequest{}
	for {
		page := bench.Must(d.Client.ListBindings(r.Ctx, request))
		count += len(page.Bindings)
		if request.PageToken = page.NextPageToken; request.PageToken == "" {
			return count
		}
	}
}

func pullsRow(measure string, traffic registry.Traffic) report.Row {
	return report.Row{Measure: measure, Target: report.Exactly(traffic.Pulls, 0),
		Measured: fmt.Sprintf("%s, among %s requests", report.Count(traffic.Pulls), report.Count(traffic.Requests))}
}

// rollOut admits one new pod of every Deployment, in a scattered order.
func (e *estate) rollOut(r *bench.Run, d *daemon.Daemon) report.Row {
	var hits atomic.Int64
	order, templates := scattered(len(e.apps)), r.Templates()
	took := timed(func() {
		bench.Check(cluster.Each(r.Ctx, len(order), func(ctx context.Context, i int) error {
			a := e.apps[order[i]]
			reply, err := d.Client.ResolvePod(ctx, a.admission(templates))
			if err != nil {
				return err
			}
			count, err := a.verify(reply)
			if hits.Add(int64(count)); err != nil {
				return err
			}
			return e.admitted(ctx, a.Workload)
		}))
	})
	share := 100 * float64(hits.Load()) / float64(len(order)*imagesPerDeployment)
	return report.Row{Measure: "Hits in a rollout of one pod of each Deployment", Target: report.AtLeast(share, 99.9, "%"),
		Measured: fmt.Sprintf("%.2f%%, in %s", share, report.Time(took))}
}

// follow scrapes a daemon and logs its progress, until done returns true or the time is up.
func follow(r *bench.Run, d *daemon.Daemon, limit time.Duration, done func(ready int) bool) {
	began, logged := time.Now(), time.Now()
	for time.Since(began) < limit && r.Ctx.Err() == nil {
		ready := bench.Must(d.Metrics()).Bindings("ready")
		if done(ready) {
			return
		}
		if time.Since(logged) > 10*time.Second {
			logged = time.Now()
			log.Printf("  %3.0f s: %s ready, %s resident", time.Since(began).Seconds(), report.Count(ready), report.Size(bench.Must(d.Usage()).Resident))
		}
		// A scrape visits every binding, so scraping any faster would slow what is being timed.
		time.Sleep(time.Second)
	}
}

// awaitReady returns how many bindings are ready, once all are and every workload is listed, or at the limit.
func awaitReady(r *bench.Run, d *daemon.Daemon, want int, limit time.Duration) (ready int) {
	follow(r, d, limit, func(now int) bool { ready = now; return now >= want })
	if ready >= want {
		bench.Check(d.AwaitWatches(r.Ctx))
	}
	return ready
}

func fewestReady(r *bench.Run, d *daemon.Daemon, length time.Duration) int {
	fewest := bench.Must(d.Metrics()).Bindings("ready")
	follow(r, d, length, func(ready int) bool { fewest = min(fewest, ready); return false })
	return fewest
}
