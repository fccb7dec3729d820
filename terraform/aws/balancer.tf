# An application load balancer, since the edges have to hear that the client came over TLS.

resource "aws_acm_certificate" "wildcard" {
  domain_name       = "*.${var.domain}"
  validation_method = "DNS"

  lifecycle {
    create_before_destroy = true
  }
}

resource "aws_route53_record" "validation" {
  zone_id         = var.zone_id
  name            = one(aws_acm_certificate.wildcard.domain_validation_options).resource_record_name
  type            = one(aws_acm_certificate.wildcard.domain_validation_options).resource_record_type
  records         = [one(aws_acm_certificate.wildcard.domain_validation_options).resource_record_value]
  ttl             = 300
  allow_overwrite = true
}

resource "aws_acm_certificate_validation" "wildcard" {
  certificate_arn         = aws_acm_certificate.wildcard.arn
  validation_record_fqdns = [aws_route53_record.validation.fqdn]
}

resource "aws_lb" "edges" {
  name                 = var.name
  load_balancer_type   = "application"
  subnets              = aws_subnet.public[*].id
  security_groups      = [aws_security_group.this["balancer"].id]
  preserve_host_header = true
  # The Python SDK keeps an idle connection for 300 s, and an edge for 620 s.
  idle_timeout = 600
  depends_on   = [aws_internet_gateway.this]
}

resource "aws_lb_target_group" "edges" {
  name     = var.name
  vpc_id   = aws_vpc.this.id
  protocol = "HTTP"
  port     = 8080

  # Not /health: an edge goes on serving sandboxes while the API is down.
  health_check {
    path     = "/ready"
    port     = "9180"
    interval = 10
  }
}

resource "aws_lb_target_group_attachment" "edge" {
  for_each         = local.fronts
  target_group_arn = aws_lb_target_group.edges.arn
  target_id        = aws_instance.host[each.key].id
}

resource "aws_lb_listener" "https" {
  load_balancer_arn = aws_lb.edges.arn
  protocol          = "HTTPS"
  port              = 443
  ssl_policy        = "ELBSecurityPolicy-TLS13-1-2-2021-06"
  certificate_arn   = aws_acm_certificate_validation.wildcard.certificate_arn

  default_action {
    type             = "forward"
    target_group_arn = aws_lb_target_group.edges.arn
  }
}

resource "aws_route53_record" "wildcard" {
  zone_id = var.zone_id
  name    = "*.${var.domain}"
  type    = "A"

  alias {
    name                   = aws_lb.edges.dns_name
    zone_id                = aws_lb.edges.zone_id
    evaluate_target_health = false
  }
}
