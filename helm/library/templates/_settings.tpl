{{/*
Turns the values into the daemon's args, env, volumes, mounts and files, as JSON. A feature's flag and
the file that it names are decided side by side, so they cannot drift apart.
*/}}
{{- define "imgmeta.internal.settings" -}}
{{- if not (hasKey .Subcharts "imgmeta") }}{{ fail "give the imgmeta-library dependency `alias: imgmeta`" }}{{ end }}
{{- $values := .Values.imgmeta }}
{{- $name := include "imgmeta.internal.name" . }}
{{- /* One projected volume holds every file. Only the daemon's container mounts it. */}}
{{- $dir := "/etc/imgmeta" }}
{{- $sources := list }}
{{- $files := dict }}
{{- $env := dict }}
{{- /* Other volumes, as name: [mount path, source]. */}}
{{- $others := dict }}
{{- $args := list (printf "--admin-listen=%s:%d" $values.bindAddress (int $values.adminPort)) "--log-format=json" }}

{{- if eq $values.access "none" }}
  {{- if $values.watchSecrets }}{{ fail "imgmeta.watchSecrets needs imgmeta.access to be read or watch" }}{{ end }}
  {{- /* Tenants still choose the images that it is asked about. */}}
  {{- $args = concat $args (list "--no-cluster" "--guard-addresses") }}
{{- else }}
  {{- $args = append $args (printf "--service-account-dir=%s/cluster" $dir) }}
  {{- $sources = append $sources (dict "serviceAccountToken" (dict "path" "cluster/token" "expirationSeconds" 3600)) }}
  {{- $sources = append $sources (dict "configMap" (dict "name" "kube-root-ca.crt" "items" (list (dict "key" "ca.crt" "path" "cluster/ca.crt")))) }}
  {{- if eq $values.access "read" }}{{ $args = append $args "--no-watch" }}{{ end }}
  {{- if $values.watchSecrets }}{{ $args = append $args "--watch-secrets" }}{{ end }}
  {{- if not $values.watchNodes }}{{ $args = append $args "--no-nodes" }}{{ end }}
{{- end }}

{{- if $values.serviceAccountTokens.enabled }}
  {{- if eq $values.access "none" }}{{ fail "imgmeta.serviceAccountTokens needs imgmeta.access to be read or watch" }}{{ end }}
  {{- $args = append $args "--service-account-tokens" }}
{{- end }}

{{- if $values.monitoring.workloads.enabled }}
  {{- if ne $values.access "watch" }}{{ fail "imgmeta.monitoring.workloads needs imgmeta.access to be watch" }}{{ end }}
  {{- $args = concat $args (list "--workload-metrics" (printf "--workload-metrics-max-series=%d" (int $values.monitoring.workloads.maxSeries))) }}
{{- end }}

{{- with $values.runtime | default (empty (include "imgmeta.internal.isOpenShift" .) | ternary "" "cri-o") }}
  {{- /* A variable, so that a flag in extraArgs may override it. */}}
  {{- $_ := set $env "IMGMETA_RUNTIME" . }}
{{- end }}

{{- with $values.memoryLimit }}{{ $args = append $args (printf "--memory-limit=%s" .) }}{{ end }}

{{- with $values.diskCache }}{{ if .enabled }}
  {{- /* No sizeLimit: the daemon bounds the folder itself, while the kubelet would evict the pod. */}}
  {{- $_ := set $others "imgmeta-cache" (list "/var/cache/imgmeta" (.volume | default (dict "emptyDir" dict))) }}
  {{- /* Variables, so that a flag in extraArgs may override them. */}}
  {{- $env = merge $env (dict "IMGMETA_CACHE_DIR" "/var/cache/imgmeta" "IMGMETA_CACHE_DIR_SIZE" .size) }}
{{- end }}{{ end }}

