package imgmeta_test

import (
	"testing"

	"imgmeta.example/client/imgmeta"
)

func TestRetagMovesAPinWithItsTag(t *testing.T) {
	for image, want := range map[string]string{
		"nginx":                       "nginx:2",
		"host:5000/app":               "host:5000/app:2",
		"host:5000/app:1":             "host:5000/app:2",
		"host:5000/app:1@sha256:0ld":  "host:5000/app:2@sha256:new",
		"host:5000/team/app@sha256:0": "host:5000/team/app:2@sha256:new",
	} {
		if got := imgmeta.Retag(image, "2", "sha256:new"); got != want {
			t.Errorf("%s became %s, not %s", image, got, want)
		}
	}
}
