// Package cluster fills a real control plane with tenants and workloads.
package cluster

import (
	"context"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"imgmeta.example/rig/control"
	"imgmeta.example/rig/proc"
)

// Cluster is a control plane with no controllers and no nodes.
type Cluster struct {
	*control.Plane
	// Client has no rate limit and speaks protobuf.
	Client kubernetes.Interface
}

// Start runs etcd and kube-apiserver from PATH, with their files under dir.
func Start(ctx context.Context, dir string, cores proc.Cores) (*Cluster, error) {
	plane, err := control.Start(ctx, dir, cores)
	if err != nil {
		return nil, err
	}
	client, err := Connect(plane.Address, plane.CA.Cert)
	if err != nil {
		plane.Stop()
		return nil, err
	}
	return &Cluster{plane, client}, nil
}

// Connect returns the administrator's client. The CA is PEM.
func Connect(address, ca string) (kubernetes.Interface, error) {
	return kubernetes.NewForConfig(&rest.Config{
		Host:            "https://" + address,
		BearerToken:     control.AdminToken,
		TLSClientConfig: rest.TLSClientConfig{CAData: []byte(ca)},
		ContentConfig:   rest.ContentConfig{ContentType: runtime.ContentTypeProtobuf},
		QPS:             -1,
	})
}