{{- $lists := dict "namespace" ($values.namespaces | default list | uniq) "platforms" $values.platforms "allow-registry" $values.registries.allow "plain-http" $values.registries.plainHTTP }}
{{- $lent := list }}
{{- range $cloud := list "aws" "azure" "google" }}
  {{- $settings := get $values $cloud }}
  {{- $_ := set $lists (printf "%s-registry" $cloud) $settings.registries }}
  {{- range $settings.namespaces }}{{ $lent = append $lent (printf "%s=%s" $cloud .) }}{{ end }}
  {{- if and (not $settings.registries) (omit $settings "audience" | values | compact) }}
    {{- fail (printf "imgmeta.%s.registries must name the hosts that this identity is for" $cloud) }}
  {{- end }}
{{- end }}
{{- range $flag, $items := set $lists "source-namespace" $lent }}
  {{- range $items }}{{ $args = append $args (printf "--%s=%s" $flag .) }}{{ end }}
{{- end }}

{{- /* Secrets as path: [name, key], and tokens as path: audience. */}}
{{- $secrets := dict }}
{{- $tokens := dict }}

{{- with include "imgmeta.internal.metricsSecret" . }}
  {{- $_ := set $secrets "metrics-token" (list . "token") }}
  {{- $args = append $args (printf "--metrics-token-file=%s/metrics-token" $dir) }}
{{- end }}

{{- with $values.registries }}
  {{- if .ca }}
    {{- $_ := set $files "registry-ca.crt" .ca }}
    {{- $args = append $args (printf "--ca-file=%s/registry-ca.crt" $dir) }}
  {{- end }}
  {{- if .hosts }}
    {{- range $host, $folder := .hosts }}
      {{- range $file, $content := $folder }}{{ $_ := set $files (printf "hosts/%s/%s" $host $file) $content }}{{ end }}
    {{- end }}
    {{- $args = append $args (printf "--hosts-dir=%s/hosts" $dir) }}
  {{- end }}
  {{- if .conf }}
    {{- $_ := set $files "registries.conf" .conf }}
    {{- $args = append $args (printf "--registries-conf=%s/registries.conf" $dir) }}
  {{- end }}
  {{- if .pullSecret }}
    {{- $_ := set $secrets "docker-config.json" (list .pullSecret ".dockerconfigjson") }}
    {{- $args = append $args (printf "--docker-config=%s/docker-config.json" $dir) }}
  {{- end }}
  {{- /* A node sends the image's logins to the mirrors in its own folder already. */}}
  {{- $forMirrors := .mirrorCredentials | default (empty $values.node.certsDir | ternary "host" "image") }}
  {{- if eq $forMirrors "image" }}{{ $args = append $args "--mirror-credentials=image" }}{{ end }}
{{- end }}

{{- with $values.trust }}
  {{- if and .configMap (or .policy .files) }}{{ fail "set only one of imgmeta.trust.configMap and imgmeta.trust.policy with its files" }}{{ end }}
  {{- if and .files (not .policy) }}{{ fail "imgmeta.trust.files needs imgmeta.trust.policy" }}{{ end }}
  {{- if .configMap }}
    {{- $_ := set $others "imgmeta-trust" (list "/etc/imgmeta-trust" (dict "configMap" (dict "name" .configMap))) }}
    {{- $args = append $args "--trust-policy=/etc/imgmeta-trust/policy.yaml" }}
  {{- else if .policy }}
    {{- range $file, $content := .files }}{{ $_ := set $files (printf "trust/%s" $file) $content }}{{ end }}
    {{- $_ := set $files "trust/policy.yaml" (toYaml .policy) }}
    {{- $args = append $args (printf "--trust-policy=%s/trust/policy.yaml" $dir) }}
  {{- end }}
{{- end }}

