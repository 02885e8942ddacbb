// Package bench gives a scenario what testing.T gives a test: parts that are stopped when it ends,
// and a way to give up at the first error.
package bench

import (
	"context"
	"os"
	"path/filepath"
	"slices"

	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/benches/internal/cluster"
	"imgmeta.example/benches/internal/load"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/daemon"
	"imgmeta.example/rig/proc"
	"imgmeta.example/rig/registry"
)

// Run is the setting of the scenarios.
type Run struct {
	Ctx   context.Context
	Cores proc.Machine
	// Binary is the path of imgmeta, and Dir a folder for logs and data.
	Binary, Dir string
	// Small shrinks every scenario, to try the harness out.
	Small bool

	cleanups []func()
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

// Size returns a scenario's full size, or a tenth of it in a small run.
func (r *Run) Size(full int) int {
	if r.Small {
		return max(1, full/10)
	}
	return full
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
func (r *Run) Daemon(cores proc.Cores, host string, control *cluster.Cluster, flags ...string) *daemon.Daemon {
	attach := "--no-cluster"
	if control != nil {
		attach = "--kubeconfig=" + control.Kubeconfig()
	}
	flags = slices.Concat([]string{attach, "--plain-http=" + host, "--allow-registry=" + host}, flags)
	d := Must(daemon.Start(r.Ctx, r.Binary, r.Dir, cores, flags...))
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
func (r *Run) Generator(address, method string) *load.Generator {
	generator := Must(load.Dial(address, method))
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
