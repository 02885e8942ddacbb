// Package compat holds the daemon and its charts to what the last release promised. The folder
// release records that, and nothing is ever taken out of it. Run the tests with scripts/test-compat.
//
// Each test ends by giving its check something that the release never had, to show that it can fail.
package compat

import (
	"os"
	"strings"
	"testing"

	"imgmeta.example/rig"
)

type Map = rig.Map

func TestMain(m *testing.M) {
	defer rig.StopSharedCluster()
	m.Run()
}

// rows reads a list in the folder release, as the words of each line.
func rows(t *testing.T, name string) (all [][]string) {
	t.Helper()
	for line := range strings.Lines(string(rig.Must(os.ReadFile("release/" + name)))) {
		if !strings.HasPrefix(line, "#") {
			all = append(all, strings.Fields(line))
		}
	}
	if len(all) == 0 {
		t.Fatalf("%s is empty", name)
	}
	return all
}

func holds(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Error(err)
	}
}

func breaks(t *testing.T, err error, saying string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), saying) {
		t.Errorf("the check should fail with %q, but gave %v", saying, err)
	}
}
