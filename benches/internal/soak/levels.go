package soak

import (
	"errors"
	"fmt"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/report"
)

// level is what the daemon held at one moment.
type level struct {
	// progress runs from 0 to 1.
	progress               float64
	resident, tasks, files float64
}

type levels []level

func (l level) String() string {
	return fmt.Sprintf("%s, %.0f tasks, %.0f file descriptors", report.Size(l.resident), l.tasks, l.files)
}

func sample(d *listening, progress float64) level {
	usage := bench.Must(d.Usage())
	tasks, found := bench.Must(d.MetricsWith(sharedToken))["imgmeta_tasks"]
	if !found {
		bench.Check(errors.New("imgmeta_tasks is not among the metrics"))
	}
	return level{progress, usage.Resident, tasks, float64(usage.Files)}
}

// floor is the lower quartile. A leak lifts it, whereas calls in flight lift only the samples above it.
func (l levels) floor(field func(level) float64) float64 {
	values := make([]float64, len(l))
	for i, s := range l {
		values[i] = field(s)
	}
	return report.Quantile(values, 0.25)
}

// rows compares the last quarter of the run with the one before. The bounds hold only in a run that is
// long enough for each quarter to have every kind of fault.
func (l levels) rows(bounded bool) []report.Row {
	var earlier, later levels
	for _, s := range l {
		if s.progress >= 0.75 {
			later = append(later, s)
		} else if s.progress >= 0.5 {
			earlier = append(earlier, s)
		}
	}
	if len(earlier) == 0 || len(later) == 0 {
		bench.Check(errors.New("too few samples: the API server took most of the run to restart"))
	}
	row := func(measure string, field func(level) float64, format func(float64) string, bound float64) report.Row {
		from, to := earlier.floor(field), later.floor(field)
		row := report.Row{Measure: measure + ", third quarter to last", Measured: fmt.Sprintf("%s (%s to %s)", report.Times(to/from), format(from), format(to))}
		if bounded {
			row.Target = report.AtMost(to/from, bound, "×")
		}
		return row
	}
	count := func(n float64) string { return report.Count(int(n)) }
	// Connection pools make the counts wander. A steady leak that doubles one over the run still shows as 1.15×.
	return []report.Row{
		row("Resident memory", func(s level) float64 { return s.resident }, report.Size, 1.1),
		row("Tasks", func(s level) float64 { return s.tasks }, count, 1.1),
		row("File descriptors", func(s level) float64 { return s.files }, count, 1.1),
	}
}
