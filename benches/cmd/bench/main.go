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
	{"json", scenario.JSON},
	{"rollout", scenario.Rollout},
	{"admission", scenario.Admission},
	{"burst", scenario.Burst},
	{"shared", scenario.Shared},
	{"warming", scenario.Warming},
	{"largest", scenario.Largest},
	{"cluster", scenario.Cluster},
	{"growth", scenario.Growth},
	{"tags", scenario.Tags},
	{"update", scenario.Update},
	{"pulls", scenario.Pulls},
}

var known = append(slices.Clone(byDefault), entry{"signatures", scenario.Signatures}, entry{"previous", scenario.Previous}, entry{"soak", soak.Run})

func main() {
	log.SetFlags(0)
	r := &bench.Run{Binary: os.Getenv("IMGMETA_BIN"), Previous: os.Getenv("IMGMETA_PREVIOUS_BIN")}
	flag.Float64Var(&r.Scale, "scale", 1, "multiply every size by this")
	flag.BoolFunc("small", "the same as -scale 0.1, to try the harness out", func(string) error { r.Scale = 0.1; return nil })
	flag.DurationVar(&r.Soak, "soak", 10*time.Minute, "how long soak runs")
	flag.DurationVar(&r.Hold, "hold", 0, "how long largest is left alone before its rollout")
	flag.BoolVar(&r.Pinned, "pinned", false, "give the pods of largest their digests, as admission with pin does")
	flag.IntVar(&r.Rounds, "rounds", 3, "how often warming is repeated")
	flag.Func("flag", "add a `flag` to every daemon's; may be repeated", func(value string) error { r.Flags = append(r.Flags, value); return nil })
	flag.Usage = func() {
		var names []string
		for _, e := range known {
			names = append(names, e.name)
		}
		log.Printf("usage: benches/run [OPTION...] [SCENARIO...]\nscenarios: %s\nWith none named, all but signatures, previous and soak run.",
			strings.Join(names, " "))
		flag.PrintDefaults()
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
	if r.Scale <= 0 || r.Rounds < 1 {
		log.Fatal("-scale and -rounds must be above zero")
	}
	if err := run(r, chosen); err != nil {
		log.Fatal(err)
	}
}

func run(r *bench.Run, chosen []entry) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	r.Ctx = ctx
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

	fmt.Printf("- Hardware: %s.\n", r.Cores.Describe())
	fmt.Printf("- Binary: %s, SHA-256 %.6x. Peers: %s.\n",
		report.Size(float64(len(binary))), sha256.Sum256(binary), runtime.Version())
	if r.Scale != 1 {
		fmt.Printf("- **Sizes are multiplied by %g. The targets are meant for full size.**\n", r.Scale)
	}
	if r.Flags != nil {
		fmt.Printf("- **Every daemon also has `%s`.**\n", strings.Join(r.Flags, " "))
	}
	fmt.Print("\n", report.Header)
	var failed, notes []string
	defer func() { fmt.Print("\n", strings.Join(notes, "")) }()
	for _, e := range chosen {
		start := time.Now()
		table, err := r.Scenario(e.run)
		if len(table.Rows) > 0 {
			fmt.Print(table.Markdown(e.name))
			notes = append(notes, fmt.Sprintf("- `%s`: %s\n", e.name, table.Note))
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
