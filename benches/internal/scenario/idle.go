package scenario

import (
	"time"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/daemon"
	"imgmeta.example/rig/registry"
)

// Idle measures a daemon that has no cluster and nothing to do.
func Idle(r *bench.Run, table *report.Table) {
	table.Title = "Idle"
	table.Note = "No cluster, one second after becoming ready."

	server := r.Registry(registry.Options{})
	k := newKey(server.Host, server.Push(build(0)), bench.Inline(server.Host, tenant(0)))
	var starts []time.Duration
	var idle, used []float64
	for range r.Size(3) {
		var d *daemon.Daemon
		starts = append(starts, timed(func() { d = r.Daemon(r.Cores.All, server.Host, nil) }))
		time.Sleep(time.Second)
		idle = append(idle, bench.Must(d.Usage()).Resident)
		bench.Check(k.verify(bench.Must(d.Client.GetImageConfig(r.Ctx, k.request))))
		used = append(used, bench.Must(d.Usage()).Resident)
		d.Stop()
	}
	table.Add(
		memoryAtMost("Resident memory", report.Median(idle), 15),
		memory("Resident memory after one look-up", report.Median(used)),
		report.Row{Measure: "Start to ready", Measured: report.Time(report.Median(starts))},
	)
}
