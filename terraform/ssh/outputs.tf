locals {
  sdk_variables = {
    E2B_API_URL     = local.api_url
    E2B_SANDBOX_URL = local.api_url
    E2B_API_KEY     = local.api_key
    E2B_DOMAIN      = local.domain
  }
}

output "sdk_variables" {
  description = "What E2B's SDKs and the hotbed command need, with the operator's key."
  value       = local.sdk_variables
  sensitive   = true
}

output "exports" {
  description = "The same, for `eval \"$(terraform output -raw exports)\"`."
  value       = join("", [for name, value in local.sdk_variables : "export ${name}='${value}'\n"])
  sensitive   = true
}

output "console_url" {
  description = "The web console, if there is a domain."
  value       = var.domain == null ? null : "${local.scheme}://console.${local.domain}"
}

output "metrics_targets" {
  description = "What Prometheus is to scrape."
  value       = flatten([for host in var.hosts : [for role in host.roles : "${host.address}:${local.metrics_ports[role]}"]])
}

output "secret_key" {
  description = "What the catalog's and the repository's secrets are encrypted with. Keep it with their backups."
  value       = random_bytes.secret_key.hex
  sensitive   = true
}
