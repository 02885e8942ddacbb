package rig

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

// PodSpec fits the restricted profile. Its one container is "app".
func PodSpec(image string, pullSecrets ...string) corev1.PodSpec {
	spec := corev1.PodSpec{Containers: []corev1.Container{{Name: "app", Image: image, SecurityContext: &corev1.SecurityContext{
		RunAsNonRoot:             new(true),
		RunAsUser:                new(int64(65532)),
		AllowPrivilegeEscalation: new(false),
		Capabilities:             &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
		SeccompProfile:           &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
	}}}}
	for _, name := range pullSecrets {
		spec.ImagePullSecrets = append(spec.ImagePullSecrets, corev1.LocalObjectReference{Name: name})
	}
	return spec
}

// FailingPlugin returns the flags for a kubelet credential plugin that exits with 1 for these images.
func FailingPlugin(t *testing.T, matchImages string) []string {
	dir := t.TempDir()
	check(os.Symlink(Must(exec.LookPath("false")), filepath.Join(dir, "false")))
	config := JSON(Map{"apiVersion": "kubelet.config.k8s.io/v1", "kind": "CredentialProviderConfig", "providers": []Map{{
		"name": "false", "matchImages": []string{matchImages},
		"defaultCacheDuration": "1m", "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
	}}})
	return []string{"--image-credential-provider-bin-dir=" + dir, "--image-credential-provider-config=" + Write(dir, "config.json", config)}
}
