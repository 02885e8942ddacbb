package soak

import (
	"time"

	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/benches/internal/bench"
)

func (w *world) client() pb.ImageMetadataServiceClient { return w.daemon.Load().Client }

// startDaemon gives every daemon of a run the same cache folder.
func (w *world) startDaemon() {
	if w.flags == nil {
		w.flags = append(w.r.Confined(), "--ttl="+ttl.String(), "--max-stale="+maxStale.String(), "--secret-ttl="+secretTTL.String(),
			"--negative-ttl="+negativeTTL.String(), "--registry-timeout="+registryTimeout.String())
		w.flags = append(w.flags, httpFlags(w.r)...)
	}
	d := w.r.DaemonOf(w.binary, w.r.Cores.All, w.registry.Host, w.cluster, w.flags...)
	bench.Check(d.AwaitWatches(w.r.Ctx))
	w.daemon.Store(d)
}

func (w *world) notePeak() { w.peak = max(w.peak, bench.Must(w.daemon.Load().Usage()).Peak) }

func (w *world) replaceDaemon(end func()) {
	w.notePeak()
	ended := w.ledger.begin(&w.ledger.restarts, time.Now())
	end()
	w.startDaemon()
	ended(time.Now())
}

func (w *world) restartDaemon() {
	w.replaceDaemon(func() { bench.Check(w.daemon.Load().Terminate()) })
}

// killDaemonInAnOutage leaves the next daemon nothing to answer from but its disk.
func (w *world) killDaemonInAnOutage() {
	w.down.Store(true)
	defer w.down.Store(false)
	w.replaceDaemon(func() {
		killed := time.Now()
		w.daemon.Load().Kill()
		// Answers that were under way are still noted, so they are waited for.
		time.Sleep(step)
		w.ledger.noteKill(killed)
	})
	time.Sleep(faultLength)
}
