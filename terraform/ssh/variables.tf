variable "hosts" {
  description = "The servers. Each has the address at which the others reach it, and runs every role unless it says which."
  type = list(object({
    name        = string
    address     = string
    roles       = optional(set(string), ["edge", "pool-manager", "runner"])
    labels      = optional(map(string), {})
    ssh_address = optional(string)
    ssh_port    = optional(number, 22)
    host_key    = optional(string)
  }))

  validation {
    condition     = length(distinct(var.hosts[*].name)) == length(var.hosts)
    error_message = "Each host needs a name of its own."
  }
  validation {
    condition     = alltrue([for host in var.hosts : can(cidrnetmask("${host.address}/32"))])
    error_message = "A host's address must be an IPv4 address. Give a name as its ssh_address."
  }
  validation {
    condition     = toset(flatten([for host in var.hosts : tolist(host.roles)])) == toset(["edge", "pool-manager", "runner"])
    error_message = "The roles are edge, pool-manager and runner, and each needs at least one host."
  }
}

variable "ssh" {
  description = "How to log in. A user other than root needs sudo with no password. Without a key file, the SSH agent is asked."
  type = object({
    user             = optional(string, "root")
    private_key_file = optional(string)
    bastion          = optional(string)
  })
  default = {}
}

variable "package" {
  description = "The path of the .deb from `make dist`."
  type        = string

  validation {
    condition     = fileexists(var.package)
    error_message = "The package does not exist. `make dist` puts one in target/dist."
  }
}

variable "database_url" {
  description = "An empty PostgreSQL database, as postgres://USER:PASSWORD@HOST/DATABASE."
  type        = string
  sensitive   = true
}

variable "repository" {
  description = "The [repository] settings, such as { backend = \"s3\", bucket = \"hotbed\", region = \"eu-west-1\" }."
  type        = any
  sensitive   = true

  validation {
    condition     = can(var.repository.bucket) || can(var.repository.path)
    error_message = "The repository needs a bucket, or the path of a folder that every runner has mounted."
  }
}

variable "settings" {
  description = "Any others of hotbed.toml, such as { \"runner.max_sandboxes\" = 500 }."
  type        = any
  default     = {}
}

variable "domain" {
  description = "The domain whose wildcard name leads to the edges. Without one, clients use the first edge's address."
  type        = string
  default     = null
}

variable "tls" {
  description = "A certificate for *.domain with its chain, and its key, in PEM. With them the edges serve TLS."
  type        = object({ certificate = string, key = string })
  default     = null
  sensitive   = true
}

variable "edge_port" {
  description = "The edges' port. It is 443 with tls, and else 8080."
  type        = number
  default     = null
}

variable "tls_in_front" {
  description = "Whether a load balancer on port 443 of the domain ends TLS."
  type        = bool
  default     = false
}

variable "firecracker_directory" {
  description = "A local folder with firecracker and jailer. Without it, each runner downloads the pinned release and checks its hash."
  type        = string
  default     = null
}

variable "allow_emulation" {
  description = "Whether a runner with no KVM is given QEMU, which is slow and no hardened boundary, and not refused."
  type        = bool
  default     = false
}

variable "drain_seconds" {
  description = "How long a runner has to move its sandboxes away, when it is removed or its host shuts down."
  type        = number
  default     = 600
}

variable "force_destroy" {
  description = "Whether a runner is wiped even if its sandboxes could not be moved. Apply it before it is needed."
  type        = bool
  default     = false
}
