package cluster

import (
	"context"
	"errors"
	"regexp"
	"strconv"

	authenticationv1 "k8s.io/api/authentication/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"imgmeta.example/rig/control"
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
	rule := rbacv1.PolicyRule{APIGroups: []string{"imgmeta"}, Resources: []string{resource}, Verbs: []string{"get"}}
	if err := c.grant(ctx, namespace, resource, rule); err != nil {
		return "", err
	}
	return c.Token(ctx, namespace)
}

// Account is the path of a ServiceAccount's kubeconfig.
type Account string

// Kubeconfig is that path.
func (a Account) Kubeconfig() string { return string(a) }

// AddDaemon makes an account for the daemon. RBAC applies to it, as it does not to the administrator.
func (c *Cluster) AddDaemon(ctx context.Context, namespace string) (Account, error) {
	read := rbacv1.PolicyRule{APIGroups: []string{"*"}, Resources: []string{"*"}, Verbs: []string{"get", "list", "watch"}}
	review := rbacv1.PolicyRule{APIGroups: []string{"*"}, Resources: []string{"tokenreviews", "subjectaccessreviews"}, Verbs: []string{"create"}}
	if err := errors.Join(c.AddTenant(ctx, namespace, []byte("{}")), c.grant(ctx, namespace, "daemon", read, review)); err != nil {
		return "", err
	}
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{ExpirationSeconds: new(int64(7 * 24 * 3600))}}
	issued, err := c.Client.CoreV1().ServiceAccounts(namespace).CreateToken(ctx, "default", request, metav1.CreateOptions{})
	if err != nil {
		return "", err
	}
	path := c.Kubeconfig() + "-" + namespace
	return Account(path), control.WriteKubeconfigWith(issued.Status.Token, path, c.Address, c.CA)
}

// grant gives a tenant's default ServiceAccount a role across the cluster.
func (c *Cluster) grant(ctx context.Context, namespace, name string, rules ...rbacv1.PolicyRule) error {
	rbac, options := c.Client.RbacV1(), metav1.CreateOptions{}
	role := &rbacv1.ClusterRole{ObjectMeta: named(name + "-" + namespace), Rules: rules}
	if _, err := rbac.ClusterRoles().Create(ctx, role, options); err != nil {
		return err
	}
	binding := &rbacv1.ClusterRoleBinding{
		ObjectMeta: named(role.Name),
		RoleRef:    rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: role.Name},
		Subjects:   []rbacv1.Subject{{Kind: "ServiceAccount", Namespace: namespace, Name: "default"}},
	}
	_, err := rbac.ClusterRoleBindings().Create(ctx, binding, options)
	return err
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
