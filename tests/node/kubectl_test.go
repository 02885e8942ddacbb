//go:build cluster

package node

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"imgmeta.example/nodetests/rig"
)

// kubectlImgmeta runs the plugin through kubectl, and returns all that it prints, with its exit code.
func (c cluster) kubectlImgmeta(kubeconfig string, args ...string) string {
	folder := c.t.TempDir()
	c.check(os.Symlink(os.Getenv("IMGMETA_BIN"), filepath.Join(folder, "kubectl-imgmeta")))
	command := exec.Command("kubectl", append([]string{"imgmeta"}, args...)...)
	command.Env = append(os.Environ(), "PATH="+folder+":"+os.Getenv("PATH"), "KUBECONFIG="+kubeconfig)
	output, _ := command.CombinedOutput() // The exit code is part of the result.
	return fmt.Sprintf("%sexit %d", output, command.ProcessState.ExitCode())
}

// kubeconfigs returns one for each kind of login, by the user's name. Their context's namespace is given.
func (c cluster) kubeconfigs(namespace string) map[string]string {
	folder := c.t.TempDir()
	file := func(name string) string { return filepath.Join(folder, name) }
	// With no extension, older releases of OpenSSL make a version 1 certificate, which takes another HTTP client.
	c.write(file("v3.conf"), []byte("extendedKeyUsage=clientAuth\n"))
	users := map[string]rig.Object{}
	for name, flags := range map[string][]string{"ana": {"-extfile", file("v3.conf")}, "ben": nil} {
		key, request, certificate := file(name+".key"), file(name+".csr"), file(name+".crt")
		c.must(nil, "openssl", "req", "-new", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", request, "-subj", "/O=developers/CN="+name)
		c.must(nil, append([]string{"openssl", "x509", "-req", "-in", request, "-out", certificate, "-set_serial", "1",
			"-CA", filepath.Join(c.Dir, "users.crt"), "-CAkey", filepath.Join(c.Dir, "users.key")}, flags...)...)
		users[name] = rig.Object{"client-certificate": certificate, "client-key": key}
	}
	const version = "client.authentication.k8s.io/v1"
	token := strings.TrimSpace(c.must(nil, "kubectl", "-n", namespace, "create", "token", "default"))
	credential := c.json(rig.Object{"apiVersion": version, "kind": "ExecCredential", "status": rig.Object{"token": token}})
	users["system:serviceaccount:"+namespace+":default"] = rig.Object{"exec": rig.Object{
		"apiVersion": version, "command": "echo", "args": []string{string(credential)}, "interactiveMode": "Never",
	}}

	files := map[string]string{}
	for name, user := range users {
		server := rig.Object{"server": "https://127.0.0.1:6443", "certificate-authority": filepath.Join(c.Dir, "certs/apiserver.crt")}
		files[name] = c.write(file(strings.ReplaceAll(name, ":", "-")), c.json(rig.Object{
			"apiVersion": "v1", "kind": "Config", "current-context": "it",
			"clusters": []rig.Object{{"name": "it", "cluster": server}},
			"users":    []rig.Object{{"name": "it", "user": user}},
			"contexts": []rig.Object{{"name": "it", "context": rig.Object{"cluster": "it", "user": "it", "namespace": namespace}}},
		}))
	}
	return files
}

// pluginConnects asks about a namespace whose Deployment web has two pinned pods, and the Secret pull.
func (c cluster) pluginConnects(namespace string) {
	c.t.Log("the plugin asks the daemon as the kubeconfig's user, who has no right to Secrets")
	// The chart refuses to bind these itself on the node's network.
	const release = "imgmeta." + home
	for _, binding := range [][]string{
		{"clusterrolebinding", "--clusterrole=" + release + ":kubectl"},
		{"rolebinding", "--role=" + release + ":kubectl", "-n", home},
		{"rolebinding", "--role=" + release + ":kubectl", "-n", "kube-public"},
		{"rolebinding", "--clusterrole=" + release + ":caller", "-n", namespace},
	} {
		subjects := []string{"kubectl", "create", binding[0], "developers", "--group=developers", "--serviceaccount=" + namespace + ":default"}
		c.must(nil, append(subjects, binding[1:]...)...)
	}
	for user, kubeconfig := range c.kubeconfigs(namespace) {
		table := c.kubectlImgmeta(kubeconfig, "images")
		c.says(table, "asking the cluster's daemon, imgmeta."+home+".svc", "Deployment/web", "Ready", "exit 0")
		if strings.Contains(table, "Pod/web") {
			c.t.Errorf("a pinned pod has a row of its own:\n%s", table)
		}
		c.says(c.kubectlImgmeta(kubeconfig, "secrets"), "Accepted", "exit 0")
		c.says(c.kubectlImgmeta(kubeconfig, "images", "-n", home), "NAMESPACE_NOT_ALLOWED: "+user, "exit 4")
	}

	c.t.Log("it checks the daemon's CA, and one who may delete its login leaves none behind")
	admin := os.Getenv("KUBECONFIG")
	c.must(nil, "kubectl", "delete", "certificatesigningrequests", "--all")
	c.says(c.kubectlImgmeta(admin, "keep", "-n", home), "asking the cluster's daemon", "/imgmeta@sha256:", "exit 0")
	if left := c.must(nil, "kubectl", "get", "certificatesigningrequests", "-o=name"); left != "" {
		c.t.Errorf("left behind: %s", left)
	}
	publish := func(ca string) {
		c.must(nil, "kubectl", "-n", "kube-public", "patch", "configmap", release, "--patch="+string(c.json(rig.Object{"data": rig.Object{"ca.crt": ca}})))
	}
	ca := c.must(nil, "kubectl", "-n", "kube-public", "get", "configmap", release, `-o=jsonpath={.data.ca\.crt}`)
	publish(string(c.read(filepath.Join(c.Dir, "users.crt"))))
	c.says(c.kubectlImgmeta(admin, "images", "-n", namespace), "TLS with the daemon", "exit 1")
	publish(ca)
}
