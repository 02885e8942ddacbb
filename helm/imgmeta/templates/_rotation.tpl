{{/*
Keeps an old CA or token beside its successor. The API server takes a change at once, but a pod's
files follow a minute or two later, and each pod's at another time.

Takes a dict of:
  wanted     the items that the values ask for
  published  the items that the live object holds
  object     that object, from lookup
  key        the annotation in which it records the end of the overlap
Gives JSON of `retired`, the items to keep besides, and `annotations`, to put on the object.
A chart can act only in an upgrade, so the retired items go with the first one after that time.
*/}}
{{- define "imgmeta.service.overlap" -}}
{{- $format := "2006-01-02T15:04:05Z" }}
{{- $until := .object | dig "metadata" "annotations" .key "" }}
{{- $retired := .published }}
{{- range .wanted }}
  {{- if not (has . $.published) }}{{ $until = dateInZone $format (now | dateModify "10m") "UTC" }}{{ end }}
  {{- $retired = without $retired . }}
{{- end }}
{{- if and $retired (lt (dateInZone $format now "UTC") $until) }}
  {{- toJson (dict "retired" $retired "annotations" (dict .key $until)) }}
{{- else }}
  {{- toJson (dict "retired" list "annotations" dict) }}
{{- end }}
{{- end -}}

{{/* The same for CAs. `wanted` and `published` are PEM, and it gives JSON of `bundle` and `annotations`. */}}
{{- define "imgmeta.service.caOverlap" -}}
{{- $certificate := "(?s)-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----" }}
{{- $overlap := include "imgmeta.service.overlap" (dict "object" .object "key" "imgmeta/old-ca-until"
  "wanted" (regexFindAll $certificate (replace "\r" "" .wanted) -1)
  "published" (regexFindAll $certificate (replace "\r" "" .published) -1)) | fromJson }}
{{- $bundle := .wanted }}
{{- range $overlap.retired }}{{ $bundle = printf "%s\n%s\n" (trimSuffix "\n" $bundle) . }}{{ end }}
{{- toJson (dict "bundle" $bundle "annotations" $overlap.annotations) }}
{{- end -}}

{{/* A TLS Secret's data, as JSON. Takes a dict of names and days. The CA's key is thrown away, so it can never sign anything else. */}}
{{- define "imgmeta.service.newCertificate" -}}
{{- $ca := genCAWithKey (printf "imgmeta CA %s" (randNumeric 8)) .days (genPrivateKey "ecdsa") }}
{{- $cert := genSignedCertWithKey "imgmeta" nil .names .days $ca (genPrivateKey "ecdsa") }}
{{- toJson (dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $cert.Cert) "tls.key" (b64enc $cert.Key)) }}
{{- end -}}
