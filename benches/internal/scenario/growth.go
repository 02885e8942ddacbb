package scenario

import (
	"fmt"
	"time"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/load"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/proc"
	"imgmeta.example/rig/registry"
)

// footprint is what a daemon used to list a cluster and warm all of it.
type footprint struct {
	cpu  time.Duration
	peak float64
	hits *contender
}

// Growth compares a base cluster with one of ten times the pods, the images and the tenants.
func Growth(r *bench.Run, table *report.Table) {
	const tenants, replicas = 10, 10
	count := r.Size(800)
	table.Note = fmt.Sprintf("From a scripted API server, and a base of %s pods and %s images in %d namespaces. Time is CPU time to list "+
		"and warm, and memory is the peak above that with no workloads. Hits are by `ResolvePod`, spread over every Deployment.",
		report.Count(count/imagesPerDeployment*replicas), report.Count(count), tenants)

	server := r.Registry(registry.Options{})
	images := pushImages(server, 10*count)
	measure := func(apps []app, tenants, replicas int) footprint {
		d := r.Daemon(r.Cores.All, server.Host, scripted(r, server.Host, tenants, apps, replicas), unlimitedWarming, roomyCache, "--ttl=1h")
		bench.Check(d.AwaitWarm(r.Ctx, len(apps)*imagesPerDeployment))
		usage := bench.Must(d.Usage())
		bench.Check(d.Pin(r.Cores.Server))
		fill, hits := podCalls(r.Templates(), apps)
		return footprint{usage.CPUSince(proc.Usage{}), usage.Peak, filled(r, endpoint{d.Process, load.Pipelined(d.Address, resolvePod)}, fill, hits)}
	}
	few := deal(server.Host, images[:count], imagesPerDeployment, tenants)
	// Each further tenant runs the images of one of the first, with a login of its own.
	var copies []app
	for round := range 10 {
		for i, a := range few {
			copies = append(copies, newApp(server.Host, tenant(round*tenants+i%tenants), a.Name, a.images...))
		}
	}
	empty, base := measure(nil, tenants, 0), measure(few, tenants, replicas)
	grown := []footprint{
		measure(few, tenants, 10*replicas),
		measure(deal(server.Host, images, imagesPerDeployment, tenants), tenants, replicas/10),
		measure(copies, 10*tenants, replicas/10),
	}
	compete(r, grown[0].hits, base.hits, grown[1].hits, grown[2].hits)

	for i, what := range []string{"pods", "images", "tenants"} {
		name, f := "Ten times the "+what, grown[i]
		table.Add(
			growth(name+": time", report.Time, base.cpu, f.cpu, float64(f.cpu)/float64(base.cpu), linear),
			memoryGrowth(name+": memory", base.peak-empty.peak, f.peak-empty.peak, linear),
			timeGrowth(name+": CPU per hit", base.hits.costs, f.hits.costs, noise),
		)
	}
	table.Add(memory("Peak memory with no workloads", empty.peak))
}
