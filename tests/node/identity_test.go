package node

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"imgmeta.example/nodetests/rig"
)

const (
	pluginAudience = "registry.test"
	role, tier     = "example.test/role", "example.test/tier"
)

// The plugin notes each request under the name of the program that ran it. Its password is the tier
// annotation, or where that is "token", the token.
const pluginScript = `#!/bin/sh
PATH=/usr/bin:/bin
request=$(cat)
runner=daemon && [ -z "$KUBECONFIG" ] || runner=kubelet
printf '%s\n' "$request" >>"$0.$runner"
field() { printf '%s' "$request" | sed -n "s|.*\"$1\":\"\([^\"]*\)\".*|\1|p"; }
password=$(field example.test/tier)
[ "$password" != token ] || password=$(field serviceAccountToken)
printf '{"apiVersion":"credentialprovider.kubelet.k8s.io/v1","kind":"CredentialProviderResponse","cacheKeyType":"Global",'
printf '"auth":{"%s":{"username":"pod","password":"%s"}}}' "$(field image)" "${password:-none}"
`

// scripts/node/inside configures a plugin of each name for that address.
var pluginAddresses = map[string]string{"required": "127.0.0.1:5001", "optional": "127.0.0.1:5002", "by-token": "127.0.0.1:5003"}

func TestAPluginGetsFromTheDaemonWhatItGetsFromTheKubelet(t *testing.T) {
	node := rig.Connect(t)
	plugins, images := filepath.Join(node.Dir, "plugins"), map[string]string{}
	for name, address := range pluginAddresses {
		if err := os.WriteFile(filepath.Join(plugins, name), []byte(pluginScript), 0o755); err != nil {
			t.Fatal(err)
		}
		images[name] = tokenRegistry(t, node, address).Push(repository, plain(name))
	}
	daemon := startDaemon(t, filepath.Join(node.Dir, "kubeconfig"), filepath.Join(node.Dir, "certs.d"),
		"--service-account-tokens", "--provider-timeout=60s",
		"--image-credential-provider-config="+filepath.Join(node.Dir, "plugins.yaml"),
		"--image-credential-provider-bin-dir="+plugins)

	// In order: each account that is refused comes after one whose answer the plugin marked Global.
	for i, c := range []struct {
		name, plugin string
		annotations  rig.Object
		runs, pulls  bool
	}{
		{"only listed annotations are passed", "required", rig.Object{role: "reader", tier: "gold", "example.test/owner": "x"}, true, true},
		{"an empty annotation counts", "required", rig.Object{role: "", tier: "gold"}, true, true},
		{"another account shares nothing", "required", rig.Object{role: "reader", tier: "tin"}, true, false},
		{"a required annotation is absent", "required", rig.Object{tier: "gold"}, false, false},
		{"an account that is not required gets a token", "optional", rig.Object{tier: "gold"}, true, true},
		{"no annotation at all", "optional", nil, true, false},
		{"the token as password, cached by account", "optional", rig.Object{tier: "token"}, true, false},
		{"the token as password, cached by token", "by-token", rig.Object{tier: "token"}, true, true},
	} {
		t.Run(c.name, func(t *testing.T) {
			account := node.Create(t, "/api/v1/namespaces/default/serviceaccounts",
				rig.Object{"metadata": rig.Object{"generateName": fmt.Sprintf("identity-%d-", i), "annotations": c.annotations}})
			pod := rig.Pod(images[c.plugin])
			rig.Spec(pod)["serviceAccountName"] = account

			ran, said := node.Run(t, "default", pod), daemon.resolve(t, pod).Containers[0]
			if (ran.Failure == "") != c.pulls || (said.Failure == nil) != c.pulls {
				t.Errorf("the pull should succeed: %v\nnode:   %s %s\ndaemon: %+v", c.pulls, ran.Failure, ran.Message, said.Failure)
			}
			log := filepath.Join(plugins, c.plugin)
			fromKubelet, fromDaemon := pluginRequests(t, log+".kubelet", account), pluginRequests(t, log+".daemon", account)
			if !slices.Equal(fromKubelet, fromDaemon) || (len(fromKubelet) > 0) != c.runs {
				t.Errorf("the plugin should run: %v\nkubelet: %v\ndaemon:  %v", c.runs, fromKubelet, fromDaemon)
			}
		})
	}
}

// tokenRegistry takes the password "gold", or a token that the API server vouches for.
func tokenRegistry(t *testing.T, node *rig.Node, address string) *rig.Registry {
	registry := rig.NewRegistry(t)
	registry.Host, registry.Login = address, "pod:gold"
	isToken := func(request *http.Request, token string) bool {
		body, err := node.Call(request.Context(), http.MethodPost, "/apis/authentication.k8s.io/v1/tokenreviews",
			rig.Object{"spec": rig.Object{"token": token, "audiences": []string{pluginAudience}}})
		if err != nil {
			return false
		}
		defer body.Close()
		var review struct{ Status struct{ Authenticated bool } }
		return json.NewDecoder(body).Decode(&review) == nil && review.Status.Authenticated
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		t.Fatal(err)
	}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if _, password, ok := request.BasicAuth(); ok && isToken(request, password) {
			request.SetBasicAuth("pod", "gold")
		}
		registry.ServeHTTP(w, request)
	})}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return registry
}

// pluginRequests lists the distinct requests in log for account, each token reduced to whom it names and is for.
func pluginRequests(t *testing.T, log, account string) (requests []string) {
	text, err := os.ReadFile(log)
	if err != nil && !os.IsNotExist(err) {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(text)) {
		var request map[string]any
		if err := json.Unmarshal([]byte(line), &request); err != nil {
			t.Fatal(err)
		}
		token, _ := request["serviceAccountToken"].(string)
		parts := strings.Split(token, ".")
		if len(parts) != 3 {
			t.Fatalf("%s has a request without a token", log)
		}
		var claims struct {
			Sub        string
			Aud        []string
			Kubernetes struct{ ServiceAccount struct{ Name, UID string } } `json:"kubernetes.io"`
		}
		payload, _ := base64.RawURLEncoding.DecodeString(parts[1])
		if err := json.Unmarshal(payload, &claims); err != nil {
			t.Fatal(err)
		}
		if claims.Kubernetes.ServiceAccount.Name == account {
			request["serviceAccountToken"] = claims
			requests = append(requests, fmt.Sprint(request))
		}
	}
	return slices.Compact(requests)
}
