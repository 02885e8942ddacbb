// Command bench measures imgmeta beside its peers and prints Markdown. benches/run builds and starts it.
package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/benches/internal/scenario"
	"imgmeta.example/benches/internal/soak"
	"imgmeta.example/rig/proc"
)

type entry struct {
	name string
	run  func(*bench.Run, *report.Table)
}

var byDefault = []entry{
	{"requests", scenario.Requests},
	{"latency", scenario.Latency},
	{"hit-cpu", scenario.HitCPU},
	{"rollout", scenario.Rollout},
	{"warming", scenario.Warming},
	{"idle", scenario.Idle},
	{"workloads", scenario.Workloads},
	{"grants", scenario.Grants},
	{"tags", scenario.Tags},
	{"secrets", scenario.Secrets},
}

var known = append(slices.Clone(byDefault), entry{"soak", soak.Run})

func main() {
	log.SetFlags(0)
	small := flag.Bool("small", false, "shrink every scenario, to try the harness out")
	flag.Usage = func() {
		var names []string
		for _, e := range known {
			names = append(names, e.name)
		}
		log.Printf("usage: benches/run [-small] [SCENARIO...]\nscenarios: %s\nWith none named, all but soak run.",
			strings.Join(names, " "))
	}
	flag.Parse()

	var chosen []entry
	for _, name := range flag.Args() {
		i := slices.IndexFunc(known, func(e entry) bool { return e.name == name })
		if i < 0 {
			log.Printf("unknown scenario %q", name)
			flag.Usage()
			os.Exit(2)
		}
		chosen = append(chosen, known[i])
	}
	if chosen == nil {
		chosen = byDefault
	}
	if err := run(chosen, *small); err != nil {
		log.Fatal(err)
	}
}

func run(chosen []entry, small bool) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	r := &bench.Run{Ctx: ctx, Binary: os.Getenv("IMGMETA_BIN"), Small: small}
	binary, err := os.ReadFile(r.Binary)
	if err != nil {
		return fmt.Errorf("IMGMETA_BIN: %w", err)
	}
	if r.Cores, err = proc.Divide(); err != nil {
		return err
	}
	if r.Dir, err = os.MkdirTemp("", "imgmeta-bench-"); err != nil {
		return err
	}

	fmt.Printf("# imgmeta benchmarks\n\n- Hardware: %s.\n", r.Cores.Describe())
	fmt.Printf("- Binary: %s, SHA-256 %.6x. Peers: %s.\n",
		report.Size(float64(len(binary))), sha256.Sum256(binary), runtime.Version())
	if small {
		fmt.Println("- **A small run: the targets are meant for full size.**")
	}
	var failed []string
	for _, e := range chosen {
		start := time.Now()
		table, err := r.Scenario(e.run)
		if len(table.Rows) > 0 {
			fmt.Printf("\n%s", table)
		}
		if ctx.Err() != nil {
			return errors.Join(errors.New("interrupted"), os.RemoveAll(r.Dir))
		} else if err != nil {
			failed = append(failed, e.name)
			log.Printf("%s failed: %v", e.name, err)
		} else {
			log.Printf("%s took %s; targets missed: %d", e.name, report.Time(time.Since(start)), table.Missed())
		}
	}
	if failed != nil {
		return fmt.Errorf("failed: %s; the servers' logs are in %s", strings.Join(failed, ", "), r.Dir)
	}
	return os.RemoveAll(r.Dir)
}
