package scenario

import (
	"context"
	"fmt"
	"time"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/cluster"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/proc"
	"imgmeta.example/rig/registry"
)

const (
	workloadTenants    = 50
	workloadContainers = 2
	workloadReplicas   = 10
)

// estate is a cluster that grows between measurements.
type estate struct {
	r         *bench.Run
	host      string
	control   *cluster.Cluster
	images    []*registry.Image
	workloads []*cluster.Workload
}

// footprint is what a new daemon uses to list a cluster and warm all of it.
type footprint struct {
	resident, peak float64
	cpu, elapsed   time.Duration
}

// Workloads measures start-up and memory as a cluster grows.
func Workloads(r *bench.Run, table *report.Table) {
	count := r.Size(1000)
	tenth, pods, injectedPods := count/10, count*workloadReplicas, count*workloadReplicas/2
	table.Title = "Workloads"
	table.Note = fmt.Sprintf("%s Deployments of %d pods in %d namespaces, each with %d images of its own, "+
		"warmed for both platforms with `%s`. Slopes are of peak memory.",
		report.Count(count), workloadReplicas, workloadTenants, workloadContainers, unlimitedWarming)

	server := r.Registry(registry.Options{})
	e := &estate{r: r, host: server.Host, images: pushImages(server, count*workloadContainers)}
	e.control = clusterWithTenants(r, e.host, workloadTenants)
	e.workloads = deal(e.host, e.images, workloadContainers, workloadTenants)

	empty := e.measure(0)
	addWorkloads(r, e.control, e.workloads[:tenth])
	e.addPods(e.workloads[:tenth], 0, workloadReplicas)
	small, smallHit := e.measure(tenth), e.hitOverHealth(tenth)
	addWorkloads(r, e.control, e.workloads[tenth:])
	fewPods := e.measure(count)
	e.addPods(e.workloads[tenth:], 0, workloadReplicas)
	full, fullHit := e.measure(count), e.hitOverHealth(count)
	sidecar := server.Push(registry.Build("shared/sidecar", "v1", 0)).Reference(e.host)
	e.addPods(e.workloads, workloadReplicas, injectedPods/count, sidecar)
	injected := e.measure(count)

	size := fmt.Sprintf("%s pods and %s images", report.Count(pods), report.Count(len(e.images)))
	table.Add(
		memoryAtMost("Peak memory with "+size, full.peak, 64),
		memory("Resident memory once warm", full.resident),
		memory("Peak memory with no workloads", empty.peak),
		report.Row{Measure: "Start to all warm", Measured: report.Time(full.elapsed)},
		growth("Ten times the workloads: CPU time to list and warm", report.Time, small.cpu, full.cpu,
			float64(full.cpu)/float64(small.cpu), linear),
		memoryGrowth("Ten times the workloads: peak memory above none", small.peak-empty.peak, full.peak-empty.peak, linear),
		growth("Ten times the workloads: hit ÷ health check", report.Times, smallHit, fullHit, fullHit/smallHit, flat),
		memory("Per Deployment, with its ReplicaSet and warm images", (fewPods.peak-small.peak)/float64(count-tenth)),
		memory("Per pod that matches its Deployment", (full.peak-fewPods.peak)/float64(pods-pods/10)),
		memory("Per pod with an injected sidecar", (injected.peak-full.peak)/float64(injectedPods)),
	)
}

func (e *estate) addPods(workloads []*cluster.Workload, firstReplica, replicas int, injected ...string) {
	bench.Check(e.control.Pin(e.r.Cores.All))
	bench.Check(cluster.Each(e.r.Ctx, len(workloads)*replicas, func(ctx context.Context, i int) error {
		return e.control.AddPod(ctx, workloads[i/replicas], firstReplica+i%replicas, injected...)
	}))
}

// measure starts daemons on a cluster that holds so many workloads, and returns their medians.
func (e *estate) measure(workloads int) footprint {
	var runs []footprint
	for range e.r.Size(3) {
		start := time.Now()
		d := e.r.Daemon(e.r.Cores.All, e.host, e.control, unlimitedWarming)
		bench.Check(d.AwaitWarm(e.r.Ctx, workloads*workloadContainers))
		usage := bench.Must(d.Usage())
		runs = append(runs, footprint{usage.Resident, usage.Peak, usage.CPUSince(proc.Usage{}), time.Since(start)})
		d.Stop()
	}
	return footprint{
		resident: report.MedianOf(runs, func(f footprint) float64 { return f.resident }),
		peak:     report.MedianOf(runs, func(f footprint) float64 { return f.peak }),
		cpu:      report.MedianOf(runs, func(f footprint) time.Duration { return f.cpu }),
		elapsed:  report.MedianOf(runs, func(f footprint) time.Duration { return f.elapsed }),
	}
}

// hitOverHealth returns the cost of a hit by workload identity. The two sizes are measured
// far apart in time, so each is given in health checks of the same process.
func (e *estate) hitOverHealth(workloads int) float64 {
	bench.Check(e.control.Pin(e.r.Cores.Rest))
	d := e.r.Daemon(e.r.Cores.Server, e.host, e.control, unlimitedWarming)
	defer d.Stop()
	keys := make([]key, workloads*workloadContainers)
	for i := range keys {
		keys[i] = newKey(e.host, e.images[i], bench.Workload(e.workloads[i/workloadContainers]))
	}
	bench.Check(d.AwaitWarm(e.r.Ctx, len(keys)))
	hit := newContender(d.Process, d.Address, getImageConfig, hitCalls(keys))
	health := newContender(d.Process, d.Address, healthCheck, healthCalls())
	compete(e.r, hit, health)
	bench.Check(e.control.Pin(e.r.Cores.All))
	return hit.costOver(health)
}
