// Command registry serves the images named by its REPOSITORY:TAG arguments and prints its address.
// As a process of its own, it can run at a lower priority than the load generator.
package main

import (
	"flag"
	"fmt"
	"log"
	"strings"

	"imgmeta.example/rig/registry"
)

func main() {
	delay := flag.Duration("delay", 0, "added to every request")
	flag.Parse()
	server, err := registry.Start(registry.Options{Delay: *delay})
	if err != nil {
		log.Fatal(err)
	}
	for _, name := range flag.Args() {
		repository, tag, _ := strings.Cut(name, ":")
		server.Push(registry.Build(repository, tag, 0))
	}
	fmt.Println(server.Host)
	select {}
}
