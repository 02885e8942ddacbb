package scenario

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	"imgmeta.example/client/imgmeta"
	pb "imgmeta.example/client/imgmetav1"
	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/direct"
	"imgmeta.example/benches/internal/load"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/daemon"
	"imgmeta.example/rig/registry"
)

const (
	sampleInterval = 2 * time.Millisecond
	// warmingLimit ends a round that is far too slow to meet the target.
	warmingLimit = 40 * time.Second
	quietWindow  = 4 * time.Second
	// peerConcurrency is imgmeta's default --registry-concurrency.
	peerConcurrency = 64
)

// Warming times a cluster's first warming, and the latency of hits meanwhile and afterwards.
func Warming(r *bench.Run, table *report.Table) {
	const tenants, probeImages = 50, 60
	count, rounds := r.Size(5000), r.Rounds
	table.Note = fmt.Sprintf("%s images in %d namespaces from a scripted API server, at %s per registry request, with default flags and one core. "+
		"The Go client calls `ResolvePod` every %s, for pods of 3 containers. The peer is (a), reading one platform of %d images at a time. "+
		"Rounds: %d.", report.Count(count), tenants, registryDelay, sampleInterval, peerConcurrency, rounds)

	// The registry shares the client's core, so it runs only when the client has nothing to do.
	argv := []string{"chrt", "--idle", "0", bench.Sibling("registry"), "-delay", registryDelay.String()}
	images := make([]*registry.Image, probeImages+count)
	for i := range images {
		images[i] = build(i)
		argv = append(argv, images[i].Repository+":"+images[i].Tag)
	}
	_, host := r.Server("registry", r.Cores.Rest, argv...)
	probes := deal(host, images[:probeImages], 3, tenants)
	control := scripted(r, host, tenants, deal(host, images[probeImages:], imagesPerDeployment, tenants), 1)

	var busy, quiet []time.Duration
	var rates, laterRates []float64
	for range rounds {
		began := time.Now()
		d := r.Daemon(r.Cores.Server, host, control)
		admit := admitter(r, d, probes)
		var ready, half int
		var halfway, ended time.Time
		busy = append(busy, p99During(r, admit, func() {
			follow(r, d, warmingLimit, func(now int) bool {
				if ready, ended = now, time.Now(); now <= count/2 || halfway.IsZero() {
					half, halfway = now, ended
				}
				return now >= count
			})
		}))
		rates = append(rates, float64(ready)/ended.Sub(began).Seconds())
		laterRates = append(laterRates, float64(ready-half)/max(ended.Sub(halfway), time.Millisecond).Seconds())
		if ready < count {
			// This one would not be quiet.
			d.Stop()
			d = r.Daemon(r.Cores.Server, host, control, "--no-warm")
			admit = admitter(r, d, probes)
		}
		// Both phases scrape the metrics alike, since a scrape delays hits too.
		quiet = append(quiet, p99During(r, admit, func() { fewestReady(r, d, quietWindow) }))
		d.Stop()
	}

	var group errgroup.Group
	group.SetLimit(peerConcurrency)
	reader, some := direct.NewReader(host), images[:len(images)/5]
	peerTook := timed(func() {
		for _, image := range some {
			group.Go(func() error { return readDirectly(r.Ctx, reader, host, tenant(0), image) })
		}
		bench.Check(group.Wait())
	})
	rate := report.Median(rates)
	table.Add(
		report.Row{Measure: "Images a second, from the daemon's start", Measured: fmt.Sprintf("%.0f", rate),
			Peer: fmt.Sprintf("%.0f", float64(len(some))/peerTook.Seconds()), Target: report.AtLeast(rate, 200, "")},
		report.Row{Measure: "The same, over the second half", Measured: fmt.Sprintf("%.0f", report.Median(laterRates))},
		timeGrowth("p99 of a hit, quiet to warming", quiet, busy, 2),
	)
}

// admitter has the daemon read some pods. It returns a call by the Go client that must be a hit on the next of them.
func admitter(r *bench.Run, d *daemon.Daemon, apps []app) func() error {
	client := bench.Must(imgmeta.New(d.Address))
	r.Cleanup(func() { client.Close() })
	fill, _ := podCalls(r.Templates(), apps)
	filled(r, endpoint{d.Process, load.Pipelined(d.Address, resolvePod)}, fill, nil)
	bench.Check(client.WaitReady(r.Ctx))
	pods := make([]corev1.Pod, len(apps))
	for i, a := range apps {
		bench.Check(json.Unmarshal(a.admission(r.Templates()).PodJson, &pods[i]))
	}
	next := 0
	return func() error {
		next = (next + 1) % len(apps)
		containers, err := client.ResolvePod(r.Ctx, &pods[next])
		if err != nil {
			return err
		}
		for i, pinned := range apps[next].pinned {
			if i >= len(containers) || containers[i].PinnedReference != pinned || containers[i].Provenance.GetCache() != pb.CacheStatus_CACHE_STATUS_HIT {
				return fmt.Errorf("not a hit on %s: %v", pinned, containers)
			}
		}
		return nil
	}
}

func p99During(r *bench.Run, call func() error, phase func()) time.Duration {
	ctx, finish := context.WithCancel(r.Ctx)
	defer finish()
	var latencies []time.Duration
	var group errgroup.Group
	group.Go(func() (err error) {
		latencies, err = load.Sample(ctx, sampleInterval, call)
		return err
	})
	phase()
	finish()
	bench.Check(group.Wait())
	return report.Quantile(latencies, 0.99)
}
