package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"imgmeta.example/client/imgmeta"
)

// The API server accepts objects of up to 3 MiB, and the review of an update holds two.
const maxReviewSize = 7 << 20

// admission is what comes with a pod's acceptance.
type admission struct {
	patch    jsonPatch
	warnings []string
}

// reviewer speaks AdmissionReview for a function that refuses a pod with an error. On creation, old is empty.
type reviewer func(ctx context.Context, pod, old *corev1.Pod) (admission, error)

func (decide reviewer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var review struct {
		metav1.TypeMeta
		Request *struct {
			admissionv1.AdmissionRequest
			Object    corev1.Pod `json:"object"`
			OldObject corev1.Pod `json:"oldObject"`
		}
	}
	err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxReviewSize)).Decode(&review)
	request := review.Request
	if err != nil || request == nil || request.Object.Kind != "Pod" {
		http.Error(w, "expected an AdmissionReview of a Pod", http.StatusBadRequest)
		return
	}
	request.Object.Namespace = request.Namespace

	admitted, err := decide(r.Context(), &request.Object, &request.OldObject)
	response := &admissionv1.AdmissionResponse{UID: request.UID, Allowed: err == nil, Warnings: admitted.warnings}
	switch {
	case imgmeta.Retryable(err):
		// An outage is no verdict on the pod. Failing the call leaves that to the failurePolicy.
		// The API server passes on the text of a 502, and drops that of a 503.
		slog.Warn("cannot resolve a pod", "namespace", request.Namespace, "error", err)
		http.Error(w, err.Error(), http.StatusBadGateway)
		return
	case err != nil:
		response.Result = &metav1.Status{Code: http.StatusForbidden, Message: err.Error()}
	case len(admitted.patch) > 0:
		response.PatchType = new(admissionv1.PatchTypeJSONPatch)
		if response.Patch, err = json.Marshal(admitted.patch); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
	}
	w.Header().Set("Content-Type", "application/json")
	json.NewEncoder(w).Encode(admissionv1.AdmissionReview{TypeMeta: review.TypeMeta, Response: response})
}

// jsonPatch touches single fields, so that those newer than our Kubernetes types survive.
type jsonPatch []map[string]any

func (p *jsonPatch) add(path string, value any) {
	*p = append(*p, map[string]any{"op": "add", "path": path, "value": value})
}

func (p *jsonPatch) insert(list string, length, index int, item any) {
	if length == 0 {
		p.add(list, []any{item})
	} else {
		p.add(fmt.Sprint(list, "/", index), item)
	}
}

func (p *jsonPatch) move(from, to string) {
	*p = append(*p, map[string]any{"op": "move", "from": from, "path": to})
}
