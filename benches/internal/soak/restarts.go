package soak

import (
	"fmt"
	"slices"
	"time"

	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/rig/daemon"
)

func (w *world) client() pb.ImageMetadataServiceClient { return w.daemon.Load().Client }

// startDaemon gives every daemon of a run the same cache folder. As behind a Service, calls go to it
// once it is ready, which is before it has listed the cluster.
func (w *world) startDaemon() {
	if w.flags == nil {
		var service []string
		service, w.tls = serviceFlags(w.r)
		w.flags = append(w.r.Confined(), "--ttl="+ttl.String(), "--max-stale="+maxStale.String(), "--secret-ttl="+secretTTL.String(),
			"--negative-ttl="+negativeTTL.String(), "--registry-timeout="+registryTimeout.String())
		w.flags = append(w.flags, service...)
	}
	w.serial++
	l := &listening{socket: fmt.Sprintf("unix:%s/soak-%d.sock", w.r.Dir, w.serial), ports: map[string]string{}}
	l.Daemon = w.r.DaemonOf(w.binary, w.r.Cores.All, w.registry.Host, w.account, slices.Concat(w.flags, []string{"--listen=" + l.socket})...)
	for _, server := range []string{"grpc", "http", "admin"} {
		l.ports[server] = bench.Must(daemon.Listener(w.r.Ctx, l.Process, server))
	}
	conn := l.connect()
	w.r.Cleanup(func() { conn.Close() })
	l.Client = pb.NewImageMetadataServiceClient(conn)
	w.daemon.Store(l)
}

func (w *world) awaitLists() { bench.Check(w.daemon.Load().AwaitWatches(w.r.Ctx)) }

func (w *world) notePeak() { w.peak = max(w.peak, bench.Must(w.daemon.Load().Usage()).Peak) }

func (w *world) replaceDaemon(end func()) {
	w.notePeak()
	ended := w.ledger.begin(&w.ledger.restarts, time.Now())
	listed := w.ledger.begin(&w.ledger.firstLists, time.Now())
	end()
	w.startDaemon()
	ended(time.Now())
	w.awaitLists()
	listed(time.Now())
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
