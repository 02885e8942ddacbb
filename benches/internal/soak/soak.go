// Package soak runs mixed load through churn, faults and restarts, beside a hostile tenant. It fails
// on a wrong answer, a refusal of a known image, memory past the limit, or a leak.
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
	"imgmeta.example/rig/proc"
)

const step = 500 * time.Millisecond

// A run that never met one of these has not tested it.
var expected = []string{"hit", "miss", "revalidated", "stale", "binding", "CREDENTIALS_REJECTED", "REGISTRY_UNAVAILABLE", hostileServed, hostileRefused, newcomerAnswered, denseRefused, rolelessRefused, blobServed}

// Run is the soak.
func Run(r *bench.Run, table *report.Table) {
	w := newWorld(r)
	c := &callers{world: w, outcomes: map[string]int{}}
	h := newHostile(c)
	var confinement string
	w.binary, confinement = confine(r)
	w.startDaemon()
	w.awaitLists()
	s := newStranger(c)
	scanner := newScanner(c, w.tenants[0].namespace)
	table.Note = fmt.Sprintf("%.0f s of up to %d calls a second from %d tenants, beside a hostile one, with `%s`, `--cache-dir` "+
		"and a grant lifetime of %s. %s", r.Soak.Seconds(), callsPerSecond, tenantCount, w.flags[0], ttl, confinement)

	ctx, stop := context.WithCancel(r.Ctx)
	var running sync.WaitGroup
	r.Cleanup(func() { stop(); running.Wait() })
	running.Go(func() { c.run(ctx) })
	running.Go(func() { h.run(ctx) })
	running.Go(func() { s.run(ctx) })
	running.Go(func() { scanner.run(ctx) })
	levels := w.stir(r.Soak)
	stop()
	running.Wait()
	d := w.daemon.Load()
	settled := d.Await(r.Ctx, time.Second, func() error { return w.compareBindings(d, h) })
	w.notePeak()

	var outcomes []string
	judged := 0
	for _, outcome := range slices.Sorted(maps.Keys(c.outcomes)) {
		judged += c.outcomes[outcome]
		outcomes = append(outcomes, report.Count(c.outcomes[outcome])+" "+outcome)
	}
	table.Note += " Outcomes: " + strings.Join(outcomes, ", ") + "."
	missing := slices.DeleteFunc(slices.Clone(expected), func(outcome string) bool { return c.outcomes[outcome] > 0 })
	none := func(measure string, count int) report.Row {
		return report.Row{Measure: measure, Measured: report.Count(count), Target: report.Exactly(int64(count), 0)}
	}
	table.Add(
		none("Wrong answers, of "+report.Count(judged), len(c.wrong)),
		none("Refusals of a known image", len(c.refusals)),
		none("Expected kinds of answer never seen", len(missing)),
		report.Row{Measure: "Peak memory", Measured: report.Size(w.peak), Target: report.AtMost(w.peak/proc.MiB, bench.MemoryLimitMiB, " MiB")},
	)
	faults := slices.Concat(c.wrong, c.refusals)
	if faults != nil {
		bench.Check(os.WriteFile(filepath.Join(r.Dir, "wrong-answers.log"), fmt.Appendln(nil, errors.Join(faults...)), 0o600))
	}
	table.Add(levels.rows(r.Soak >= 4*faultKinds*faultPeriod)...)
	bench.Check(errors.Join(faults[:min(len(faults), 10)]...))
	bench.Check(settled)
	if table.Missed() > 0 {
		bench.Check(errors.New("a target was missed"))
	}
}

// stir changes the world for the length of the run, and samples the daemon as it goes.
func (w *world) stir(length time.Duration) levels {
	start := time.Now()
	w.faultsFrom.Store(&start)
	defer w.faultsFrom.Store(nil)
	var samples levels
	// These fall in the first half, so that one process gives all the levels that are compared.
	upsets := []struct {
		what string
		run  func()
	}{{"restarted the daemon", w.restartDaemon}, {"restarted the API server", w.restartAPIServer}, {"killed the daemon", w.killDaemonInAnOutage}}
	done := 0
	next := pick(w.tenants)
	ticks := time.Tick(step)
	for i := 0; (time.Since(start) < length || done < len(upsets)) && w.r.Ctx.Err() == nil; i++ {
		<-ticks
		w.churn()
		if i%2 == 0 {
			w.repush()
			samples = append(samples, sample(w.daemon.Load(), float64(time.Since(start))/float64(length)))
		}
		if i%10 == 0 {
			w.rotate(next)
			if next = pick(w.tenants); i%30 == 0 {
				w.revoke(next)
			}
		}
		if done < len(upsets) && time.Since(start) > length*time.Duration(done+1)/8 {
			began := time.Now()
			upsets[done].run()
			log.Printf("soak: %3.0f s: %s, and took no samples for %.0f s", began.Sub(start).Seconds(), upsets[done].what, time.Since(began).Seconds())
			done++
		}
		if i%60 == 0 {
			log.Printf("soak: %3.0f s: %s", time.Since(start).Seconds(), samples[len(samples)-1])
		}
	}
	return samples
}

// compareBindings fails if the daemon has lost a container of a live workload, or kept a dead one.
func (w *world) compareBindings(d *listening, h *hostile) error {
	workloads := slices.Concat(w.churning, h.workloads)
	for _, t := range w.tenants {
		workloads = append(workloads, t.steady)
	}
	var want, got []string
	var hoarded []*pb.Binding
	for _, workload := range workloads {
		want = append(want, bindingsOf(workload)...)
	}
	for request := (&pb.ListBindingsRequest{}); ; {
		page, err := d.Client.ListBindings(w.r.Ctx, request)
		if err != nil {
			return err
		}
		for _, binding := range page.Bindings {
			if binding.GetWorkload().GetNamespace() == hoardName {
				hoarded = append(hoarded, binding)
				continue
			}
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
	return h.hoard.check(hoarded)
}

func bindingsOf(workload *cluster.Workload) (bindings []string) {
	for _, image := range workload.Images {
		bindings = append(bindings, describe(workload.Namespace, workload.Name, image))
	}
	return bindings
}

func describe(namespace, name, image string) string { return namespace + "/" + name + " " + image }
