# Judges the images of a pod or workload by what imgmeta reads with that pod's own credentials.
# The input is an AdmissionReview, and data.yaml holds the settings.
package imgmeta.images

settings := data.imgmeta.settings

default allow := false

allow if count(deny) == 0

pod_spec(resource) := resource.spec.jobTemplate.spec.template.spec if {
	resource.spec.jobTemplate
} else := resource.spec.template.spec if {
	resource.spec.template
} else := resource.spec

spec := pod_spec(input.request.object)

default is_due := true

is_due := false if input.request.operation == "DELETE"

# So that an old pod can still be relabelled, and an old workload scaled.
is_due := false if spec == pod_spec(input.request.oldObject)

timeout := object.get(settings.connection, "timeout", "5s")

# With a deadline, the daemon gives a stale answer in time when a registry hangs.
deadline_ms := round((time.parse_duration_ns(timeout) / 1000000) * 0.8)

reply := http.send(object.union(settings.connection, {
	"method": "POST",
	"url": sprintf("%s/imgmeta.v1.ImageMetadataService/ResolvePod", [settings.connection.url]),
	"headers": {"Connect-Timeout-Ms": format_int(deadline_ms, 10)},
	"body": {
		"namespace": input.request.namespace,
		"pod": input.request.object,
		"allPlatforms": true,
		# Asks the registry whether a tag has moved. Zero would also pass over static entries.
		"freshness": {"maxAge": "0.001s"},
	},
	"raise_error": false,
})) if {
	is_due
}

answer := reply.body if reply.status_code == 200

images := array.concat(answer.containers, answer.volumes)

default error := "no answer"

error := sprintf("%s: %s", [reply.body.reason, reply.body.message])

deny contains sprintf("imgmeta could not read the images: %s", [error]) if {
	is_due
	not images
}

deny contains sprintf("%s fails with %s: %s", [image.image, image.failure.reason, image.failure.message]) if {
	some image in images
}

# Most pods have the first of these caveats. The second does not matter, since each platform is judged.
deny contains sprintf("%s has the caveat %s: %s", [image.image, caveat.reason, caveat.message]) if {
	some image in images
	some caveat in image.provenance.caveats
	not caveat.reason in {"NODE_MAY_HOLD_OLDER", "PLATFORMS_DIFFER"}
}

deny contains sprintf("%s (%s) may run as root", [image.image, config.platform]) if {
	settings.refuseRoot
	some image in answer.containers
	some config in image.allConfigs
	some list in ["initContainers", "containers", "ephemeralContainers"]
	some container in spec[list]
	container.name == image.name
	may_be_root(container, config)
}

run_as_user(container) := container.securityContext.runAsUser if {
	is_number(container.securityContext.runAsUser)
} else := spec.securityContext.runAsUser if {
	is_number(spec.securityContext.runAsUser)
}

may_be_root(container, _) if run_as_user(container) == 0

# The kubelet's rule for runAsNonRoot: a name may stand for 0.
may_be_root(container, config) if {
	not startswith(config.platform, "windows")
	not run_as_user(container)
	not regex.match(`^[+]?0*[1-9][0-9]*(:|$)`, config.user)
}

may_be_root(_, config) if {
	startswith(config.platform, "windows")
	lower(config.user) in {"", "containeradministrator"}
}

may_be_root(container, _) if {
	some owner in [spec, container]
	lower(owner.securityContext.windowsOptions.runAsUserName) == "containeradministrator"
}

deny contains sprintf("%s (%s) lacks the label %s", [image.image, config.platform, label]) if {
	some image in images
	some config in image.allConfigs
	some label in settings.requiredLabels
	object.get(config.labels, label, "") == ""
}

deny contains sprintf("%s (%s) was not built in the last %d days", [image.image, config.platform, days]) if {
	days := settings.maxAgeDays
	days > 0
	some image in images
	some config in image.allConfigs
	not is_recent(config, days)
	not is_age_exempt(image.image)
}

is_recent(config, days) if {
	time.parse_rfc3339_ns(config.created) > time.add_date(time.now_ns(), 0, 0, 0 - days)
}

# An image's age counts when someone chooses it. Otherwise a workload would lose its pods one by one
# from the day that its image grew too old.
is_age_exempt(image) if {
	old := pod_spec(input.request.oldObject)
	some list in ["initContainers", "containers", "ephemeralContainers"]
	old[list][_].image == image
}

is_age_exempt(image) if {
	old := pod_spec(input.request.oldObject)
	old.volumes[_].image.reference == image
}

is_age_exempt(_) if {
	some owner in input.request.object.metadata.ownerReferences
	owner.controller
	is_controller(input.request.userInfo.username, owner)
}

# Anyone can claim an owner, but not these users.
is_controller(user, _) if user == "system:kube-controller-manager"

is_controller(user, _) if startswith(user, "system:serviceaccount:kube-system:")

# An operator, whose resource's group has a dot, in another namespace than the tenant's.
is_controller(user, owner) if {
	contains(owner.apiVersion, ".")
	startswith(user, "system:serviceaccount:")
	not startswith(user, sprintf("system:serviceaccount:%s:", [input.request.namespace]))
}
