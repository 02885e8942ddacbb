package deploy

import (
	"os"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/rig"
)

func TestTheDiskCachesKeyIsKeptApartFromItsEntries(t *testing.T) {
	n := newNamespace(t)
	release := n.Install(rig.ServiceChart, nil)
	replica := release.Schedule()
	replica.StartDaemon()
	var files []string
	for _, file := range rig.Must(os.ReadDir(replica.Localize("imgmeta", "/var/cache/imgmeta"))) {
		files = append(files, file.Name())
	}
	equal(t, files, []string{"cache-1.redb"})

	key := func() []byte { return rig.Get[corev1.Secret](n, "secrets/"+release.Name+"-cache-key").Data["key"] }
	original := key()
	release.Upgrade(Map{"replicas": 3})
	equal(t, key(), original)
}
