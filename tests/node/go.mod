module imgmeta.example/nodetests

go 1.26.0
