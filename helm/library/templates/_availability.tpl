{{/*
What keeps a Deployment answering when a node dies or drains. These read the parent's top-level values:
replicas, priorityClassName, controlPlane, nodeSelector, tolerations, affinity and hostNetwork.
*/}}

{{/* A folder that outlasts its pod serves one daemon at a time, and so does a node's port, so the old pod has to go first. */}}
{{- define "imgmeta.internal.strategy" -}}
{{- $volume := and .Values.imgmeta.diskCache.enabled .Values.imgmeta.diskCache.volume | default dict }}
{{- if and $volume.persistentVolumeClaim (gt (int .Values.replicas) 1) }}
  {{- fail "replicas cannot share the claim in imgmeta.diskCache.volume: set replicas to 1, or use a hostPath or Valkey" }}
{{- end }}
{{- if or $volume.persistentVolumeClaim $volume.hostPath .Values.hostNetwork -}}
rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
{{- else -}}
rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
{{- end }}
{{- end -}}

{{/* The cluster autoscaler keeps any node whose pods have local data, unless told that it is disposable. */}}
{{- define "imgmeta.internal.podAnnotations" -}}
{{- $local := list }}
{{- range (include "imgmeta.internal.settings" . | fromJson).volumes }}
  {{- if has .name (list "imgmeta-cache" "imgmeta-certs" "imgmeta-plugins" "imgmeta-plugin-config") }}{{ $local = append $local .name }}{{ end }}
{{- end }}
{{- with $local -}}
cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: {{ join "," . }}
{{- end }}
{{- end -}}

{{/* A webhook's match condition. While the webhook is down, labels and finalizers can still change. */}}
{{- define "imgmeta.internal.imagesChange" -}}
- name: images-change
  expression: >-
    request.operation != "UPDATE" || request.?subResource.orValue("") != "" ||
    object.spec.containers.map(c, c.?image.orValue("")) != oldObject.spec.containers.map(c, c.image) ||
    object.spec.?initContainers.orValue([]).map(c, c.?image.orValue("")) != oldObject.spec.?initContainers.orValue([]).map(c, c.image)
{{- end -}}

{{/* Fields of the pod's spec. */}}
{{- define "imgmeta.internal.placement" -}}
{{- $nodeSelector := merge (.Values.nodeSelector | default dict | deepCopy) (dict "kubernetes.io/os" "linux") }}
{{- $tolerations := .Values.tolerations | default list }}
{{- if .Values.controlPlane }}
  {{- $role := "node-role.kubernetes.io/control-plane" }}
  {{- $_ := set $nodeSelector $role "" }}
  {{- $tolerations = append $tolerations (dict "key" $role "operator" "Exists" "effect" "NoSchedule") }}
{{- end -}}
priorityClassName: {{ .Values.priorityClassName | default (include "imgmeta.internal.globalName" .) | quote }}
nodeSelector: {{- toYaml $nodeSelector | nindent 2 }}
{{- with $tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.affinity }}
affinity: {{- toYaml . | nindent 2 }}
{{- end }}
topologySpreadConstraints:
  {{- /* Only a hard rule keeps two replicas off one node. Zones are a preference, as nodes may have none.
  Neither a dead or tainted node nor the pods of an older revision count. */}}
  {{- range $key, $otherwise := dict "kubernetes.io/hostname" "DoNotSchedule" "topology.kubernetes.io/zone" "ScheduleAnyway" }}
  - topologyKey: {{ $key }}
    maxSkew: 1
    whenUnsatisfiable: {{ $otherwise }}
    nodeTaintsPolicy: Honor
    matchLabelKeys: [pod-template-hash]
    labelSelector:
      matchLabels: {{- include "imgmeta.internal.selector" $ | nindent 8 }}
  {{- end }}
{{- end -}}

{{- define "imgmeta.internal.availability" -}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "imgmeta.internal.metadata" (dict "root" .) }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "imgmeta.internal.selector" . | nindent 6 }}
{{- if not .Values.priorityClassName }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
{{ include "imgmeta.internal.metadata" (dict "root" . "name" (include "imgmeta.internal.globalName" .) "namespace" "-") }}
value: 1000000
description: Other pods wait on these to be admitted.
{{- end }}
{{- end -}}
