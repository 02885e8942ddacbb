// Package rig runs pods on the node that scripts/node/up starts, from images in scripted registries.
//
//	node := rig.Connect(t) // skips the test outside scripts/node/up
//	image := rig.NewRegistry(t).Push("team/app:1", rig.NewImage(`{"Entrypoint":["/app"]}`).Manifest())
//	ran := node.Run(t, "default", rig.Pod(image))
package rig

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// Object is a Kubernetes object, or a part of one.
type Object = map[string]any

// Node is the running node and its API server.
type Node struct {
	Dir    string // holds certs.d, kubeconfig and logs
	client *http.Client
}

// Ran is what became of a pod's first container.
type Ran struct {
	Pod string
	// Failure is the kubelet's reason, such as ErrImagePull, with Message. Empty if the container ran.
	Failure, Message string

	Digest        string // of what the image's name resolved to
	Argv, Env     []string
	UID, GID, Dir string
}

const podTimeout = 4 * time.Minute

// IsUp tells whether the test runs under scripts/node/up.
func IsUp() bool { return os.Getenv("NODE_DIR") != "" }

// Connect skips the test if there is no node.
func Connect(t testing.TB) *Node {
	t.Helper()
	if !IsUp() {
		t.Skip("needs a node: run it under scripts/node/up")
	}
	dir := os.Getenv("NODE_DIR")
	certificate, err := os.ReadFile(filepath.Join(dir, "certs", "apiserver.crt"))
	if err != nil {
		t.Fatal(err)
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(certificate)
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true}
	return &Node{dir, &http.Client{Transport: transport}}
}

// Pod is a pod for this node with one container, named "main", that always pulls image.
func Pod(image string) Object {
	container := Object{"name": "main", "image": image, "imagePullPolicy": "Always"}
	return Object{"apiVersion": "v1", "kind": "Pod", "metadata": Object{"generateName": "pod-"}, "spec": Object{
		"nodeName": "node", "hostNetwork": true, "restartPolicy": "Never", "enableServiceLinks": false,
		"automountServiceAccountToken": false, "containers": []Object{container},
	}}
}

// Spec is the spec of a pod from Pod.
func Spec(pod Object) Object { return pod["spec"].(Object) }

// Container is the first container of a pod from Pod.
func Container(pod Object) Object { return Spec(pod)["containers"].([]Object)[0] }

// PullSecret is a Secret that holds one login under a Docker config's key.
func PullSecret(name, key string, login Login) Object {
	user, password, _ := strings.Cut(string(login), ":")
	config := fmt.Appendf(nil, `{"auths":{%q:{"username":%q,"password":%q}}}`, key, user, password)
	return Object{"apiVersion": "v1", "kind": "Secret", "metadata": Object{"name": name},
		"type": "kubernetes.io/dockerconfigjson", "data": Object{".dockerconfigjson": config}}
}

// Call asks the API server as its administrator. The caller closes the body. A status over 299 is an error.
func (n *Node) Call(ctx context.Context, method, path string, body any) (io.ReadCloser, error) {
	response, err := n.send(ctx, method, path, body)
	if err != nil {
		return nil, err
	}
	return response.Body, nil
}

func (n *Node) send(ctx context.Context, method, path string, body any) (*http.Response, error) {
	var data []byte
	if body != nil {
		var err error
		if data, err = json.Marshal(body); err != nil {
			return nil, err
		}
	}
	request, err := http.NewRequestWithContext(ctx, method, "https://127.0.0.1:6443"+path, bytes.NewReader(data))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Authorization", "Bearer admin")
	request.Header.Set("Content-Type", "application/json")
	response, err := n.client.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode > 299 {
		defer response.Body.Close()
		text, _ := io.ReadAll(response.Body)
		return nil, fmt.Errorf("%s %s: %s: %s", method, path, response.Status, text)
	}
	return response, nil
}

// Admit creates a pod that admission may warn of or refuse.
func (n *Node) Admit(t testing.TB, namespace string, pod any) (name string, warnings []string, refusal error) {
	t.Helper()
	response, err := n.send(t.Context(), http.MethodPost, "/api/v1/namespaces/"+namespace+"/pods", pod)
	if err != nil {
		return "", nil, err
	}
	return nameIn(t, response.Body), response.Header.Values("Warning"), nil
}

// Create posts an object to a collection such as "/api/v1/namespaces/default/secrets", and returns its name.
func (n *Node) Create(t testing.TB, collection string, object any) string {
	t.Helper()
	body, err := n.Call(t.Context(), http.MethodPost, collection, object)
	if err != nil {
		t.Fatal(err)
	}
	return nameIn(t, body)
}

func nameIn(t testing.TB, body io.ReadCloser) string {
	t.Helper()
	defer body.Close()
	var created struct{ Metadata struct{ Name string } }
	if err := json.NewDecoder(body).Decode(&created); err != nil {
		t.Fatal(err)
	}
	return created.Metadata.Name
}

