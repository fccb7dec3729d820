variable "name" {
  description = "What the names of the resources begin with."
  type        = string
  default     = "hotbed"

  validation {
    condition     = can(regex("^[a-z][a-z0-9-]{1,23}$", var.name))
    error_message = "The name must be 2 to 24 lowercase letters, digits and hyphens."
  }
}

variable "domain" {
  description = "The API is at api.DOMAIN, and guests' ports are beside it. Use one that shares no cookies with your other sites."
  type        = string
}

variable "zone_id" {
  description = "The Route 53 zone that has the domain."
  type        = string
}

variable "runners" {
  description = "The bare-metal instances. Adding one is one more entry, and one that is removed is drained first."
  type = list(object({
    name          = string
    instance_type = optional(string, "m6i.metal")
    disk_gib      = optional(number, 1000)
    zone          = optional(number, 0)
    labels        = optional(map(string), {})
  }))

  validation {
    condition     = alltrue([for runner in var.runners : can(regex("^[a-z]+[0-9]+[^g.]*[.]metal", runner.instance_type))])
    error_message = "A runner needs an x86-64 .metal instance type."
  }
  validation {
    condition     = alltrue([for runner in var.runners : contains([0, 1], runner.zone)])
    error_message = "A runner's zone is 0 or 1."
  }
}

variable "front_instance_type" {
  description = "The type of the two instances that each run an edge and a pool manager."
  type        = string
  default     = "c6i.xlarge"
}

variable "database_instance_class" {
  description = "The class of the PostgreSQL instance, which has a synchronous standby in the other zone."
  type        = string
  default     = "db.m6g.large"
}

variable "cidr" {
  description = "The addresses of the VPC, which is made."
  type        = string
  default     = "10.72.0.0/16"
}

variable "client_cidrs" {
  description = "Who may reach the load balancer."
  type        = set(string)
  default     = ["0.0.0.0/0"]
}

variable "ssh_cidrs" {
  description = "Who may reach SSH. It must include the machine that runs Terraform."
  type        = set(string)
}

variable "ssh_public_key" {
  description = "The public key for the user admin."
  type        = string
}

variable "ssh_private_key_file" {
  description = "Its private key. Without it, the SSH agent is asked."
  type        = string
  default     = null
}

variable "package" {
  description = "The path of the .deb from `make dist`."
  type        = string
}

variable "settings" {
  description = "Any of hotbed.toml, such as { \"peers.enabled\" = true }."
  type        = any
  default     = {}
}

variable "force_destroy" {
  description = "Whether a destroy may delete the database, the bucket's objects and sandboxes that cannot move. Apply it first."
  type        = bool
  default     = false
}
