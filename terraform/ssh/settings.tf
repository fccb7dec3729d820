# What each host is told. A host gets only the secrets that its roles need.

resource "random_bytes" "cluster_token" {
  length = 32
}

resource "random_bytes" "secret_key" {
  length = 32
}

resource "random_bytes" "api_key" {
  length = 20
}

locals {
  hosts   = { for host in var.hosts : host.name => host }
  api_key = "e2b_${random_bytes.api_key.hex}"

  has_tls     = nonsensitive(var.tls != null)
  edge_port   = coalesce(var.edge_port, local.has_tls ? 443 : 8080)
  scheme      = local.has_tls || var.tls_in_front ? "https" : "http"
  port_suffix = var.tls_in_front || local.edge_port == (local.has_tls ? 443 : 80) ? "" : ":${local.edge_port}"
  first_edge  = [for host in var.hosts : host.address if contains(host.roles, "edge")][0]
  domain      = "${coalesce(var.domain, local.first_edge)}${local.port_suffix}"
  api_url     = "${local.scheme}://${var.domain == null ? "" : "api."}${local.domain}"

  metrics_ports = { edge = 9180, pool-manager = 9181, runner = 9182 }

  settings = { for name, host in local.hosts : name => merge(
    {
      cluster_token = random_bytes.cluster_token.hex
      pool_managers = [for other in var.hosts : "${other.address}:9090" if contains(other.roles, "pool-manager")]
    },
    [for role, settings in {
      edge = {
        "edge.listen"          = "0.0.0.0:${local.edge_port}"
        "edge.tls_certificate" = local.has_tls ? "/etc/hotbed/certificate.pem" : null
        "edge.tls_key"         = local.has_tls ? "/etc/hotbed/key.pem" : null
      }
      pool-manager = {
        secret_key                  = random_bytes.secret_key.hex
        "pool_manager.listen"       = "${host.address}:9090"
        "pool_manager.database_url" = var.database_url
        "pool_manager.domain"       = var.domain == null ? null : local.domain
      }
      runner = merge({ for key, value in var.repository : "repository.${key}" => value }, {
        secret_key           = random_bytes.secret_key.hex
        "runner.listen"      = "${host.address}:9091"
        "runner.labels"      = host.labels
        "runner.vmm"         = var.allow_emulation ? "auto" : "firecracker"
        "runner.firecracker" = var.firecracker_directory == null ? null : "/opt/hotbed/firecracker"
      })
      } : settings if contains(host.roles, role)
    ]...
  ) }

  # JSON's text, numbers and lists are TOML's too. A table differs.
  files = { for name, host in local.hosts : name => merge(
    {
      "hotbed.toml" = join("", [for key, value in merge(local.settings[name], var.settings) : format("%s = %s\n", key, try(
        "{ ${join(", ", [for inner in keys(value) : "${jsonencode(inner)} = ${jsonencode(value[inner])}"])} }",
        jsonencode(value),
      )) if value != null])
      environment = "DRAIN_SECONDS=${var.drain_seconds}\n"
    },
    { for role in host.roles : "hotbed-${role}.environment" => "HOTBED_TELEMETRY_METRICS_LISTEN=${host.address}:${local.metrics_ports[role]}\n" },
    contains(host.roles, "pool-manager") ? { "api-key" = "${local.api_key}\n" } : {},
    contains(host.roles, "edge") && local.has_tls ? { "certificate.pem" = var.tls.certificate, "key.pem" = var.tls.key } : {},
  ) }
}
