package cluster

import (
	"context"
	"regexp"
	"strconv"

	authenticationv1 "k8s.io/api/authentication/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// AddCaller lets a tenant's default ServiceAccount read images in every namespace, and returns its token.
func (c *Cluster) AddCaller(ctx context.Context, namespace string) (string, error) {
	return c.allowEverywhere(ctx, namespace, "images")
}

// AddScanner does the same for layers.
func (c *Cluster) AddScanner(ctx context.Context, namespace string) (string, error) {
	return c.allowEverywhere(ctx, namespace, "layers")
}

func (c *Cluster) allowEverywhere(ctx context.Context, namespace, resource string) (string, error) {
	rbac, options := c.Client.RbacV1(), metav1.CreateOptions{}
	role := &rbacv1.ClusterRole{
		ObjectMeta: named(resource + "-" + namespace),
		Rules:      []rbacv1.PolicyRule{{APIGroups: []string{"imgmeta"}, Resources: []string{resource}, Verbs: []string{"get"}}},
	}
	if _, err := rbac.ClusterRoles().Create(ctx, role, options); err != nil {
		return "", err
	}
	binding := &rbacv1.ClusterRoleBinding{
		ObjectMeta: named(role.Name),
		RoleRef:    rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: role.Name},
		Subjects:   []rbacv1.Subject{{Kind: "ServiceAccount", Namespace: namespace, Name: "default"}},
	}
	if _, err := rbac.ClusterRoleBindings().Create(ctx, binding, options); err != nil {
		return "", err
	}
	return c.Token(ctx, namespace)
}

// Token is that of a tenant's default ServiceAccount, for the daemon's audience.
func (c *Cluster) Token(ctx context.Context, namespace string) (string, error) {
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{Audiences: []string{Audience}}}
	issued, err := c.Client.CoreV1().ServiceAccounts(namespace).CreateToken(ctx, "default", request, metav1.CreateOptions{})
	return issued.Status.Token, err
}

var singleRequest = regexp.MustCompile(`(?m)^apiserver_request_total\{.*resource="(?:` +
	`(?:secrets|serviceaccounts)".*verb="GET"|(?:tokenreviews|subjectaccessreviews)".*verb="POST").*\} (\S+)$`)

// SingleRequests is the API server's own count of reviews, and of reads of Secrets and ServiceAccounts by name.
func (c *Cluster) SingleRequests(ctx context.Context) (total float64, err error) {
	text, err := c.Client.CoreV1().RESTClient().Get().AbsPath("/metrics").SetHeader("Accept", "text/plain").DoRaw(ctx)
	for _, match := range singleRequest.FindAllSubmatch(text, -1) {
		count, err := strconv.ParseFloat(string(match[1]), 64)
		if err != nil {
			return 0, err
		}
		total += count
	}
	return total, err
}
