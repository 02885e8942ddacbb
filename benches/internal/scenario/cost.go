package scenario

import (
	"time"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/load"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/proc"
)

// Many short bursts cancel a machine's drift better than a few long ones.
const (
	burstLength = 250 * time.Millisecond
	burstRounds = 11
)

// endpoint is one kind of call to one server.
type endpoint struct {
	server *proc.Process
	load.Target
}

// contender is an endpoint whose CPU cost is wanted.
type contender struct {
	endpoint
	calls []*load.Call

	// One entry per round: CPU time per call, and the share of a core that the server used.
	costs []time.Duration
	busy  []float64
}

// filled makes each of the calls in fill once. Those in hits are for compete.
func filled(r *bench.Run, at endpoint, fill, hits []*load.Call) *contender {
	generator := r.Generator(at.Target)
	defer generator.Close()
	bench.Check(generator.Each(r.Ctx, fill))
	return &contender{endpoint: at, calls: hits}
}

// compete gives each contender a burst in turn, round after round.
func compete(r *bench.Run, contenders ...*contender) {
	var generators []*load.Generator
	for _, c := range contenders {
		generators = append(generators, r.Generator(c.Target))
	}
	for range r.Size(burstRounds) {
		for i, c := range contenders {
			var answered int
			var took time.Duration
			cpu := bench.Must(c.server.CPUDuring(func() (err error) {
				took = timed(func() { answered, err = generators[i].Burst(r.Ctx, c.calls, burstLength) })
				return err
			}))
			c.costs = append(c.costs, cpu/time.Duration(max(answered, 1)))
			c.busy = append(c.busy, float64(cpu)/float64(took))
		}
	}
}

func (c *contender) cost() string { return report.Time(report.Median(c.costs)) }

// costOver returns how many times the other's cost this one's is.
func (c *contender) costOver(other *contender) float64 { return report.Ratio(c.costs, other.costs) }
