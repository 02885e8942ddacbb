//go:build charts

package node

import (
	"strings"
	"testing"

	"imgmeta.example/nodetests/rig"
)

// OpenShift runs each pod under its namespace's own ID, in the group 0. This node maps only 65,536 IDs.
func TestChartOfTheServiceRunsUnderAnArbitraryUser(t *testing.T) {
	r := newReleases(t)
	home := r.namespace(nil)
	r.install(home, "imgmeta", "../../helm/imgmeta", rig.Object{
		"imgmeta":            r.daemonValues(9467),
		"podSecurityContext": rig.Object{"runAsUser": 54321, "runAsGroup": 0, "fsGroup": 54321},
	})

	uid := r.must(nil, "kubectl", "-n", home, "get", "pod", "imgmeta", "-o=jsonpath={.status.containerStatuses[0].user.linux.uid}")
	if uid != "54321" {
		t.Errorf("it runs as %q", uid)
	}
	// The command reaches the daemon through its socket, and the daemon has used its token.
	if table := r.must(nil, "kubectl", "-n", home, "exec", "imgmeta", "--", "imgmeta", "bindings", "--namespace", home); !strings.Contains(table, "imgmeta:test") {
		t.Errorf("its own Deployment is not listed:\n%s", table)
	}
	// As it would warn if it could not read a key or write its disk cache.
	if log := r.must(nil, "kubectl", "-n", home, "logs", "imgmeta"); strings.Contains(strings.ToLower(log), "permission denied") {
		t.Errorf("the daemon was kept from a file:\n%s", log)
	}
}
