package scenario

import (
	"fmt"
	"time"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/load"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/daemon"
	"imgmeta.example/rig/registry"
)

// holding is a daemon in which every tenant reads every image.
type holding struct {
	*contender
	daemon *daemon.Daemon
	fill   []*load.Call
	// fillCPU is the time spent on all misses, and empty and peak the memory before and after.
	fillCPU     time.Duration
	empty, peak float64
}

// Grants fills three daemons: a base, one with ten times the images, and one with ten times the tenants.
func Grants(r *bench.Run, table *report.Table) {
	const tenants, slices = 10, 10
	count := r.Size(1000)
	table.Title = "Grants, images and tenants"
	table.Note = fmt.Sprintf("From a base of %d tenants that each read the same %s images, with `%s` so that nothing is evicted. "+
		"Memory is the peak, and includes a bearer token for every ten grants.", tenants, report.Count(count), roomyCache)

	server := r.Registry(registry.Options{})
	images := pushImages(server, 10*count)
	base := newHolding(r, server.Host, images[:count], tenants)
	moreImages := newHolding(r, server.Host, images, tenants)
	moreTenants := newHolding(r, server.Host, images[:count], 10*tenants)
	all := []*holding{base, moreImages, moreTenants}

	// The daemons take turns, so that a slow spell of the machine falls on all three.
	for slice := range slices {
		for _, h := range all {
			size := len(h.fill) / slices
			h.fillCPU += bench.Must(h.daemon.CPUDuring(func() error { return h.each(r, h.fill[slice*size:][:size]) }))
		}
	}
	for _, h := range all {
		bench.Check(h.each(r, h.calls)) // Every grant must still be held.
		h.peak = bench.Must(h.daemon.Usage()).Peak
		bench.Check(h.daemon.Pin(r.Cores.Server))
	}
	compete(r, moreImages.contender, base.contender, moreTenants.contender)

	size := fmt.Sprintf("%s grants over %s images", report.Count(len(moreImages.fill)), report.Count(len(images)))
	table.Add(
		memoryAtMost("Memory with "+size, moreImages.peak, 100),
		memory("Of which `imgmeta_cache_size_bytes` accounts for", bench.Must(moreImages.daemon.Metrics())["imgmeta_cache_size_bytes"]),
	)
	table.Add(moreImages.against(base, "Ten times the images")...)
	table.Add(moreTenants.against(base, "Ten times the tenants")...)
	table.Add(
		memory("Per image, one platform", (moreImages.peak-moreTenants.peak)/float64(len(images)-count)),
		memory("Per grant", (moreTenants.peak-base.peak)/float64(len(moreTenants.fill)-len(base.fill))),
	)
}

func newHolding(r *bench.Run, host string, images []*registry.Image, tenants int) *holding {
	var keys []key
	for i := range tenants {
		identity := bench.Inline(host, tenant(i))
		for _, image := range images {
			keys = append(keys, newKey(host, image, identity))
		}
	}
	d := r.Daemon(r.Cores.All, host, nil, roomyCache, "--ttl=1h")
	return &holding{
		contender: newContender(d.Process, d.Address, getImageConfig, hitCalls(keys)),
		daemon:    d,
		fill:      fillCalls(keys),
		empty:     bench.Must(d.Usage()).Peak,
	}
}

func (h *holding) against(base *holding, name string) []report.Row {
	return []report.Row{
		growth(name+": CPU time to fill", report.Time, base.fillCPU, h.fillCPU, float64(h.fillCPU)/float64(base.fillCPU), linear),
		memoryGrowth(name+": memory above idle", base.peak-base.empty, h.peak-h.empty, linear),
		timeGrowth(name+": CPU per hit", base.costs, h.costs, flat),
	}
}
