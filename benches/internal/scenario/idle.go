package scenario

import (
	"time"

	"imgmeta.example/benches/internal/daemon"
	"imgmeta.example/benches/internal/registry"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/benches/internal/rig"
)

// Idle measures a daemon that has no cluster and nothing to do.
func Idle(r *rig.Rig, table *report.Table) {
	table.Title = "Idle"
	table.Note = "No cluster, one second after becoming ready."

	server := r.Registry(registry.Options{})
	k := newKey(server.Host, server.Push(build(0)), rig.Inline(server.Host, tenant(0)))
	var starts []time.Duration
	var idle, used []float64
	for range r.Size(3) {
		var d *daemon.Daemon
		starts = append(starts, timed(func() { d = r.Daemon(r.Cores.All, server.Host, nil) }))
		time.Sleep(time.Second)
		idle = append(idle, rig.Must(d.Usage()).Resident)
		rig.Check(k.verify(rig.Must(d.Client.GetImageConfig(r.Ctx, k.request))))
		used = append(used, rig.Must(d.Usage()).Resident)
		d.Stop()
	}
	table.Add(
		memoryAtMost("Resident memory", report.Median(idle), 15),
		memory("Resident memory after one look-up", report.Median(used)),
		report.Row{Measure: "Start to ready", Measured: report.Time(report.Median(starts))},
	)
}
