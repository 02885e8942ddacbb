// Command registry serves the images named by its REPOSITORY:TAG arguments and prints its address.
// As a process of its own, it can run at a lower priority than the load generator.
package main

import (
	"fmt"
	"log"
	"os"
	"strings"

	"imgmeta.example/rig/registry"
)

func main() {
	server, err := registry.Start(registry.Options{})
	if err != nil {
		log.Fatal(err)
	}
	for _, name := range os.Args[1:] {
		repository, tag, _ := strings.Cut(name, ":")
		server.Push(registry.Build(repository, tag, 0))
	}
	fmt.Println(server.Host)
	select {}
}
