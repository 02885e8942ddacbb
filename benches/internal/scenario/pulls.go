package scenario

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/load"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/daemon"
	"imgmeta.example/rig/registry"
)

const (
	gigabit   = 125_000_000 // bytes a second
	blockSize = 64 << 10
)

// link serves one layer, a block over and over, at a rate that all its readers share.
type link struct {
	block  []byte
	blocks int
	digest string
	sent   atomic.Int64
	// asStorage leaves out the header in which a registry names the digest.
	asStorage atomic.Bool

	mu   sync.Mutex
	free time.Time
}

func newLink(blocks int) *link {
	l := &link{block: make([]byte, blockSize), blocks: blocks}
	_, _ = rand.NewChaCha8([32]byte{}).Read(l.block) // Never fails.
	hash := sha256.New()
	for range blocks {
		hash.Write(l.block)
	}
	l.digest = fmt.Sprintf("sha256:%x", hash.Sum(nil))
	return l
}

func (l *link) serve(w http.ResponseWriter, request *http.Request) bool {
	if !strings.HasSuffix(request.URL.Path, l.digest) {
		return false
	}
	if !l.asStorage.Load() {
		w.Header().Set("Docker-Content-Digest", l.digest)
	}
	w.Header().Set("Content-Length", strconv.Itoa(l.blocks*blockSize))
	for range l.blocks {
		time.Sleep(time.Until(l.reserve()))
		if _, err := w.Write(l.block); err != nil {
			break
		}
		l.sent.Add(blockSize)
	}
	return true
}

// reserve returns when the next block may go. Idle time is made up for only as far as a sleep overshoots.
func (l *link) reserve() time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	if earliest := time.Now().Add(-5 * time.Millisecond); l.free.Before(earliest) {
		l.free = earliest
	}
	l.free = l.free.Add(time.Second * blockSize / gigabit)
	return l.free
}

// pull reads the whole layer from url.
func (l *link) pull(ctx context.Context, url string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	reply, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	// The wrapper hides Discard's own small buffer.
	size, err := io.CopyBuffer(struct{ io.Writer }{io.Discard}, reply.Body, make([]byte, blockSize))
	if err == nil && size != int64(l.blocks*blockSize) {
		err = fmt.Errorf("%s: %s with %d bytes", url, reply.Status, size)
	}
	return err
}

// Pulls reads layers through the registry endpoint, and times hits meanwhile.
func Pulls(r *bench.Run, table *report.Table) {
	const streams, tenants = 100, 4
	layer := newLink(r.Size(4096))
	window := time.Duration(r.Size(10)) * time.Second
	table.Note = fmt.Sprintf("A layer of %s from a registry that sends 1 Gbit/s in all, without TLS. The peer is the same client, "+
		"reading from the registry. Hits are timed every millisecond for %s, beside %d pulls by %d namespaces.",
		report.Size(float64(layer.blocks*blockSize)), window, streams, tenants)

	server := r.Registry(registry.Options{Intercept: layer.serve})
	image := server.Push(registry.Build("apps/service", "v1", 0))
	control := clusterWithTenants(r, server.Host, tenants)
	bench.Check(control.Pin(r.Cores.Rest))
	// With less memory, most of the pulls would wait their turn.
	d := r.Daemon(r.Cores.Server, server.Host, control, "--http-listen=127.0.0.1:0", "--serve-images", "--memory-limit=1GiB")
	endpoint := bench.Must(daemon.Listener(r.Ctx, d.Process, "http"))
	direct := fmt.Sprintf("http://%s/v2/%s/blobs/%s", server.Host, image.Repository, layer.digest)
	through := func(i int) string {
		host := strings.Replace(server.Host, ":", ".port_", 1)
		return fmt.Sprintf("http://%s/v2/%s/default_pull/%s/%s/blobs/%s", endpoint, tenant(i%tenants), host, image.Repository, layer.digest)
	}

	var ours, theirs []time.Duration
	for range r.Rounds {
		theirs = append(theirs, timed(func() { bench.Check(layer.pull(r.Ctx, direct)) }))
		ours = append(ours, timed(func() { bench.Check(layer.pull(r.Ctx, through(0))) }))
	}
	layer.asStorage.Store(true)
	twice := []time.Duration{timed(func() { bench.Check(layer.pull(r.Ctx, through(0))) })}
	layer.asStorage.Store(false)
	rate := func(took []time.Duration) string {
		return report.Size(float64(layer.blocks*blockSize)/report.Median(took).Seconds()) + "/s"
	}

	k := newKey(server.Host, image, bench.Pod(tenant(0)))
	bench.Must(d.Client.GetImageConfig(r.Ctx, k.request))
	hits := func() time.Duration {
		ctx, stop := context.WithTimeout(r.Ctx, window)
		defer stop()
		return report.Quantile(bench.Must(load.Sample(ctx, time.Millisecond, func() error {
			reply, err := d.Client.GetImageConfig(r.Ctx, k.request)
			if err == nil && reply.GetProvenance().GetCache() != pb.CacheStatus_CACHE_STATUS_HIT {
				err = fmt.Errorf("%s was no hit", k.request.Image)
			}
			return err
		})), 0.99)
	}
	// beside gives a hit's p99, and the bytes a second that moved, while that many pulls are under way.
	beside := func(url func(int) string) (time.Duration, float64) {
		ctx, stop := context.WithCancel(r.Ctx)
		defer stop()
		var group errgroup.Group
		for i := range streams {
			group.Go(func() error {
				for {
					if err := layer.pull(ctx, url(i)); ctx.Err() != nil {
						return nil
					} else if err != nil {
						return err
					}
				}
			})
		}
		time.Sleep(time.Second)
		before := layer.sent.Load()
		p99 := hits()
		moved := float64(layer.sent.Load()-before) / window.Seconds()
		stop()
		bench.Check(group.Wait())
		return p99, moved
	}
	quiet := hits()
	besideDirect, directRate := beside(func(int) string { return direct })
	before := bench.Must(d.Process.Usage())
	busy, busyRate := beside(through)
	after := bench.Must(d.Process.Usage())

	throughput := ratioAtLeast("One pull's throughput, over a direct one's", report.Ratio(theirs, ours), 0.9)
	throughput.Measured += " (" + rate(ours) + ")"
	throughput.Peer = rate(theirs)
	slowdown := growth("A hit's p99 beside 100 pulls, over that with none", report.Time, quiet, busy, float64(busy)/float64(quiet), 2)
	slowdown.Peer = report.Time(besideDirect)
	table.Add(
		throughput,
		report.Row{Measure: "One pull that is read twice, as from private object storage", Measured: rate(twice), Peer: rate(theirs)},
		report.Row{Measure: "100 pulls together", Measured: report.Size(busyRate) + "/s", Peer: report.Size(directRate) + "/s"},
		memoryAtMost("Peak memory for each of them", (after.Peak-before.Resident)/streams, 2),
		slowdown,
	)
}
