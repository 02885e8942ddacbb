// Command kyverno runs Kyverno's own engine, without its controllers.
//
//	kyverno POLICY <REQUESTS
//
// For each admission request it prints the messages that deny it.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"
	"time"

	kyvernov1 "github.com/kyverno/kyverno/api/kyverno/v1"
	kyvernov2 "github.com/kyverno/kyverno/api/kyverno/v2"
	"github.com/kyverno/kyverno/pkg/config"
	"github.com/kyverno/kyverno/pkg/engine"
	engineapi "github.com/kyverno/kyverno/pkg/engine/api"
	"github.com/kyverno/kyverno/pkg/engine/apicall"
	"github.com/kyverno/kyverno/pkg/engine/factories"
	"github.com/kyverno/kyverno/pkg/engine/jmespath"
	"github.com/kyverno/kyverno/pkg/engine/policycontext"
	policyvalidation "github.com/kyverno/kyverno/pkg/validation/policy"
	admissionv1 "k8s.io/api/admission/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/yaml"
)

// Without a client the engine skips every apiCall, though a call to a service never uses it.
type noCluster struct{ engineapi.Client }

type noExceptions struct{}

func (noExceptions) Find(string, string) ([]*kyvernov2.PolicyException, error) { return nil, nil }

func main() {
	var policy kyvernov1.ClusterPolicy
	check(yaml.UnmarshalStrict(must(os.ReadFile(os.Args[1])), &policy))
	// What Kyverno's webhook checks when the policy is applied, but for what needs a cluster.
	must(policyvalidation.Validate(&policy, nil, nil, true, "", ""))

	settings := config.NewDefaultConfiguration(false)
	queries := jmespath.New(settings)
	calls := factories.WithAPICallConfig(apicall.NewAPICallConfiguration(2_000_000, 30*time.Second))
	judge := engine.NewEngine(settings, queries, noCluster{}, nil, nil, factories.DefaultContextLoaderFactory(nil, calls), noExceptions{}, nil)

	for requests := json.NewDecoder(os.Stdin); requests.More(); {
		var request admissionv1.AdmissionRequest
		check(requests.Decode(&request))
		kind := schema.GroupVersionKind(request.Kind)
		subject := must(policycontext.NewPolicyContextFromAdmissionRequest(queries, request, kyvernov2.RequestInfo{}, kind, settings)).
			WithPolicy(&policy).
			WithNamespaceLabels(map[string]string{"imgmeta/policies": "enabled"})

		denied := []string{}
		for _, rule := range judge.Validate(context.Background(), subject).PolicyResponse.Rules {
			// An error denies too, under the default failurePolicy.
			if rule.HasStatus(engineapi.RuleStatusFail, engineapi.RuleStatusError) {
				denied = append(denied, rule.Message())
			}
		}
		check(json.NewEncoder(os.Stdout).Encode(map[string]any{"denied": denied}))
	}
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
