// Command pinner is peer (c): a mutating webhook that pins images with go-containerregistry.
//
// As k8s-digester does, it builds a keychain for each pod and asks the registry for each digest.
// Unlike it, it takes the containers together and keeps its connections open.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"

	"golang.org/x/sync/errgroup"
	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"imgmeta.example/benches/internal/cluster"
	"imgmeta.example/benches/internal/direct"
)

type pinner struct {
	client kubernetes.Interface
	reader *direct.Reader
}

func (p pinner) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var review admissionv1.AdmissionReview
	if err := json.NewDecoder(r.Body).Decode(&review); err != nil || review.Request == nil {
		http.Error(w, "not an AdmissionReview", http.StatusBadRequest)
		return
	}
	response := &admissionv1.AdmissionResponse{UID: review.Request.UID}
	if patch, err := p.pin(r.Context(), review.Request); err != nil {
		response.Result = &metav1.Status{Message: err.Error()}
	} else {
		response.Allowed, response.Patch, response.PatchType = true, patch, new(admissionv1.PatchTypeJSONPatch)
	}
	w.Header().Set("Content-Type", "application/json")
	// The API server reports a reply that was cut short.
	_ = json.NewEncoder(w).Encode(admissionv1.AdmissionReview{TypeMeta: review.TypeMeta, Response: response})
}

func (p pinner) pin(ctx context.Context, request *admissionv1.AdmissionRequest) ([]byte, error) {
	var pod corev1.Pod
	if err := json.Unmarshal(request.Object.Raw, &pod); err != nil {
		return nil, err
	}
	keychain, err := direct.PodKeychain(ctx, p.client, request.Namespace)
	if err != nil {
		return nil, err
	}
	patch := make([]map[string]string, len(pod.Spec.Containers))
	var group errgroup.Group
	for i, container := range pod.Spec.Containers {
		group.Go(func() error {
			digest, err := p.reader.Digest(ctx, keychain, container.Image)
			path := fmt.Sprintf("/spec/containers/%d/image", i)
			patch[i] = map[string]string{"op": "replace", "path": path, "value": container.Image + "@" + digest}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return json.Marshal(patch)
}

func main() {
	apiServer := flag.String("api-server", "", "address of the API server")
	ca := flag.String("ca", "", "its CA, as PEM")
	registry := flag.String("registry", "", "address of the one registry")
	cert := flag.String("cert", "", "file of the certificate to serve")
	key := flag.String("key", "", "file of its key")
	flag.Parse()

	client, err := cluster.Connect(*apiServer, *ca)
	if err != nil {
		log.Fatal(err)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(listener.Addr())
	log.Fatal(http.ServeTLS(listener, pinner{client, direct.NewReader(*registry)}, *cert, *key))
}
