// Package soak runs mixed load through churn and faults. It fails on a wrong answer or on a leak.
package soak

import (
	"context"
	"errors"
	"fmt"
	"log"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/cluster"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/daemon"
)

const (
	step = 500 * time.Millisecond
	// The cache fills within the first minutes, so that it cannot be mistaken for a leak.
	cacheSize = "2MiB"
)

// Run is the soak.
func Run(r *bench.Run, table *report.Table) {
	length := time.Duration(r.Size(10)) * time.Minute
	table.Title = "Soak"
	table.Note = fmt.Sprintf("%.0f s of up to %d calls a second from %d tenants, with a cache of %s and a grant lifetime of %s. "+
		"Levels are lower quartiles, of the third quarter of the run and then the last.", length.Seconds(), callsPerSecond, tenantCount, cacheSize, ttl)

	w := newWorld(r)
	d := r.Daemon(r.Cores.All, w.registry.Host, w.cluster, "--cache-size="+cacheSize,
		"--ttl="+ttl.String(), "--max-stale="+maxStale.String(), "--secret-ttl="+secretTTL.String(),
		"--negative-ttl="+negativeTTL.String(), "--registry-timeout="+registryTimeout.String())
	bench.Check(d.AwaitWatches(r.Ctx))

	c := &callers{world: w, client: d.Client, outcomes: map[string]int{}}
	ctx, stop := context.WithCancel(r.Ctx)
	var running sync.WaitGroup
	r.Cleanup(func() { stop(); running.Wait() })
	running.Go(func() { c.run(ctx) })
	levels := w.stir(d, length)
	stop()
	running.Wait()
	settled := d.Await(r.Ctx, time.Second, func() error { return w.compareBindings(d) })

	var outcomes []string
	judged, missing := 0, 0
	for _, outcome := range slices.Sorted(maps.Keys(c.outcomes)) {
		judged += c.outcomes[outcome]
		outcomes = append(outcomes, report.Count(c.outcomes[outcome])+" "+outcome)
	}
	// A run that never met one of these has not tested it.
	for _, outcome := range []string{"hit", "miss", "revalidated", "stale", "binding", "CREDENTIALS_REJECTED", "REGISTRY_UNAVAILABLE"} {
		if c.outcomes[outcome] == 0 {
			missing++
		}
	}
	table.Add(
		report.Row{Measure: "Answers judged", Measured: report.Count(judged) + ": " + strings.Join(outcomes, ", ")},
		report.Row{Measure: "Wrong answers", Measured: report.Count(len(c.wrong)), Target: report.Exactly(int64(len(c.wrong)), 0)},
		report.Row{Measure: "Expected kinds of answer never seen", Measured: report.Count(missing), Target: report.Exactly(int64(missing), 0)},
	)
	table.Add(levels.rows()...)
	if c.wrong != nil {
		bench.Check(os.WriteFile(filepath.Join(r.Dir, "wrong-answers.log"), fmt.Appendln(nil, errors.Join(c.wrong...)), 0o600))
	}
	bench.Check(errors.Join(append(c.wrong[:min(len(c.wrong), 10)], settled)...))
	if table.Missed() > 0 {
		bench.Check(errors.New("a target was missed"))
	}
}

// stir changes the world for the length of the run, and samples the daemon as it goes.
func (w *world) stir(d *daemon.Daemon, length time.Duration) levels {
	start := time.Now()
	w.faultsFrom.Store(&start)
	defer w.faultsFrom.Store(nil)
	var samples levels
	restarted := false
	next := pick(w.tenants)
	ticks := time.Tick(step)
	for i := 0; time.Since(start) < length; i++ {
		<-ticks
		w.churn()
		if i%2 == 0 {
			w.repush()
			samples = append(samples, sample(d, float64(time.Since(start))/float64(length)))
		}
		if i%10 == 0 {
			w.rotate(next)
			if next = pick(w.tenants); i%30 == 0 {
				w.revoke(next)
			}
		}
		if !restarted && time.Since(start) > length/4 {
			w.restartAPIServer()
			restarted = true
		}
		if i%120 == 0 {
			log.Printf("soak: %3.0f s: %s", time.Since(start).Seconds(), samples[len(samples)-1])
		}
	}
	return samples
}

// compareBindings fails if the daemon has lost a container of a live workload, or kept a dead one.
func (w *world) compareBindings(d *daemon.Daemon) error {
	workloads := slices.Clone(w.churning)
	for _, t := range w.tenants {
		workloads = append(workloads, t.steady)
	}
	var want, got []string
	for _, workload := range workloads {
		want = append(want, bindingsOf(workload)...)
	}
	for request := (&pb.ListBindingsRequest{}); ; {
		page, err := d.Client.ListBindings(w.r.Ctx, request)
		if err != nil {
			return err
		}
		for _, binding := range page.Bindings {
			got = append(got, describe(binding.GetWorkload().GetNamespace(), binding.GetWorkload().GetName(), binding.Image))
		}
		if request.PageToken = page.NextPageToken; request.PageToken == "" {
			break
		}
	}
	slices.Sort(want)
	slices.Sort(got)
	if !slices.Equal(got, want) {
		return fmt.Errorf("the bindings are %q, but the cluster has %q", got, want)
	}
	return nil
}

func bindingsOf(workload *cluster.Workload) (bindings []string) {
	for _, image := range workload.Images {
		bindings = append(bindings, describe(workload.Namespace, workload.Name, image))
	}
	return bindings
}

func describe(namespace, name, image string) string { return namespace + "/" + name + " " + image }
