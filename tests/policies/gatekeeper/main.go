// Command gatekeeper runs Gatekeeper's own validation and mutation, without its controllers.
//
//	gatekeeper POLICIES CERTIFICATE KEY <REQUESTS
//
// For each admission request it prints the messages that deny it, and the object after mutation.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"
	"strings"
	"time"

	provider "github.com/open-policy-agent/frameworks/constraint/pkg/apis/externaldata/unversioned"
	templatesv1 "github.com/open-policy-agent/frameworks/constraint/pkg/apis/templates/v1"
	"github.com/open-policy-agent/frameworks/constraint/pkg/client"
	"github.com/open-policy-agent/frameworks/constraint/pkg/client/drivers/rego"
	"github.com/open-policy-agent/frameworks/constraint/pkg/externaldata"
	mutations "github.com/open-policy-agent/gatekeeper/v3/apis/mutations/unversioned"
	"github.com/open-policy-agent/gatekeeper/v3/pkg/mutation"
	"github.com/open-policy-agent/gatekeeper/v3/pkg/mutation/mutators"
	"github.com/open-policy-agent/gatekeeper/v3/pkg/mutation/types"
	"github.com/open-policy-agent/gatekeeper/v3/pkg/target"
	"github.com/open-policy-agent/gatekeeper/v3/pkg/util"
	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/certwatcher"
	"sigs.k8s.io/yaml"
)

func main() {
	ctx, providers := context.Background(), externaldata.NewCache()
	certificate := must(certwatcher.New(os.Args[2], os.Args[3]))
	driver := must(rego.New(
		rego.AddExternalDataProviderCache(providers),
		rego.AddExternalDataProviderResponseCache(externaldata.NewProviderResponseCache(ctx, 3*time.Minute)),
		rego.EnableExternalDataClientAuth(),
		rego.AddExternalDataClientCertWatcher(certificate),
	))
	validator := must(client.NewClient(
		client.Targets(&target.K8sValidationTarget{}), client.Driver(driver), client.EnforcementPoints(util.WebhookEnforcementPoint)))
	mutator := mutation.NewSystem(mutation.SystemOpts{ProviderCache: providers, ClientCertWatcher: certificate})

	for document := range strings.SplitSeq(string(must(os.ReadFile(os.Args[1]))), "\n---\n") {
		switch object := decode[unstructured.Unstructured](document); object.GetKind() {
		case "Provider":
			check(providers.Upsert(decode[provider.Provider](document)))
		case "ConstraintTemplate":
			must(validator.AddTemplate(ctx, must(decode[templatesv1.ConstraintTemplate](document).ToVersionless())))
		case "Assign":
			check(mutator.Upsert(must(mutators.MutatorForAssign(decode[mutations.Assign](document)))))
		default:
			must(validator.AddConstraint(ctx, object))
		}
	}

	for requests := json.NewDecoder(os.Stdin); requests.More(); {
		var request admissionv1.AdmissionRequest
		check(requests.Decode(&request))
		labels := map[string]string{"imgmeta/policies": "enabled"}
		namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: request.Namespace, Labels: labels}}

		denied := []string{}
		review := &target.AugmentedReview{AdmissionRequest: &request, Namespace: namespace, Source: types.SourceTypeOriginal}
		for _, result := range must(validator.Review(ctx, review)).Results() {
			denied = append(denied, result.Msg)
		}
		object := decode[unstructured.Unstructured](string(request.Object.Raw))
		must(mutator.Mutate(ctx, &types.Mutable{
			Object: object, Namespace: namespace, Source: types.SourceTypeOriginal, Operation: request.Operation,
		}))
		check(json.NewEncoder(os.Stdout).Encode(map[string]any{"denied": denied, "object": object}))
	}
}

func decode[T any](document string) *T {
	value := new(T)
	check(yaml.UnmarshalStrict([]byte(document), value))
	return value
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
