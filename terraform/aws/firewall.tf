locals {
  # Who may open a connection to whom.
  flows = {
    edges         = { from = "balancer", to = "front", port = 8080, protocol = "tcp" }
    pool_managers = { from = "front", to = "front", port = 9090, protocol = "tcp" }
    reports       = { from = "runner", to = "front", port = 9090, protocol = "tcp" }
    runners       = { from = "front", to = "runner", port = 9091, protocol = "tcp" }
    peers         = { from = "runner", to = "runner", port = 9091, protocol = "udp" }
    catalog       = { from = "front", to = "database", port = 5432, protocol = "tcp" }
  }
}

resource "aws_security_group" "this" {
  for_each    = toset(["balancer", "front", "runner", "database"])
  name_prefix = "${var.name}-${each.key}-"
  vpc_id      = aws_vpc.this.id
}

resource "aws_vpc_security_group_ingress_rule" "inner" {
  for_each                     = local.flows
  description                  = each.key
  security_group_id            = aws_security_group.this[each.value.to].id
  referenced_security_group_id = aws_security_group.this[each.value.from].id
  ip_protocol                  = each.value.protocol
  from_port                    = each.value.port
  to_port                      = each.value.port
}

resource "aws_vpc_security_group_ingress_rule" "outer" {
  for_each = merge(
    { for cidr in var.client_cidrs : "balancer ${cidr}" => { to = "balancer", port = 443, cidr = cidr } },
    { for pair in setproduct(["front", "runner"], var.ssh_cidrs) : join(" ", pair) => { to = pair[0], port = 22, cidr = pair[1] } },
  )
  security_group_id = aws_security_group.this[each.value.to].id
  cidr_ipv4         = each.value.cidr
  ip_protocol       = "tcp"
  from_port         = each.value.port
  to_port           = each.value.port
}

resource "aws_vpc_security_group_ingress_rule" "metrics" {
  for_each          = toset(["front", "runner"])
  description       = "metrics"
  security_group_id = aws_security_group.this[each.key].id
  cidr_ipv4         = var.cidr
  ip_protocol       = "tcp"
  from_port         = 9180
  to_port           = 9182
}

resource "aws_vpc_security_group_egress_rule" "any" {
  for_each          = toset(["balancer", "front", "runner"])
  security_group_id = aws_security_group.this[each.key].id
  cidr_ipv4         = "0.0.0.0/0"
  ip_protocol       = "-1"
}
