locals {
  fronts = { for zone in [0, 1] : "front-${zone}" => {
    kind = "front", roles = ["edge", "pool-manager"], instance_type = var.front_instance_type, disk_gib = 100, zone = zone, labels = {}
  } }
  runners = { for runner in var.runners : "runner-${runner.name}" => merge(runner, { kind = "runner", roles = ["runner"] }) }
  hosts   = merge(local.fronts, local.runners)
}

data "aws_ami" "debian" {
  # Debian's own account.
  owners      = ["136693071363"]
  most_recent = true

  filter {
    name   = "name"
    values = ["debian-13-amd64-*"]
  }
}

resource "aws_key_pair" "admin" {
  key_name_prefix = "${var.name}-"
  public_key      = var.ssh_public_key
}

resource "aws_instance" "host" {
  for_each               = local.hosts
  ami                    = data.aws_ami.debian.id
  instance_type          = each.value.instance_type
  subnet_id              = aws_subnet.public[each.value.zone].id
  vpc_security_group_ids = [aws_security_group.this[each.value.kind].id]
  iam_instance_profile   = each.value.kind == "runner" ? aws_iam_instance_profile.runner.name : null
  key_name               = aws_key_pair.admin.key_name
  tags                   = { Name = "${var.name}-${each.key}" }

  root_block_device {
    volume_type = "gp3"
    volume_size = each.value.disk_gib
    encrypted   = true
    iops        = each.value.kind == "runner" ? 16000 : null
    throughput  = each.value.kind == "runner" ? 1000 : null
  }

  metadata_options {
    http_tokens                 = "required"
    http_put_response_hop_limit = 1
  }

  # A new image must not replace a host that has sandboxes.
  lifecycle {
    ignore_changes = [ami]
  }
}

module "cluster" {
  source = "../ssh"

  hosts = [for name, host in local.hosts : {
    name        = name
    roles       = host.roles
    labels      = host.labels
    address     = aws_instance.host[name].private_ip
    ssh_address = aws_instance.host[name].public_ip
  }]
  ssh           = { user = "admin", private_key_file = var.ssh_private_key_file }
  package       = var.package
  database_url  = "postgres://hotbed:${random_password.database.result}@${aws_db_instance.catalog.endpoint}/hotbed?sslmode=require"
  repository    = { backend = "s3", bucket = aws_s3_bucket.repository.bucket, region = data.aws_region.this.region }
  settings      = var.settings
  domain        = var.domain
  tls_in_front  = true
  force_destroy = var.force_destroy

  # A host is set up and drained over these.
  depends_on = [
    aws_iam_role_policy.repository, aws_route_table_association.public, aws_vpc_endpoint.s3,
    aws_vpc_security_group_egress_rule.any, aws_vpc_security_group_ingress_rule.inner, aws_vpc_security_group_ingress_rule.outer,
  ]
}
