// Package report summarises samples and prints them as Markdown beside their targets.
package report

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"
)

// Table is the outcome of one scenario.
type Table struct {
	// Note says what a reader needs in order to judge the figures.
	Note string
	Rows []Row
}

// Row is one measure. Without a target it is there for information.
type Row struct {
	Measure, Measured, Peer string
	Target                  Target
}

// Target is a bound, and whether the measured value kept to it.
type Target struct {
	text string
	met  bool
}

// AtMost holds value to an upper bound. The unit follows the number as it is, such as "×" or " MiB".
func AtMost(value, bound float64, unit string) Target {
	return Target{fmt.Sprintf("at most %g%s", bound, unit), value <= bound}
}

// AtLeast holds value to a lower bound.
func AtLeast(value, bound float64, unit string) Target {
	return Target{fmt.Sprintf("at least %g%s", bound, unit), value >= bound}
}

// Exactly holds a count to one value.
func Exactly(value, want int64) Target {
	return Target{fmt.Sprint(want), value == want}
}

// Add appends rows.
func (t *Table) Add(rows ...Row) { t.Rows = append(t.Rows, rows...) }

// Missed counts the targets that were not met.
func (t Table) Missed() int {
	missed := 0
	for _, row := range t.Rows {
		if row.Target.text != "" && !row.Target.met {
			missed++
		}
	}
	return missed
}

// Header begins the one Markdown table that the rows of all scenarios go into.
const Header = "| Scenario | Measure | Target | imgmeta | Peer | Result |\n|---|---|---|---|---|---|\n"

// Markdown returns the rows, with the scenario's name in the first.
func (t Table) Markdown(scenario string) string {
	var out strings.Builder
	scenario = "`" + scenario + "`"
	for _, row := range t.Rows {
		result := ""
		if row.Target.met {
			result = "met"
		} else if row.Target.text != "" {
			result = "**missed**"
		}
		fmt.Fprintf(&out, "| %s |\n", strings.Join([]string{scenario, row.Measure, row.Target.text, row.Measured, row.Peer, result}, " | "))
		scenario = ""
	}
	return out.String()
}

// Quantile returns the smallest sample that at least the share q of all samples do not exceed.
func Quantile[T cmp.Ordered](samples []T, q float64) T {
	rank := int(math.Ceil(q * float64(len(samples))))
	return slices.Sorted(slices.Values(samples))[max(rank, 1)-1]
}

// Median returns the middle sample.
func Median[T cmp.Ordered](samples []T) T { return Quantile(samples, 0.5) }

// MedianOf returns the median of one field of the samples.
func MedianOf[S any, T cmp.Ordered](samples []S, field func(S) T) T {
	values := make([]T, len(samples))
	for i, sample := range samples {
		values[i] = field(sample)
	}
	return Median(values)
}

// Ratio returns the median of a[i]/b[i]. Each pair was taken together, so drift cancels out.
func Ratio[T ~int64 | ~float64](a, b []T) float64 {
	ratios := make([]float64, len(a))
	for i := range a {
		ratios[i] = float64(a[i]) / float64(b[i])
	}
	return Median(ratios)
}

// Time formats a duration to three figures.
func Time(d time.Duration) string {
	switch {
	case d >= time.Second:
		return figures(d.Seconds()) + " s"
	case d >= time.Millisecond:
		return figures(d.Seconds()*1e3) + " ms"
	default:
		return figures(d.Seconds()*1e6) + " µs"
	}
}

// Size formats a number of bytes to three figures.
func Size(bytes float64) string {
	if math.Abs(bytes) >= 1<<20 {
		return figures(bytes/(1<<20)) + " MiB"
	}
	return figures(bytes/(1<<10)) + " KiB"
}

// Times formats a ratio to three figures.
func Times(ratio float64) string { return figures(ratio) + "×" }

// Count formats a number with thousands separators.
func Count[T int | int64](n T) string {
	if n < 1000 {
		return fmt.Sprint(n)
	}
	return fmt.Sprintf("%s,%03d", Count(n/1000), n%1000)
}

func figures(value float64) string {
	switch size := math.Abs(value); {
	case size >= 100:
		return Count(int64(math.Round(value)))
	case size >= 10:
		return fmt.Sprintf("%.1f", value)
	default:
		return fmt.Sprintf("%.2f", value)
	}
}
