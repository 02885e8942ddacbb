# Judges the images of a pod or workload by what imgmeta reads with that pod's own credentials.
# The input is an AdmissionReview, and data.yaml holds the settings.
package imgmeta.images

settings := data.imgmeta.settings

default allow := false

allow if count(deny) == 0

default is_due := true

is_due := false if input.request.operation == "DELETE"

# So that an old pod can still be relabelled or deleted.
is_due := false if {
	input.request.operation == "UPDATE"
	count(images(input.request.object) - images(input.request.oldObject)) == 0
}

images(resource) := {container.image |
	walk(resource, [path, container])
	path[0] == "spec"
	path[count(path) - 2] in {"initContainers", "containers", "ephemeralContainers"}
}

reply := http.send(object.union(settings.connection, {
	"method": "POST",
	"url": sprintf("%s/imgmeta.v1.ImageMetadataService/ResolvePod", [settings.connection.url]),
	"body": {"namespace": input.request.namespace, "pod": input.request.object, "allPlatforms": true},
	"raise_error": false,
})) if {
	is_due
}

is_answered if reply.status_code == 200

default outage := "no answer"

outage := reply.body.message

deny contains sprintf("imgmeta could not read the images: %s", [outage]) if {
	is_due
	not is_answered
}

deny contains sprintf("%s cannot be read: %s", [container.image, container.failure.message]) if {
	some container in reply.body.containers
}

deny contains sprintf("%s may not be what it seems: %s", [container.image, caveat.message]) if {
	some container in reply.body.containers
	some caveat in container.provenance.caveats
	caveat.reason in {"AMBIGUOUS_IMAGE", "PLATFORM_UNREAD", "NEVER_PULLED"}
}

# One for each platform that the pod may land on.
configs contains [sprintf("%s (%s)", [container.image, config.platform]), config] if {
	some container in reply.body.containers
	some config in container.allConfigs
}

deny contains sprintf("%s runs as root", [name]) if {
	settings.refuseRoot
	some [name, config] in configs
	regex.match(`^(root|[+-]?0+)?(:|$)`, config.user)
}

deny contains sprintf("%s lacks the label %s", [name, label]) if {
	some [name, config] in configs
	some label in settings.requiredLabels
	object.get(config.labels, label, "") == ""
}

deny contains sprintf("%s was not built in the last %d days", [name, settings.maxAgeDays]) if {
	settings.maxAgeDays > 0
	some [name, config] in configs
	not is_recent(config)
}

is_recent(config) if {
	time.parse_rfc3339_ns(config.created) > time.add_date(time.now_ns(), 0, 0, 0 - settings.maxAgeDays)
}
