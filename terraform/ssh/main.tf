# A host is prepared once, and configured again whenever its package or its settings change. Then its roles start, in the
# order in which they need each other. They stop in the reverse, so a runner is drained while a pool manager still serves.

locals {
  # A step of a destroy can read nothing but its own resource.
  logins = { for name, host in local.hosts : name => {
    host     = coalesce(host.ssh_address, host.address)
    port     = host.ssh_port
    host_key = host.host_key
    user     = var.ssh.user
    key_file = var.ssh.private_key_file
    bastion  = var.ssh.bastion
  } }
  script   = "${path.module}/provision"
  programs = var.firecracker_directory == null ? [] : ["firecracker", "jailer"]
  digests = {
    package  = filesha256(var.package)
    script   = filesha256(local.script)
    programs = [for name in local.programs : filesha256("${var.firecracker_directory}/${name}")]
  }
}

resource "terraform_data" "host" {
  for_each         = local.hosts
  triggers_replace = each.value.address
  input            = local.logins[each.key]

  connection {
    host         = self.input.host
    port         = self.input.port
    user         = self.input.user
    private_key  = self.input.key_file == null ? null : file(pathexpand(self.input.key_file))
    host_key     = self.input.host_key
    bastion_host = self.input.bastion
  }

  provisioner "remote-exec" {
    inline = ["umask 077 && mkdir -p .hotbed/programs && chmod 700 .hotbed"]
  }
  provisioner "file" {
    source      = local.script
    destination = ".hotbed/provision"
  }
  provisioner "remote-exec" {
    when   = destroy
    inline = ["sh .hotbed/provision remove"]
  }
}

resource "terraform_data" "firecracker" {
  for_each = { for pair in setproduct([for name, host in local.hosts : name if contains(host.roles, "runner")], local.programs) :
  join("/", pair) => { host = pair[0], program = pair[1] } }
  triggers_replace = [terraform_data.host[each.value.host].id, local.digests.programs]
  input            = local.logins[each.value.host]

  connection {
    host         = self.input.host
    port         = self.input.port
    user         = self.input.user
    private_key  = self.input.key_file == null ? null : file(pathexpand(self.input.key_file))
    host_key     = self.input.host_key
    bastion_host = self.input.bastion
  }

  provisioner "file" {
    source      = "${var.firecracker_directory}/${each.value.program}"
    destination = ".hotbed/programs/${each.value.program}"
  }
}

resource "terraform_data" "package" {
  for_each         = local.hosts
  triggers_replace = [terraform_data.host[each.key].id, local.digests.package]
  input            = local.logins[each.key]

  connection {
    host         = self.input.host
    port         = self.input.port
    user         = self.input.user
    private_key  = self.input.key_file == null ? null : file(pathexpand(self.input.key_file))
    host_key     = self.input.host_key
    bastion_host = self.input.bastion
  }

  provisioner "file" {
    source      = var.package
    destination = ".hotbed/hotbed.deb"
  }
}

resource "terraform_data" "configuration" {
  for_each = local.hosts
  triggers_replace = [
    terraform_data.package[each.key].id, local.digests, var.allow_emulation, sha256(jsonencode(local.files[each.key])),
  ]
  input      = local.logins[each.key]
  depends_on = [terraform_data.firecracker]

  connection {
    host         = self.input.host
    port         = self.input.port
    user         = self.input.user
    private_key  = self.input.key_file == null ? null : file(pathexpand(self.input.key_file))
    host_key     = self.input.host_key
    bastion_host = self.input.bastion
  }

  provisioner "file" {
    source      = local.script
    destination = ".hotbed/provision"
  }
  provisioner "file" {
    content     = join("", [for name, text in local.files[each.key] : "${name} ${base64encode(text)}\n"])
    destination = ".hotbed/files"
  }
  provisioner "remote-exec" {
    inline = ["sh .hotbed/provision configure ${var.allow_emulation}"]
  }
}

resource "terraform_data" "pool_manager" {
  for_each         = { for name, host in local.hosts : name => host if contains(host.roles, "pool-manager") }
  triggers_replace = terraform_data.host[each.key].id
  input            = local.logins[each.key]
  depends_on       = [terraform_data.configuration]

  connection {
    host         = self.input.host
    port         = self.input.port
    user         = self.input.user
    private_key  = self.input.key_file == null ? null : file(pathexpand(self.input.key_file))
    host_key     = self.input.host_key
    bastion_host = self.input.bastion
  }

  provisioner "remote-exec" {
    inline = ["sh .hotbed/provision start pool-manager"]
  }
  provisioner "remote-exec" {
    when   = destroy
    inline = ["sh .hotbed/provision stop pool-manager"]
  }
}

resource "terraform_data" "edge" {
  for_each         = { for name, host in local.hosts : name => host if contains(host.roles, "edge") }
  triggers_replace = terraform_data.host[each.key].id
  input            = local.logins[each.key]
  depends_on       = [terraform_data.pool_manager]

  connection {
    host         = self.input.host
    port         = self.input.port
    user         = self.input.user
    private_key  = self.input.key_file == null ? null : file(pathexpand(self.input.key_file))
    host_key     = self.input.host_key
    bastion_host = self.input.bastion
  }

  provisioner "remote-exec" {
    inline = ["sh .hotbed/provision start edge"]
  }
  provisioner "remote-exec" {
    when   = destroy
    inline = ["sh .hotbed/provision stop edge"]
  }
}

resource "terraform_data" "runner" {
  for_each         = { for name, host in local.hosts : name => host if contains(host.roles, "runner") }
  triggers_replace = terraform_data.host[each.key].id
  input            = merge(local.logins[each.key], { force = var.force_destroy })
  depends_on       = [terraform_data.edge]

  connection {
    host         = self.input.host
    port         = self.input.port
    user         = self.input.user
    private_key  = self.input.key_file == null ? null : file(pathexpand(self.input.key_file))
    host_key     = self.input.host_key
    bastion_host = self.input.bastion
  }

  provisioner "remote-exec" {
    inline = ["sh .hotbed/provision start runner"]
  }
  provisioner "remote-exec" {
    when   = destroy
    inline = ["sh .hotbed/provision leave ${self.input.force}"]
  }
}
