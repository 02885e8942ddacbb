package scenario

import (
	"errors"
	"fmt"
	"time"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/load"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/daemon"
)

// Previous compares the cost of a hit with that in an earlier release.
func Previous(r *bench.Run, table *report.Table) {
	if r.Previous == "" {
		bench.Check(errors.New("IMGMETA_PREVIOUS_BIN must name the binary to compare with"))
	}
	l := newHitLoad(r, r.Size(3000))
	now, before := l.daemon, l.start(r.Previous)
	table.Note = fmt.Sprintf("The peer is an earlier release, under the load of `hit-cpu` with %s images. "+
		"Waiting time is the median for one call at a time through grpc-go.", report.Count(len(l.keys)))

	compareCPU := func(name, method string, fill, hits []*load.Call) {
		on := func(d *daemon.Daemon) *contender {
			return filled(r, endpoint{d.Process, load.Pipelined(d.Address, method)}, fill, hits)
		}
		ours, theirs := on(now), on(before)
		compete(r, ours, theirs)
		table.Add(report.Row{Measure: name + ": CPU per hit", Measured: ours.cost() + " (" + report.Times(ours.costOver(theirs)) + ")", Peer: theirs.cost()})
	}
	compareWait := func(name string, call func(d *daemon.Daemon, i int)) {
		var ours, theirs []time.Duration
		for i := range r.Size(3000) {
			ours = append(ours, timed(func() { call(now, i) }))
			theirs = append(theirs, timed(func() { call(before, i) }))
		}
		table.Add(report.Row{Measure: name + ": waiting time", Peer: report.Time(report.Median(theirs)),
			Measured: report.Time(report.Median(ours)) + " (" + report.Times(report.Ratio(ours, theirs)) + ")"})
	}

	fill, hits := podCalls(r.Templates(), l.apps)
	compareCPU("`ResolvePod`", resolvePod, fill, hits)
	compareWait("`ResolvePod`", func(d *daemon.Daemon, i int) {
		a := l.apps[i%len(l.apps)]
		bench.Must(a.verify(bench.Must(d.Client.ResolvePod(r.Ctx, a.admission(r.Templates())))))
	})
	compareCPU("`GetImageConfig`", getImageConfig, fillCalls(l.keys), hitCalls(l.keys))
	compareWait("`GetImageConfig`", func(d *daemon.Daemon, i int) {
		k := l.keys[i%len(l.keys)]
		bench.Check(k.verify(bench.Must(d.Client.GetImageConfig(r.Ctx, k.request))))
	})
}
