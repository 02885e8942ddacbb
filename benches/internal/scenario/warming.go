package scenario

import (
	"context"
	"errors"
	"fmt"
	"time"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/load"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/daemon"
	"imgmeta.example/rig/registry"
)

const (
	sampleInterval = time.Millisecond
	// raisedWarmRate warms every image within a few seconds, and is the harder test.
	raisedWarmRate = 400
)

// Warming samples the latency of hits while images warm, and when nothing does.
func Warming(r *bench.Run, table *report.Table) {
	const tenants, probes = 20, 100
	count, window := r.Size(2000), time.Duration(r.Size(3000))*time.Millisecond
	table.Title = "Hits during warming"
	table.Note = fmt.Sprintf("%s images to warm from a registry with no added delay, and one hit every %s. "+
		"The default rate is sampled for its first %s, and the raised one until all are warm.",
		report.Count(count), sampleInterval, window)

	// The registry shares the generator's core, so it runs only when the generator has nothing to do.
	argv := []string{"chrt", "--idle", "0", bench.Sibling("registry")}
	images := make([]*registry.Image, probes+count)
	for i := range images {
		images[i] = build(i)
		argv = append(argv, images[i].Repository+":"+images[i].Tag)
	}
	_, host := r.Server("registry", r.Cores.Rest, argv...)
	control := clusterWithTenants(r, host, tenants)
	addWorkloads(r, control, deal(host, images[probes:], 4, tenants))
	bench.Check(control.Pin(r.Cores.Rest))
	var keys []key
	for _, image := range images[:probes] {
		keys = append(keys, newKey(host, image, bench.Pod(tenant(0))))
	}
	hits := hitCalls(keys)

	start := func(flags ...string) (*daemon.Daemon, *load.Generator) {
		d := r.Daemon(r.Cores.Server, host, control, flags...)
		generator := r.Generator(d.Address, getImageConfig)
		bench.Check(generator.Each(r.Ctx, fillCalls(keys)))
		bench.Check(d.AwaitWatches(r.Ctx))
		return d, generator
	}
	// Every phase scrapes the metrics alike, since a scrape delays hits too.
	p99Until := func(d *daemon.Daemon, generator *load.Generator, done func(daemon.Metrics) bool) time.Duration {
		ctx, finish := context.WithCancel(r.Ctx)
		waited := make(chan error, 1)
		go func() {
			defer finish()
			time.Sleep(100 * time.Millisecond)
			waited <- d.Await(r.Ctx, 500*time.Millisecond, func() error {
				if metrics, err := d.Metrics(); err != nil || done(metrics) {
					return err
				}
				return errors.New("the phase has not ended")
			})
		}()
		latencies := bench.Must(generator.Sample(ctx, hits, sampleInterval))
		bench.Check(<-waited)
		return report.Quantile(latencies, 0.99)
	}
	afterWindow := func() func(daemon.Metrics) bool {
		end := time.Now().Add(window)
		return func(daemon.Metrics) bool { return time.Now().After(end) }
	}
	ready := func(d *daemon.Daemon) int { return bench.Must(d.Metrics()).Bindings("ready") }

	var atDefault, atRaised, quiet []time.Duration
	var raisedRates []float64
	for range r.Size(7) {
		d, generator := start()
		atDefault = append(atDefault, p99Until(d, generator, afterWindow()))
		if warm := ready(d); warm == 0 || warm >= count {
			bench.Check(fmt.Errorf("%d of %d images are warm, so the samples are not of warming", warm, count))
		}
		d.Stop()

		d, generator = start(fmt.Sprintf("--warm-rate=%d", r.Size(raisedWarmRate)))
		left := count - ready(d)
		if left < count/2 {
			bench.Check(fmt.Errorf("only %d of %d images were left to warm when sampling began", left, count))
		}
		took := timed(func() {
			atRaised = append(atRaised, p99Until(d, generator, func(m daemon.Metrics) bool { return m.Bindings("ready") >= count }))
		})
		raisedRates = append(raisedRates, float64(left)/took.Seconds())
		quiet = append(quiet, p99Until(d, generator, afterWindow()))
		d.Stop()
	}

	table.Add(
		timeGrowth("p99, quiet to warming at the default rate", quiet, atDefault, 2),
		timeGrowth(fmt.Sprintf("p99, quiet to warming at `--warm-rate %d`", r.Size(raisedWarmRate)), quiet, atRaised, 2),
		report.Row{Measure: "Images warmed per second at that rate", Measured: fmt.Sprintf("%.0f", report.Median(raisedRates))},
	)
}