{{- with $values.node.certsDir }}
  {{- if $values.registries.hosts }}{{ fail "set only one of imgmeta.node.certsDir and imgmeta.registries.hosts" }}{{ end }}
  {{- $isRoot := or $values.node.readAsRoot (eq (toString (get ($values.securityContext | default dict) "runAsUser")) "0") }}
  {{- if and (regexMatch "^/(var/lib/rancher|etc/cri/conf\\.d)/" .) (not $isRoot) }}
    {{- fail (printf "only root can read %s: set imgmeta.node.readAsRoot, or copy its files into imgmeta.registries.hosts" .) }}
  {{- end }}
  {{- /* At the node's own path, as a hosts.toml may name its certificates by that. */}}
  {{- $_ := set $others "imgmeta-certs" (list . (dict "hostPath" (dict "path" . "type" "Directory"))) }}
  {{- $args = append $args (printf "--hosts-dir=%s" .) }}
{{- end }}

{{- with $values.node.containersDir }}
  {{- if $values.registries.conf }}{{ fail "set only one of imgmeta.node.containersDir and imgmeta.registries.conf" }}{{ end }}
  {{- $_ := set $others "imgmeta-containers" (list "/node/containers" (dict "hostPath" (dict "path" . "type" "Directory"))) }}
  {{- $args = append $args "--registries-conf=/node/containers" }}
{{- end }}

{{- with $values.node.plugins }}{{ if or .binDir .configFile .configDir }}
  {{- if or (not .binDir) (eq (empty .configFile) (empty .configDir)) }}
    {{- fail "imgmeta.node.plugins needs binDir, and one of configFile and configDir" }}
  {{- end }}
  {{- $config := dict "path" (.configFile | default .configDir) "type" (empty .configFile | ternary "Directory" "File") }}
  {{- $_ := set $others "imgmeta-plugin-config" (list "/node/plugin-config" (dict "hostPath" $config)) }}
  {{- $_ := set $others "imgmeta-plugins" (list "/node/plugins" (dict "hostPath" (dict "path" .binDir "type" "Directory"))) }}
  {{- $args = concat $args (list "--image-credential-provider-config=/node/plugin-config" "--image-credential-provider-bin-dir=/node/plugins") }}
{{- end }}{{ end }}

{{- with $values.proxy }}
  {{- $env = merge $env (dict "HTTPS_PROXY" .https "HTTP_PROXY" .http "NO_PROXY" (join "," .noProxy)) }}
{{- end }}

{{- with $values.aws }}{{ if .roleArn }}
  {{- $_ := set $tokens "aws/token" .audience }}
  {{- $env = merge $env (dict "AWS_ROLE_ARN" .roleArn "AWS_WEB_IDENTITY_TOKEN_FILE" (printf "%s/aws/token" $dir)) }}
{{- end }}{{ end }}

{{- with $values.azure }}
  {{- if ne (empty .clientId) (empty .tenantId) }}{{ fail "set imgmeta.azure.clientId and tenantId together" }}{{ end }}
  {{- $env = merge $env (dict "AZURE_CLIENT_ID" .clientId "AZURE_TENANT_ID" .tenantId "AZURE_AUTHORITY_HOST" .authorityHost) }}
  {{- if .clientId }}
    {{- $_ := set $tokens "azure/token" "api://AzureADTokenExchange" }}
    {{- $_ := set $env "AZURE_FEDERATED_TOKEN_FILE" (printf "%s/azure/token" $dir) }}
  {{- end }}
{{- end }}

{{- with $values.google }}
  {{- if and .identityProvider .keySecret }}{{ fail "set only one of imgmeta.google.identityProvider and keySecret" }}{{ end }}
  {{- if .identityProvider }}
    {{- $_ := set $tokens "google/token" (printf "https://iam.googleapis.com/%s" .identityProvider) }}
    {{- $_ := set $files "google/credentials.json" (toJson (dict
      "type" "external_account"
      "audience" (printf "//iam.googleapis.com/%s" .identityProvider)
      "subject_token_type" "urn:ietf:params:oauth:token-type:jwt"
      "token_url" "https://sts.googleapis.com/v1/token"
      "credential_source" (dict "file" (printf "%s/google/token" $dir)))) }}
  {{- end }}
  {{- if .keySecret }}{{ $_ := set $secrets "google/credentials.json" (list .keySecret "key.json") }}{{ end }}
  {{- if or .identityProvider .keySecret }}
    {{- $_ := set $env "GOOGLE_APPLICATION_CREDENTIALS" (printf "%s/google/credentials.json" $dir) }}
  {{- end }}
{{- end }}