// Run creates a pod, waits for its first container to end or fail to start, and deletes it.
func (n *Node) Run(t testing.TB, namespace string, pod any) Ran {
	t.Helper()
	return n.Finish(t, namespace, n.Create(t, "/api/v1/namespaces/"+namespace+"/pods", pod))
}

// Finish is Run for a pod that has been created.
func (n *Node) Finish(t testing.TB, namespace, name string) Ran {
	t.Helper()
	pods := "/api/v1/namespaces/" + namespace + "/pods"
	ran := n.Wait(t, namespace, name)
	body, err := n.Call(t.Context(), http.MethodDelete, pods+"/"+name+"?gracePeriodSeconds=0", nil)
	if err != nil {
		t.Fatal(err)
	}
	body.Close()
	return ran
}

// Wait waits for the first container of a pod to end or fail to start.
func (n *Node) Wait(t testing.TB, namespace, name string) Ran {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), podTimeout)
	defer cancel()
	ctx, giveUp := context.WithCancelCause(ctx)
	defer giveUp(nil)
	path := "/api/v1/namespaces/" + namespace + "/pods?watch=1&resourceVersion=0&fieldSelector=metadata.name=" + name
	body, err := n.Call(ctx, http.MethodGet, path, nil)
	if err != nil {
		t.Fatal(err)
	}
	defer body.Close()
	go n.watchSandbox(ctx, namespace, name, giveUp)
	var last podStatus
	for events := json.NewDecoder(body); ; {
		var event struct{ Object struct{ Status podStatus } }
		if err := events.Decode(&event); err != nil {
			if message, ok := context.Cause(ctx).(sandboxError); ok {
				return Ran{Pod: name, Failure: NoSandbox, Message: string(message)}
			}
			t.Fatalf("waiting for pod %s: %v; its last status was %+v", name, err, last)
		}
		last = event.Object.Status
		if last.Reason != "" {
			t.Fatalf("the node did not take pod %s: %s: %s", name, last.Reason, last.Message)
		}
		if ran, ok := last.outcome(); ok {
			ran.Pod = name
			return ran
		}
	}
}

// NoSandbox is the Failure of a pod for which the runtime can describe no sandbox. It pulls nothing.
const NoSandbox = "FailedCreatePodSandBox"

type sandboxError string

func (e sandboxError) Error() string { return string(e) }

// watchSandbox reports such a pod, whose status says only that it is being created. It follows the
// kubelet's log, since the event for it may not arrive while many pods start.
func (n *Node) watchSandbox(ctx context.Context, namespace, name string, report context.CancelCauseFunc) {
	log, err := os.Open(filepath.Join(n.Dir, "logs", "kubelet"))
	if err != nil {
		return // The wait for the pod then runs out.
	}
	defer log.Close()
	// The first failure may be there already. In a shorter log this fails, and leaves it at its start.
	log.Seek(-256<<10, io.SeekEnd)
	pod := fmt.Sprintf("pod=%q", namespace+"/"+name)
	for lines := bufio.NewReader(log); ctx.Err() == nil; {
		line, err := lines.ReadString('\n')
		// Other failures come from a busy machine, and pass.
		if strings.Contains(line, pod) && strings.Contains(line, "failed to generate sandbox") {
			report(sandboxError(line))
		}
		if err != nil {
			time.Sleep(200 * time.Millisecond)
		}
	}
}

type state struct{ Reason, Message string }

type podStatus struct {
	state
	ContainerStatuses []struct {
		ImageID string
		State   struct{ Waiting, Terminated state }
	}
}

func (s podStatus) outcome() (Ran, bool) {
	if len(s.ContainerStatuses) == 0 {
		return Ran{}, false
	}
	container := s.ContainerStatuses[0]
	waiting, ended := container.State.Waiting, container.State.Terminated
	switch {
	case ended.Reason == "Completed":
		ran := parseReport(ended.Message)
		_, ran.Digest, _ = strings.Cut(container.ImageID, "@")
		return ran, true
	case ended.Reason != "":
		return Ran{Failure: ended.Reason, Message: ended.Message}, true
	case waiting.Reason == "", waiting.Reason == "ContainerCreating", waiting.Reason == "PodInitializing":
		return Ran{}, false
	case waiting.Reason == "ImagePullBackOff":
		waiting.Reason = "ErrImagePull"
	}
	return Ran{Failure: waiting.Reason, Message: waiting.Message}, true
}

// parseReport reads what scripts/node/probe.c wrote.
func parseReport(report string) (ran Ran) {
	for line := range strings.Lines(report) {
		name, encoded, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " ")
		decoded, err := hex.DecodeString(encoded)
		must(err)
		switch value := string(decoded); name {
		case "dir":
			ran.Dir = value
		case "uid":
			ran.UID = value
		case "gid":
			ran.GID = value
		case "arg":
			ran.Argv = append(ran.Argv, value)
		case "env":
			ran.Env = append(ran.Env, value)
		}
	}
	return ran
}
