package compat

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"imgmeta.example/rig"
)

var marker = regexp.MustCompile(`kept-[a-z-]+`)

// rendered fails if a chart refuses a value, or drops one that holds a marker.
func rendered(t *testing.T, chart string, files ...string) error {
	args, values := []string{"template", chart}, ""
	for _, file := range files {
		args = append(args, "--values="+file)
		values += string(rig.Must(os.ReadFile(file)))
	}
	manifests, err := rig.Helm(t, nil, args...)
	if err != nil {
		return err
	}
	found := strings.Join(marker.FindAllString(manifests, -1), " ") + " "
	for _, word := range marker.FindAllString(values, -1) {
		if !strings.Contains(found, word+" ") {
			err = errors.Join(err, fmt.Errorf("%s ignores the value %s", chart, word))
		}
	}
	return err
}

func TestEveryChartValueIsAcceptedAndUsed(t *testing.T) {
	const values, consumer = "release/values/", "release/consumer"
	holds(t, rendered(t, rig.ServiceChart, values+"service.yaml", values+"library.yaml"))
	holds(t, rendered(t, rig.ServiceChart, values+"service-alternatives.yaml"))
	holds(t, rendered(t, consumer, values+"library.yaml"))
	holds(t, rendered(t, consumer, values+"library-alternatives.yaml"))

	file := func(content string) string { return rig.Write(t.TempDir(), "values.yaml", content) }
	breaks(t, rendered(t, rig.ServiceChart, file("neverAValue: 1")), "neverAValue")
	breaks(t, rendered(t, consumer, file("imgmeta: {neverAValue: 1}")), "neverAValue")
	breaks(t, rendered(t, rig.ServiceChart, file("global: {unused: kept-nowhere}")), "kept-nowhere")
}
