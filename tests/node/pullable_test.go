//go:build cluster

package node

import (
	"fmt"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"imgmeta.example/nodetests/rig"
)

var statedReason = regexp.MustCompile(`\b[A-Z]{3,}(_[A-Z]+)+\b`)

// Each generated pod goes to a namespace under `pullable`. One that is refused there goes to another, to see what the node makes of it.
func TestPullableAdmitsWhatTheNodeStarts(t *testing.T) {
	// Before the daemon starts, so that it reads every hosts.toml.
	hostsDir := filepath.Join(rig.Connect(t).Dir, "certs.d")
	var scenes []*scene
	for i := range *generated {
		s := newScene(t, i, hostsDir)
		generate(*firstSeed + i).build(s)
		scenes = append(scenes, s)
	}
	c := newCluster(t)
	judged, free := c.tenant("judged", rig.Object{"imgmeta/admit": "enabled"}), c.tenant("free", nil)
	// Unpacks the layer that all images share, for which the first pods would otherwise contend.
	if ran := c.Run(t, judged, scheduled(rig.Pod(rig.NewRegistry(t).Push(repository, plain("first"))))); ran.Failure != "" {
		t.Fatalf("the node cannot run a plain image: %+v", ran)
	}

	var mu sync.Mutex
	counts := map[string]int{}
	t.Run("case", func(t *testing.T) {
		for i, s := range scenes {
			t.Run(fmt.Sprintf("seed %04d", *firstSeed+i), func(t *testing.T) {
				t.Parallel()
				for _, secret := range s.secrets {
					c.Create(t, "/api/v1/namespaces/"+judged+"/secrets", secret)
					c.Create(t, "/api/v1/namespaces/"+free+"/secrets", secret)
				}
				pod := scheduled(s.pod)
				name, warnings, refusal := c.Admit(t, judged, pod)
				var ran rig.Ran
				if refusal == nil {
					ran = c.Finish(t, judged, name)
				} else {
					ran = c.Run(t, free, pod)
				}
				verdict, isStated := judgeAdmission(refusal, warnings, ran, s.hidesMirror)
				if !isStated {
					t.Errorf("%s\nrefusal: %v\nwarnings: %q\nnode: %+v\n%s", verdict, refusal, warnings, ran, strings.Join(s.notes, "\n"))
				}
				mu.Lock()
				defer mu.Unlock()
				counts[verdict]++
			})
		}
	})
	for _, verdict := range slices.Sorted(maps.Keys(counts)) {
		fmt.Printf("%5d %s\n", counts[verdict], verdict)
	}
}

// judgeAdmission allows the differences that docs/tested.md states, and no others.
func judgeAdmission(refusal error, warnings []string, ran rig.Ran, hidesMirror bool) (verdict string, isStated bool) {
	started := ran.Failure == ""
	switch {
	case refusal != nil && !strings.Contains(refusal.Error(), "denied the request"):
		return "NOT JUDGED", false
	case refusal == nil && started:
		return "admitted, and started", true
	case refusal != nil && !started:
		return "refused, and would not have started", true
	case refusal != nil && hidesMirror:
		return "refused, though this node starts it from a mirror that fails for the daemon alone", true
	case refusal != nil:
		reason := statedReason.FindString(refusal.Error())
		return "refused as " + reason + ", though this node starts it", reason == "NOT_AN_IMAGE"
	}
	reason := statedReason.FindString(strings.Join(warnings, " "))
	if reason == "" {
		return "ADMITTED IN SILENCE, and did not start", false
	}
	return "admitted with the warning " + reason + ", and did not start", true
}
