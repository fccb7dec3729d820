output "sdk_variables" {
  description = "What E2B's SDKs and the hotbed command need, with the operator's key."
  value       = module.cluster.sdk_variables
  sensitive   = true
}

output "exports" {
  description = "The same, for `eval \"$(terraform output -raw exports)\"`."
  value       = module.cluster.exports
  sensitive   = true
}

output "console_url" {
  description = "The web console."
  value       = module.cluster.console_url
}

output "metrics_targets" {
  description = "What Prometheus is to scrape."
  value       = module.cluster.metrics_targets
}

output "secret_key" {
  description = "What the catalog's and the repository's secrets are encrypted with. Keep it with their backups."
  value       = module.cluster.secret_key
  sensitive   = true
}
