package rig

import (
	"fmt"
	"io"
	"net"
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// Forward stands in for kube-proxy: it passes a named port of the release's Service, whose address is on
// loopback, to another address until the test ends.
func (r *Release) Forward(port, target string) {
	r.Namespace.t.Helper()
	r.ForwardEach(port, func() string { return target })
}

// ForwardEach asks for the target of each new connection. As with kube-proxy, open ones stay where they are.
func (r *Release) ForwardEach(port string, target func() string) {
	t := r.Namespace.t
	t.Helper()
	service := Get[corev1.Service](r.Namespace, "services/"+r.Name).Spec
	number := service.Ports[slices.IndexFunc(service.Ports, func(p corev1.ServicePort) bool { return p.Name == port })].Port
	listener, err := net.Listen("tcp", fmt.Sprint(service.ClusterIP, ":", number))
	succeed(t, err)
	t.Cleanup(func() { listener.Close() })
	pipe := func(to, from net.Conn) {
		_, _ = io.Copy(to, from) // Either end may hang up.
		to.Close()
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			server, err := net.Dial("tcp", target())
			if err != nil {
				client.Close()
				continue
			}
			go pipe(server, client)
			go pipe(client, server)
		}
	}()
}