{{- $_ := set $secrets "cache-key" (list ($values.valkey.keySecret | default (printf "%s-cache-key" $name)) "key") }}
{{- $args = append $args (printf "--cache-key-file=%s/cache-key" $dir) }}

{{- with $values.valkey }}{{ if .url }}
  {{- $args = append $args (printf "--valkey-url=%s" .url) }}
  {{- if .passwordSecret }}
    {{- $_ := set $secrets "valkey/password" (list .passwordSecret "password") }}
    {{- $args = append $args (printf "--valkey-password-file=%s/valkey/password" $dir) }}
  {{- end }}
  {{- if .ca }}
    {{- $_ := set $files "valkey/ca.crt" .ca }}
    {{- $args = append $args (printf "--valkey-ca-file=%s/valkey/ca.crt" $dir) }}
  {{- end }}
{{- end }}{{ end }}

{{- range $path, $audience := $tokens }}
  {{- $sources = append $sources (dict "serviceAccountToken" (dict "path" $path "audience" $audience "expirationSeconds" 3600)) }}
{{- end }}
{{- range $path, $secret := $secrets }}
  {{- $sources = append $sources (dict "secret" (dict "name" (first $secret) "items" (list (dict "key" (last $secret) "path" $path)))) }}
{{- end }}

{{- $data := dict }}
{{- if $files }}
  {{- $items := list }}
  {{- range $path, $content := $files }}
    {{- /* A ConfigMap's key may hold neither "/" nor ":". */}}
    {{- $key := printf "%s-%s" (sha256sum $path | trunc 8) (base $path) }}
    {{- $_ := set $data $key $content }}
    {{- $items = append $items (dict "key" $key "path" $path) }}
  {{- end }}
  {{- $sources = append $sources (dict "configMap" (dict "name" $name "items" $items)) }}
  {{- /* The daemon reads these files at start, so a change has to roll the pods. */}}
  {{- $_ := set $env "CONFIG_CHECKSUM" (toJson $files | sha256sum) }}
{{- end }}

{{- $variables := list }}
{{- range $key, $value := $env }}
  {{- if $value }}{{ $variables = append $variables (dict "name" $key "value" $value) }}{{ end }}
{{- end }}
{{- $volumes := $values.extraVolumes | default list }}
{{- $mounts := $values.extraVolumeMounts | default list }}
{{- range $volume, $other := $others }}
  {{- $volumes = append $volumes (set (deepCopy (last $other)) "name" $volume) }}
  {{- $mounts = append $mounts (dict "name" $volume "mountPath" (first $other) "readOnly" (ne $volume "imgmeta-cache")) }}
{{- end }}
{{- if $sources }}
  {{- $volumes = prepend $volumes (dict "name" "imgmeta-files" "projected" (dict "sources" $sources)) }}
  {{- $mounts = prepend $mounts (dict "name" "imgmeta-files" "mountPath" $dir "readOnly" true) }}
{{- end }}
{{- dict "args" (concat $args ($values.extraArgs | default list)) "env" (concat $variables ($values.extraEnv | default list)) "volumes" $volumes "mounts" $mounts "data" $data | toJson }}
{{- end -}}

{{/* Not empty on OpenShift. */}}
{{- define "imgmeta.internal.isOpenShift" -}}
{{- if or .Values.imgmeta.openshift (.Capabilities.APIVersions.Has "config.openshift.io/v1") }}true{{ end }}
{{- end -}}
