package scenario

import (
	"time"

	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/proc"
)

func ratioAtMost(measure string, ratio, bound float64) report.Row {
	return report.Row{Measure: measure, Measured: report.Times(ratio), Target: report.AtMost(ratio, bound, "×")}
}

func ratioAtLeast(measure string, ratio, bound float64) report.Row {
	return report.Row{Measure: measure, Measured: report.Times(ratio), Target: report.AtLeast(ratio, bound, "×")}
}

func memoryAtMost(measure string, bytes, mebibytes float64) report.Row {
	row := memory(measure, bytes)
	row.Target = report.AtMost(bytes/proc.MiB, mebibytes, " MiB")
	return row
}

func memory(measure string, bytes float64) report.Row {
	return report.Row{Measure: measure, Measured: report.Size(bytes)}
}

// growth compares a figure at two sizes. The caller supplies the ratio, which may be a paired one.
func growth[T any](measure string, format func(T) string, from, to T, ratio, bound float64) report.Row {
	row := ratioAtMost(measure, ratio, bound)
	row.Measured += " (" + format(from) + " to " + format(to) + ")"
	return row
}

func memoryGrowth(measure string, from, to, bound float64) report.Row {
	return growth(measure, report.Size, from, to, to/from, bound)
}

// timeGrowth compares samples that were taken in pairs.
func timeGrowth(measure string, from, to []time.Duration, bound float64) report.Row {
	return growth(measure, report.Time, report.Median(from), report.Median(to), report.Ratio(to, from), bound)
}
