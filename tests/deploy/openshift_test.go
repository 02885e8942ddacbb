package deploy

import (
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/rig"
)

// OpenShift's restricted-v2 is the restricted Pod Security profile, and also refuses a pod that picks its own
// IDs or has another kind of volume. It then adds the namespace's IDs. Only Pod Security runs here.
func TestChartsFitOpenShiftsRestrictedRules(t *testing.T) {
	allowedVolumes := []string{"name", "configMap", "csi", "downwardAPI", "emptyDir", "ephemeral", "persistentVolumeClaim", "projected", "secret"}
	ownIDs := regexp.MustCompile(`"(runAsUser|runAsGroup|fsGroup|supplementalGroups|seLinuxOptions)"`)
	n := newNamespace(t)
	sidecar, _ := installSidecar(n, Map{})
	service := n.Install(rig.ServiceChart, Map{"admission": Map{"enabled": true}})

	for _, release := range []*rig.Release{service, sidecar} {
		pod := release.Admit()
		equal(t, ownIDs.FindAllString(rig.JSON(release.Deployment().Spec.Template), -1), nil)
		for _, volume := range pod.Spec.Volumes {
			var fields Map
			succeeds(t, json.Unmarshal([]byte(rig.JSON(volume)), &fields))
			maps.DeleteFunc(fields, func(field string, _ any) bool { return slices.Contains(allowedVolumes, field) })
			equal(t, fields, Map{})
		}

		id := new(int64(1000680000))
		pod.Spec.SecurityContext = &corev1.PodSecurityContext{RunAsUser: id, FSGroup: id, SELinuxOptions: &corev1.SELinuxOptions{Level: "s0:c26,c15"}}
		n.Must(t, "POST", n.Path("pods?dryRun=All"), pod, nil)
	}
}
