// Package bench gives a scenario what testing.T gives a test: parts that are stopped when it ends,
// and a way to give up at the first error.
package bench

import (
	"context"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"time"

	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/benches/internal/cluster"
	"imgmeta.example/benches/internal/load"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/daemon"
	"imgmeta.example/rig/proc"
	"imgmeta.example/rig/registry"
)

// MemoryLimitMiB is the charts' limit.
const MemoryLimitMiB = 256

// Run is the setting of the scenarios.
type Run struct {
	Ctx   context.Context
	Cores proc.Machine
	// Binary is the path of imgmeta, Previous that of an earlier release, and Dir a folder for logs and data.
	Binary, Previous, Dir string
	// Scale multiplies each scenario's sizes.
	Scale float64
	// Soak, Hold and Rounds are the options of those names.
	Soak, Hold time.Duration
	Rounds     int
	// Pinned gives the largest cluster's pods their digests, as admission with pin does.
	Pinned bool
	// Flags are added to those of every daemon.
	Flags []string

	templates *cluster.Templates
	cleanups  []func()
}

// Control is an API server, real or scripted.
type Control interface {
	Kubeconfig() string
}

type failure struct{ err error }

// Check ends the scenario if err is set. Call it only from the scenario's own goroutine.
func Check(err error) {
	if err != nil {
		panic(failure{err})
	}
}

// Must is Check for a call that also returns a value.
func Must[T any](value T, err error) T {
	Check(err)
	return value
}

// Scenario runs one and stops what it started. The table keeps the rows added before an error.
func (r *Run) Scenario(scenario func(*Run, *report.Table)) (table report.Table, err error) {
	defer func() {
		for _, cleanup := range slices.Backward(r.cleanups) {
			cleanup()
		}
		r.cleanups = nil
		switch stopped := recover().(type) {
		case nil:
		case failure:
			err = stopped.err
		default:
			panic(stopped)
		}
	}()
	Check(proc.PinSelf(r.Cores.Rest))
	scenario(r, &table)
	return table, nil
}

// Cleanup runs stop when the scenario ends.
func (r *Run) Cleanup(stop func()) { r.cleanups = append(r.cleanups, stop) }

// Size scales a scenario's full size.
func (r *Run) Size(full int) int { return max(1, int(math.Round(float64(full)*r.Scale))) }

// Confined returns the flags of a daemon with the charts' memory limit and an empty cache folder.
func (r *Run) Confined() []string {
	return []string{fmt.Sprintf("--memory-limit=%dMiB", MemoryLimitMiB), "--cache-dir=" + Must(os.MkdirTemp(r.Dir, "cache-"))}
}

// Templates are captured on first use, from a control plane that is started for that alone.
func (r *Run) Templates() *cluster.Templates {
	if r.templates == nil {
		control := Must(cluster.Start(r.Ctx, r.Dir, r.Cores.All))
		defer control.Stop()
		r.templates = Must(control.Capture(r.Ctx))
	}
	return r.templates
}

// Registry starts a registry in this process.
func (r *Run) Registry(options registry.Options) *registry.Registry {
	server := Must(registry.Start(options))
	r.Cleanup(server.Stop)
	return server
}

// Cluster starts a control plane on every core. Pin it before timing anything.
func (r *Run) Cluster() *cluster.Cluster {
	control := Must(cluster.Start(r.Ctx, r.Dir, r.Cores.All))
	r.Cleanup(control.Stop)
	return control
}

// Daemon starts imgmeta for the registry at host. The cluster may be nil.
func (r *Run) Daemon(cores proc.Cores, host string, control Control, flags ...string) *daemon.Daemon {
	return r.DaemonOf(r.Binary, cores, host, control, flags...)
}

// DaemonOf is Daemon for another binary.
func (r *Run) DaemonOf(binary string, cores proc.Cores, host string, control Control, flags ...string) *daemon.Daemon {
	attach := "--no-cluster"
	if control != nil {
		attach = "--kubeconfig=" + control.Kubeconfig()
	}
	flags = slices.Concat([]string{attach, "--plain-http=" + host, "--allow-registry=" + host}, flags, r.Flags)
	d := Must(daemon.Start(r.Ctx, binary, r.Dir, cores, flags...))
	r.Cleanup(d.Stop)
	return d
}

// Server starts a command that prints its address, and returns that address too.
func (r *Run) Server(name string, cores proc.Cores, argv ...string) (*proc.Process, string) {
	process := Must(proc.Start(proc.Command{Name: name, Dir: r.Dir, Cores: cores, Argv: argv}))
	r.Cleanup(process.Kill)
	return process, Must(process.AwaitAddress(r.Ctx))
}

// Sibling returns the path of a program that was built beside this one.
func Sibling(name string) string { return filepath.Join(filepath.Dir(Must(os.Executable())), name) }

// Generator connects a load generator.
func (r *Run) Generator(target load.Target) *load.Generator {
	generator := Must(load.Dial(target))
	r.Cleanup(generator.Close)
	return generator
}

// Inline is the identity of a registry user, sent with the call.
func Inline(host, user string) *pb.Identity {
	return &pb.Identity{Source: &pb.Identity_DockerConfig{DockerConfig: registry.DockerConfig(host, user)}}
}

// Pod is the identity of a pod that names its namespace's pull secret.
func Pod(namespace string) *pb.Identity {
	pod := &pb.PodIdentity{Namespace: namespace, PullSecrets: []string{cluster.PullSecret}}
	return &pb.Identity{Source: &pb.Identity_Pod{Pod: pod}}
}

// Workload is the identity of a watched Deployment.
func Workload(w *cluster.Workload) *pb.Identity {
	reference := &pb.WorkloadRef{Namespace: w.Namespace, Kind: "Deployment", Name: w.Name}
	return &pb.Identity{Source: &pb.Identity_Workload{Workload: reference}}
}
