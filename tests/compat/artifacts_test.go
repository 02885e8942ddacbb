//go:build release

package compat

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"imgmeta.example/rig"
)

// artifact finds one file of IMGMETA_DIST, the output of scripts/release.
func artifact(t *testing.T, pattern string) string {
	t.Helper()
	found := rig.Must(filepath.Glob(filepath.Join(os.Getenv("IMGMETA_DIST"), pattern)))
	if len(found) != 1 {
		t.Fatalf("IMGMETA_DIST has %d files like %s; run scripts/release-check artifacts", len(found), pattern)
	}
	return found[0]
}

func outputOf(t *testing.T, env []string, argv ...string) string {
	t.Helper()
	var stderr strings.Builder
	command := exec.Command(argv[0], argv[1:]...)
	command.Env, command.Stderr = env, &stderr
	output, err := command.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s", argv, err, &stderr)
	}
	return strings.TrimSpace(string(output))
}

func unpacked(t *testing.T, archive string) string {
	dir := t.TempDir()
	outputOf(t, nil, "tar", "-xf", archive, "-C", dir)
	return dir
}

func TestArtifactsInstallAndResolveAPodOfTheirOwnImage(t *testing.T) {
	cluster, registry, dir := rig.SharedCluster(t), rig.StartRegistry(t), t.TempDir()
	rig.Write(dir, "config.json", registry.DockerConfig())
	env := []string{"DOCKER_CONFIG=" + dir, "SSL_CERT_FILE=" + rig.Write(dir, "ca.crt", registry.CA.Cert)}
	crane := func(args ...string) string {
		return outputOf(t, env, append([]string{rig.Program(t, "crane")}, args...)...)
	}
	var sbom struct {
		Metadata   struct{ Component struct{ Version string } }
		Components []struct{ Name string }
	}
	holds(t, json.Unmarshal(rig.Must(os.ReadFile(artifact(t, "*.cdx.json"))), &sbom))
	if crates := fmt.Sprint(sbom.Components); !strings.Contains(crates, "{rustls}") || strings.Contains(crates, "{proptest}") {
		t.Errorf("the SBOM should list what is linked, and no more: %s", crates)
	}
	version := sbom.Metadata.Component.Version
	image := registry.Host + "/imgmeta:" + version
	crane("push", unpacked(t, artifact(t, "*-oci.tar")), image)
	crane("validate", "--remote", image)

	for architecture, emulator := range map[string]string{"amd64": "qemu-x86_64-static", "arm64": "qemu-aarch64-static"} {
		exported := filepath.Join(dir, architecture+".tar")
		crane("export", "--platform=linux/"+architecture, image, exported)
		root := unpacked(t, exported)
		outputOf(t, nil, "cmp", root+"/bin/imgmeta", unpacked(t, artifact(t, "*-linux-"+architecture+".tar.gz"))+"/imgmeta")
		outputOf(t, nil, "grep", "-q", "BEGIN CERTIFICATE", root+"/etc/ssl/certs/ca-certificates.crt")
		program := []string{root + "/bin/imgmeta"}
		if architecture != runtime.GOARCH {
			program = []string{rig.Program(t, emulator), program[0]}
		}
		t.Run(architecture+" reads a private image over TLS", func(t *testing.T) {
			if got := outputOf(t, env, append(program, "--version")...); got != "imgmeta "+version {
				t.Errorf("it says %q, but the release is %s", got, version)
			}
			if got := outputOf(t, env, append(program, "get", "--platform=linux/"+architecture, image)...); !strings.Contains(got, "65532:65532") {
				t.Errorf("wrong answer: %s", got)
			}
		})
	}

	home, shop, rival := cluster.Namespace(t, "home"), cluster.Namespace(t, "shop"), cluster.Namespace(t, "rival")
	registry.PullSecret(shop)
	replica := home.Install(artifact(t, "imgmeta-"+version+".tgz"), Map{"imgmeta": registry.Values(nil)}).Schedule()
	if got := replica.Container("imgmeta").Image; !strings.HasSuffix(got, ":"+version) {
		t.Errorf("the chart runs %s, but the release is %s", got, version)
	}
	defer replica.StartDaemon().Terminate(t)
	pod := rig.Write(dir, "pod.json", rig.JSON(Map{"apiVersion": "v1", "kind": "Pod", "metadata": Map{"name": "app"},
		"spec": Map{"imagePullSecrets": []Map{{"name": "pull"}}, "containers": []Map{{"name": "app", "image": image}}}}))
	digest := crane("digest", image)
	rig.Eventually(t, func() error {
		output, err := replica.Exec("pod", "--output=json", "--filename="+pod, "--namespace="+shop.Name)
		if err == nil && !(strings.Contains(output, image+"@"+digest) && strings.Contains(output, "/bin/imgmeta")) {
			t.Fatalf("wrong answer: %s", output)
		}
		return err
	})
	_, err := replica.Exec("pod", "--output=json", "--filename="+pod, "--namespace="+rival.Name)
	breaks(t, err, "CREDENTIALS_REJECTED")
}
