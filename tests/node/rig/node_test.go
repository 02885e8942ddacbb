package rig

import (
	"slices"
	"testing"
)

func TestAPrivateImageRunsOnlyWithItsSecret(t *testing.T) {
	node, registry := Connect(t), NewRegistry(t)
	registry.Login = "team:secret"
	manifest := NewImage(`{"Entrypoint":["/app","a b"],"User":"1000"}`).Manifest()
	pod := Pod(registry.Push("team/app:1", manifest))
	if ran := node.Run(t, "default", pod); ran.Failure != "ErrImagePull" {
		t.Errorf("with no secret: %+v", ran)
	}

	node.Create(t, "/api/v1/namespaces/default/secrets", PullSecret("pull", registry.Host, registry.Login))
	Spec(pod)["imagePullSecrets"] = []Object{{"name": "pull"}}
	ran := node.Run(t, "default", pod)
	if ran.Digest != manifest.Digest() || ran.UID != "1000" || !slices.Equal(ran.Argv, []string{"/app", "a b"}) {
		t.Errorf("with the secret: %+v", ran)
	}
	if got := registry.Logins("containerd"); !slices.Equal(got, []Login{registry.Login}) {
		t.Errorf("the registry received %v", got)
	}
}
